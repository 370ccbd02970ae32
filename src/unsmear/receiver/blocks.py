"""Blocks of decisions, as the receiver streams them to the metrics and the output file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.modulation.line_codes import LineCode
from unsmear.receiver.unbiased_filter import UnbiasedFilter

_MIN_RELATIVE_POSTERIOR = 1e-36  # Relative to the maximum. A normal float32, so that small exponents give finite LLRs.
_MIN_REPORTED_EXCLUSION = 64  # Symbols. Fewer are expected from filter transients, and get no warning.


@dataclass(frozen=True)
class BlockOrigin:
    """The location of a block's samples: symbol `start` of `stream`.

    If the block has been rotated, `inverse_permutation` maps its symbol indices back to those of `stream`.
    """

    view: UnbiasedFilter
    stream: Signal
    sps: int
    start: int
    inverse_permutation: Array | None = None

    def shift_start(self, symbol_count: int) -> BlockOrigin:
        return replace(self, start=self.start + symbol_count)

    def locate_symbol(self, index: int) -> float:
        """Return the capture's sample in which the block's symbol `index` has its main cursor."""
        return self.stream.to_capture_position((self.start + index) * self.sps + self.view.cursor)

    def permute_symbols(self, permutation: Array) -> BlockOrigin:
        inverse = np.argsort(permutation)
        return replace(
            self, inverse_permutation=inverse if self.inverse_permutation is None else self.inverse_permutation[inverse]
        )

    def read_sample_rows(self, symbol_count: int) -> Array:
        """Return normalized samples of shape (`symbol_count`, sps), with each main cursor in column sps // 2."""
        start = self.start * self.sps + self.view.cursor - self.sps // 2
        return self.view.normalization.apply(self.stream.read(start, start + symbol_count * self.sps)).reshape(
            symbol_count, self.sps
        )


@dataclass(frozen=True)
class DecisionBlock:
    """Consecutive decisions, and the `equalized` filter output for each.

    `line_symbols` indexes the ideal values of `equalized`: the transmitted symbols if they are known and uncoded, else
    the decisions before line decoding. A block that `is_measured` counts in the metrics, and its errors are counted
    if it has `tx_symbols`. One that `is_truncated` by the end of the capture does not count in the MER.
    """

    detection: Detection
    equalized: Array
    line_symbols: Array
    is_measured: bool = True
    tx_symbols: Array | None = None
    origin: BlockOrigin | None = None
    segment_index: int | None = None  # None for erasures.
    is_truncated: bool = False

    @staticmethod
    def create_idle(constellation: Constellation, symbol_count: int) -> DecisionBlock:
        """Return an unmeasured block with uniform posteriors, for symbol periods with no transmission."""
        modulation_order, symbols = len(constellation), np.zeros(symbol_count, np.int32)
        equalized = np.zeros(symbol_count, np.complex64 if constellation.is_complex else np.float32)
        detection = Detection(
            constellation, symbols, lambda: np.full((symbol_count, modulation_order), 1 / modulation_order)
        )
        return DecisionBlock(detection, equalized, symbols, is_measured=False)

    @staticmethod
    def join(blocks: Sequence[DecisionBlock]) -> DecisionBlock:
        detection = Detection.join([block.detection for block in blocks])
        equalized = np.concatenate([block.equalized for block in blocks])
        return DecisionBlock(
            detection, equalized, np.concatenate([block.line_symbols for block in blocks]), origin=blocks[0].origin
        )

    def __len__(self) -> int:
        return len(self.line_symbols)

    def slice_symbols(self, start: int, stop: int) -> DecisionBlock:
        span = slice(max(start, 0), max(stop, 0))
        if start <= 0 and stop >= len(self):
            return self
        origin = self.origin and self.origin.shift_start(span.start)
        detection, equalized, line_symbols = self.detection[span], self.equalized[span], self.line_symbols[span]
        return replace(
            self, detection=detection, equalized=equalized, line_symbols=line_symbols, tx_symbols=None, origin=origin
        )

    def rotate_symbols(self, rotation: complex, is_conjugated: bool) -> DecisionBlock:
        """Return the block for a signal that is conjugated, if `is_conjugated`, then multiplied by `rotation`."""
        original = self.detection
        permutation = original.constellation.compute_permutation(rotation, is_conjugated)
        detection = Detection(
            original.constellation,
            permutation[original.symbols],
            lambda: original.posterior[:, np.argsort(permutation)],
        )
        equalized = self.equalized.conj() if is_conjugated else self.equalized
        equalized = equalized * complex(rotation) if np.iscomplexobj(equalized) else equalized * float(rotation.real)
        origin = self.origin and self.origin.permute_symbols(permutation)
        return replace(
            self, detection=detection, equalized=equalized, line_symbols=permutation[self.line_symbols], origin=origin
        )

    def scale_llrs(self, llr_scales: Array) -> DecisionBlock:
        """Return the block with each symbol's log-likelihoods multiplied by its value in `llr_scales`."""
        original = self.detection

        def compute_posterior() -> Array:
            priors = original.constellation.probabilities.astype(np.float32)
            likelihoods = original.posterior / priors
            likelihoods = (likelihoods / likelihoods.max(axis=1, keepdims=True)).clip(_MIN_RELATIVE_POSTERIOR)
            likelihoods = likelihoods ** llr_scales[:, None] * (priors / priors.max())
            return np.asarray(likelihoods / likelihoods.sum(axis=1, keepdims=True))

        return replace(self, detection=Detection(original.constellation, original.symbols, compute_posterior))


def decode_blocks(blocks: Iterable[DecisionBlock], line_code: LineCode | None) -> Iterator[DecisionBlock]:
    """Yield `blocks` with `line_code` decoded, carrying the decoder's state across block boundaries."""
    previous = None
    for block in blocks:
        yield replace(block, detection=line_code.decode_detection(block.detection, previous)) if line_code else block
        previous = block.detection


def describe_excluded_symbols(leading_count: int, trailing_count: int, description: str) -> tuple[str, ...]:
    """Return a warning for each end of a capture at which many symbol periods are excluded."""
    ends = (leading_count, "before"), (trailing_count, "after")
    return tuple(
        f"{symbol_count:,} symbol periods {side} {description}"
        for symbol_count, side in ends
        if symbol_count >= _MIN_REPORTED_EXCLUSION
    )
