"""Synchronization: activity detection, timing recovery, carrier recovery, and frame and reference alignment."""
