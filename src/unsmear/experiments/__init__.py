"""Simulations that measure the equalizers."""
