"""TensorFile and the one read engine behind it. Nothing here knows a format.

The modules that listing a file needs do not import NumPy.
"""
