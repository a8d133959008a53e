"""Rewrites: a Model in, another Model out."""
