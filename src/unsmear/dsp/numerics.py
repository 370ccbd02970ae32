"""Constants that guard against division by zero and underflow."""

EPSILON = 1e-30  # Added to a denominator: negligible for normalized signals, yet a normal float32.
EPSILON_FLOAT64 = 1e-300  # The same, for float64 energies that may be far below 1.
MAX_EXPONENT = 60  # Limit on x in exp(-x): the result is negligible, and is not a slow float32 subnormal.
