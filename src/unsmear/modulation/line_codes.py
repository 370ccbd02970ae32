"""Line codes with one symbol of memory: 1/(1 + D) precoding for PAM, and differential PSK."""

from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection


@dataclass(frozen=True)
class LineCode:
    """tx_symbols[n] = (data[n] + sign × tx_symbols[n - 1]) mod M, on symbol indices."""

    name: str
    sign: int

    def supports_constellation(self, constellation: Constellation) -> bool:
        points = constellation.points
        if self.sign < 0:
            return not constellation.is_complex and bool((np.diff(points) > 0).all())
        return bool(np.allclose(points, points[0] * np.exp(2j * np.pi * np.arange(len(points)) / len(points))))

    def encode_symbols(self, data: Array, modulation_order: int, previous_symbol: int = 0) -> Array:
        signs = self.sign ** np.arange(1, len(data) + 1)
        tx_symbols: Array = (signs * (previous_symbol + np.cumsum(signs * data)) % modulation_order).astype(np.int32)
        return tx_symbols

    def decode_detection(self, detection: Detection, previous: Detection | None) -> Detection:
        """Return the data decoded from `detection`. `previous` precedes it; if None, the preceding symbol index is 0.

        The posteriors treat consecutive decisions as independent.
        """
        modulation_order = len(detection.constellation)
        previous_symbol = 0 if previous is None else previous.symbols[-1]
        symbols = (
            detection.symbols - self.sign * np.append(previous_symbol, detection.symbols)[:-1]
        ) % modulation_order

        def compute_posterior() -> Array:
            current = detection.posterior.T
            initial = np.eye(modulation_order, 1, dtype=np.float32) if previous is None else previous.posterior[-1:].T
            delayed = np.concatenate([initial, current], axis=1)[:, :-1]
            terms = (
                np.roll(current, -self.sign * symbol, axis=0) * delayed[symbol] for symbol in range(modulation_order)
            )
            return sum(terms, np.zeros_like(current)).T

        return Detection(detection.constellation, symbols.astype(np.int32), compute_posterior)


PRECODED = LineCode("precoded", -1)  # PAM's 1/(1 + D).
DIFFERENTIAL = LineCode("differential", 1)  # PSK, with each data symbol as a phase increment.
LINE_CODES = {line_code.name: line_code for line_code in (PRECODED, DIFFERENTIAL)}


def select_line_code(constellation: Constellation, precoding: bool, differential: bool) -> LineCode | None:
    if precoding and differential:
        raise InputError("choose precoding or differential coding, not both")
    line_code = PRECODED if precoding else DIFFERENTIAL if differential else None
    if line_code is not None and not line_code.supports_constellation(constellation):
        raise InputError(
            f"{'precoding is for PAM' if precoding else 'differential coding is for PSK'}, not {constellation.name}"
        )
    return line_code
