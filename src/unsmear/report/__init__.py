"""Plots and reports. This is the only package that imports Matplotlib."""
