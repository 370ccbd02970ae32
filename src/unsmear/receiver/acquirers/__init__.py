"""Acquirers: each finds the next transmission from one kind of knowledge about it."""
