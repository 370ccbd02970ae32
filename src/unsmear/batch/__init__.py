"""Batch processing: equalize many capture files independently, and collect the results in one table."""
