"""Streaming equalizers, one algorithm per module."""
