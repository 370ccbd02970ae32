"""Fixed-size histograms of a capture's errors: over time, by LLR magnitude and by burst length."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.receiver.blocks import DecisionBlock

INTERVAL_COUNT = 256  # Time bins. Even, because adjacent bins merge as the capture grows; enough for a plot.
MAX_RUN_LENGTH = 16  # Symbols. Longer error bursts share the last bin, which keeps the histogram readable.
MAX_BINNED_LLR = 16  # Nats. Larger magnitudes share the last bin: their error probability is about 1e-7 or less.


class ErrorProfile:
    """Measured bits, counted errors and LLR-predicted errors in `INTERVAL_COUNT` bins of `interval_length` symbols.

    The `llr_*` arrays hold the same for the LLRs' signs, binned by floor(|LLR|) up to `MAX_BINNED_LLR`.
    `run_counts[n]` is the number of bursts of n consecutive symbol errors; its last bin includes all longer bursts.
    """

    def __init__(self) -> None:
        self.interval_length, self.symbol_count = 1, 0
        self.bit_counts, self.error_counts, self.predicted_errors = np.zeros((3, INTERVAL_COUNT))
        self.llr_bit_counts, self.llr_error_counts, self.llr_predicted_errors = np.zeros((3, MAX_BINNED_LLR + 1))
        self._closed_run_counts, self._open_run_length = np.zeros(MAX_RUN_LENGTH + 1, np.int64), 0

    @property
    def run_counts(self) -> Array:
        return self._closed_run_counts + _histogram_run_lengths(np.array([self._open_run_length]))

    def add_block(self, block: DecisionBlock) -> None:
        start, self.symbol_count = self.symbol_count, self.symbol_count + len(block)
        while self.symbol_count > self.interval_length * INTERVAL_COUNT:
            self.interval_length *= 2
            for histogram in (self.bit_counts, self.error_counts, self.predicted_errors):
                histogram[:] = np.pad(histogram.reshape(-1, 2).sum(axis=1), (0, INTERVAL_COUNT // 2))
        if not block.is_measured or not len(block):
            return
        detection, bit_labels = block.detection, block.detection.constellation.labels
        bits_per_symbol, llr = bit_labels.shape[1], detection.llr.ravel()
        self.bit_counts += bits_per_symbol * np.diff(
            np.clip(np.arange(INTERVAL_COUNT + 1) * self.interval_length, start, self.symbol_count)
        )

        # On a working link nearly all LLRs are large, so only the small ones are binned individually.
        uncertain = np.flatnonzero(np.abs(llr) < MAX_BINNED_LLR)
        magnitudes = np.abs(llr[uncertain])
        error_probabilities, llr_bins = 1 / (1 + np.exp(magnitudes)), magnitudes.astype(np.intp)
        self.predicted_errors += np.bincount(
            (uncertain // bits_per_symbol + start) // self.interval_length, error_probabilities, INTERVAL_COUNT
        )
        self.llr_predicted_errors += np.bincount(llr_bins, error_probabilities, MAX_BINNED_LLR + 1)
        self.llr_bit_counts += np.append(np.bincount(llr_bins, minlength=MAX_BINNED_LLR), len(llr) - len(uncertain))
        if block.tx_symbols is None:
            return
        error_magnitudes = np.abs(llr[(llr < 0) != np.take(bit_labels.astype(bool), block.tx_symbols, axis=0).ravel()])
        self.llr_error_counts += np.bincount(
            np.minimum(error_magnitudes, MAX_BINNED_LLR).astype(np.intp), minlength=MAX_BINNED_LLR + 1
        )
        error_indices = np.flatnonzero(detection.symbols != block.tx_symbols)
        bit_errors = np.count_nonzero(
            bit_labels[detection.symbols[error_indices]] != bit_labels[block.tx_symbols[error_indices]], axis=1
        )
        self.error_counts += np.bincount((error_indices + start) // self.interval_length, bit_errors, INTERVAL_COUNT)
        self._count_runs(error_indices, len(block))

    def _count_runs(self, error_indices: Array, symbol_count: int) -> None:
        """Count the error bursts in a block. The first continues the previous block's, and the last stays open.

        The errors in one burst have the same number of correct symbols before them.
        """
        correct_before = error_indices - np.arange(len(error_indices))
        endpoints = np.array([0, symbol_count - len(error_indices)])
        lengths = np.unique(np.concatenate([endpoints, correct_before]), return_counts=True)[1]
        lengths[0] += self._open_run_length - 1
        lengths[-1] -= 1
        self._closed_run_counts += _histogram_run_lengths(lengths[:-1])
        self._open_run_length = int(lengths[-1])


def _histogram_run_lengths(lengths: Array) -> Array:
    return np.bincount(np.minimum(lengths[lengths > 0], MAX_RUN_LENGTH), minlength=MAX_RUN_LENGTH + 1)
