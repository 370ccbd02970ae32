"""Stream buffers and input normalization."""
