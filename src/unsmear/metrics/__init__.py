"""Bit and symbol error rates (BER, SER), their confidence intervals, GMI and MER."""
