"""TensorFile and the one read engine behind it. Nothing here knows a format.

Only `read.py` and `lazy.py` import NumPy, so that listing a file does without it.
"""
