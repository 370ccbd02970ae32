"""The receiver: synchronization, model selection, detection and error counting for a whole capture."""
