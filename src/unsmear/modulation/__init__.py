"""Constellations, bit labels, LLRs and references."""
