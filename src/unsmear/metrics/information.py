"""Generalized mutual information (GMI) and modulation error ratio (MER)."""

import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation

_MAX_LLR = 40  # Nats. Beyond this, exp(-|LLR|) is negligible, and would only underflow.
_MIN_RELATIVE_ERROR = 1e-20  # Of the signal energy: limits the MER of a noiseless link to 200 dB.


def compute_gmi(llr: Array, tx_indices: Array, constellation: Constellation) -> tuple[float, float]:
    """Return the GMI in bits per symbol, and the normalized GMI (NGMI).

    GMI = H(X) - mean of Σ log2(1 + exp(-(1 - 2b) LLR)) and NGMI = 1 - (H(X) - GMI) / bits per symbol.
    H(X) is the entropy of the constellation's probabilities, which the LLRs include.
    """
    exponents = np.take(2 * constellation.labels.astype(np.float32) - 1, tx_indices, axis=0) * llr
    penalties = np.maximum(exponents, 0) + np.log1p(np.exp(-np.minimum(np.abs(exponents), _MAX_LLR)))
    loss = float(penalties.sum(dtype=np.float64)) / (len(tx_indices) * math.log(2))
    return constellation.entropy - loss, 1 - loss / constellation.bits_per_symbol


def compute_mer_db(signal_energy: float, error_energy: float) -> float:
    """Return the MER, 10 log10(signal_energy / error_energy), limited to 200 dB."""
    return 10 * math.log10(signal_energy / max(error_energy, _MIN_RELATIVE_ERROR * signal_energy))
