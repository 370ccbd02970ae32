"""Gaussian mixtures with one component per symbol pattern, and channel order selection."""
