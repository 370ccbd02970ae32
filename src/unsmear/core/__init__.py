"""Errors, array types, argument validation, threads and atomic writes."""
