"""Model search, cross-validation, self-training, blind EM and LLR calibration."""
