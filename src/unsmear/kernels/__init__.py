"""Numba inner loops. They take plain arrays and scalars, never instances of the package's classes."""
