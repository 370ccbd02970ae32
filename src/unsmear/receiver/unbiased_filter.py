"""The unbiased MMSE filter that locates the symbols of any model, and by default gives `Result.equalized`."""

from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.invariants import require_valid
from unsmear.dsp.signals import Signal
from unsmear.models.regressors import Filter
from unsmear.models.shortening import fit_shortening_filter
from unsmear.models.training_set import MAX_DELAY, TrainingSet
from unsmear.modulation.priors import compute_variance
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

_MIN_MMSE_GAIN = 1e-3  # Floor on the signal gain that is divided out, which tends to zero with the SNR.
_MAX_TRUNCATED_COUNT = 128  # Symbols at each end of a stream: as far as any filter reaches.
_READ_MARGIN = 4  # Symbols read beyond the filter's extent, so that its whole input window is buffered.


@dataclass(frozen=True)
class UnbiasedFilter:
    """After `normalization`, `filter` outputs the symbols plus an error of power `mse`, without sequence detection.

    Symbol n has its main cursor at sample n × sps + `cursor`, where the channel's gain has the unit phasor `polarity`.
    """

    filter: Filter
    normalization: Normalization
    cursor: int
    polarity: complex
    mse: float

    @classmethod
    def from_training_set(cls, training: TrainingSet, normalization: Normalization) -> UnbiasedFilter:
        """Return the least-squares (MMSE) filter for `training`, with its bias toward the mean removed.

        Cubic terms are excluded: they would act as a soft slicer, and overstate the signal's MER.
        """
        mmse_fit, constellation = fit_shortening_filter(training, range(1), max_degree=2), training.constellation
        centroid = constellation.compute_mean(constellation.points)
        mmse_gain = float(max(1 - mmse_fit.mse / compute_variance(constellation), _MIN_MMSE_GAIN))
        weights, bias = mmse_fit.filter.weights / mmse_gain, (mmse_fit.filter.bias - centroid) / mmse_gain + centroid
        sps, cursor, tx_points = training.sps, training.cursor, training.tx_symbols
        gain = complex(
            np.vdot(tx_points, StreamBuffer(training.samples).read(cursor, cursor + len(tx_points) * sps)[::sps])
        )
        unbiased = Filter(mmse_fit.filter.features, weights, bias)
        return cls(unbiased, normalization, cursor, gain / abs(gain), mmse_fit.mse / mmse_gain)

    def check_saved(self) -> None:
        """Raise `InputError` if a loaded field is out of range. `polarity` is nominally of unit magnitude."""
        require_valid(abs(self.cursor) <= 2 * MAX_DELAY * self.filter.features.sps, "cursor")
        require_valid(0.5 < abs(self.polarity) < 2 and 0 <= self.mse < np.inf, "view polarity or MSE")

    def count_truncated_symbols(self, sample_count: int, symbol_count: int, error_power: float) -> tuple[int, int]:
        """Return how many of a stream's first and last outputs gain over `error_power` from its missing samples."""
        span, counts = min(_MAX_TRUNCATED_COUNT, symbol_count // 2), []
        limit = error_power / float(np.sum(np.abs(self.filter.weights) ** 2))
        for start, direction in ((0, 1), (symbol_count - span, -1)):
            fractions = self.filter.compute_missing_fraction(start, span, sample_count)
            counts.append(
                0 if fractions is None else int(np.flatnonzero(fractions[::direction] > limit).max(initial=-1)) + 1
            )
        return counts[0], counts[1]

    def compute_outputs(self, stream: Signal, start: int, symbol_count: int) -> Array:
        """Return the outputs for `symbol_count` symbols of `stream`, from symbol `start`."""
        features = self.filter.features
        (min_lag, max_lag), sps = features.extent, features.sps // features.part_count
        sample_start = max((start + min_lag) * sps, 0)
        samples = StreamBuffer(
            stream[sample_start : max((start + symbol_count + max_lag + _READ_MARGIN) * sps, sample_start)],
            sample_start,
        )
        return self.filter.read_outputs(samples, self.normalization, start, symbol_count)[:, 0]
