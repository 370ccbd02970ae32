"""What the receiver is given: the signal in the forms that its stages need, and the caller's choices."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import CacheStage, GlitchBlankerStage, NormalizationStage, Signal
from unsmear.equalizers.base import Equalizer
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.line_codes import LineCode
from unsmear.modulation.llr_conventions import LabelSource
from unsmear.receiver.capture import BasebandSignal
from unsmear.receiver.fitting import EqualizerSpec
from unsmear.receiver.model import Model
from unsmear.stream.normalization import Normalization
from unsmear.sync.signal_level import disable_clipping, estimate_normalization, find_active_range
from unsmear.sync.timing_band_edge import estimate_symbol_period

RESAMPLED_SPS = 2  # Samples per symbol: the smallest integer that holds any pulse's excess bandwidth.
MAX_UNRESAMPLED_SPS = 16  # Samples per symbol. Above this, an equalizer's taps would span too few symbols.


@dataclass(frozen=True)
class SearchSignal:
    """A `signal` with an integer `sps`, for correlation. It has power from `active_start`.

    `period` is the symbol period in samples of the signal that it was made from.
    """

    signal: Signal
    sps: int
    period: float
    active_start: int
    locate_sample: Callable[[float], float] | None = None  # If the rate is not constant.

    def to_source_position(self, position: float) -> float:
        return self.locate_sample(position) if self.locate_sample else position * self.period / self.sps


@dataclass(frozen=True)
class ReceiverConfig:
    """A `baseband` signal, and the equalizer to fit to it unless a saved `model` is given.

    `is_live` means that the decisions are used while the signal arrives: see `Receiver`.
    """

    baseband: BasebandSignal
    equalizer_spec: EqualizerSpec
    model: Model | None
    line_code: LineCode | None
    is_live: bool = False
    label_source: LabelSource = LabelSource.ARGUMENT

    def with_constellation(self, constellation: Constellation) -> ReceiverConfig:
        """Return the configuration for a revision of the constellation. A given equalizer is relabelled in place."""
        if isinstance(equalizer := self.model.equalizer if self.model else self.equalizer_spec.equalizer, Equalizer):
            if not self.model and constellation.is_shaped != equalizer.constellation.is_shaped:  # Its points change.
                equalizer.reset()
            equalizer.constellation = constellation
        return replace(self, equalizer_spec=replace(self.equalizer_spec, constellation=constellation))

    @property
    def constellation(self) -> Constellation:
        return self.equalizer_spec.constellation

    @property
    def required_sps(self) -> int | None:
        """The samples per symbol of a given equalizer or model."""
        equalizer = self.model.equalizer if self.model else self.equalizer_spec.equalizer
        return equalizer.sps if isinstance(equalizer, Equalizer) else None

    @cached_property
    def active_range(self) -> range:
        return find_active_range(self.baseband.signal, self.baseband.sps)

    @cached_property
    def normalization(self) -> Normalization:
        return disable_clipping(estimate_normalization(self.baseband.signal, self.active_range))

    @cached_property
    def signal(self) -> Signal:
        """The baseband signal under `normalization`, without glitches."""
        return CacheStage(GlitchBlankerStage(NormalizationStage(self.baseband.signal, self.normalization)))

    def find_discontinuity(self, position: float) -> float:
        """Return the first position of `signal` after `position` at which the recording has a gap, or infinity."""
        indices = self.baseband.discontinuities
        if not indices or (index := bisect_right(indices, self.signal.to_capture_position(position))) == len(indices):
            return math.inf
        return self.signal.from_capture_position(indices[index] - 0.5)

    def create_search_signal(self, period: float, max_sps: int = MAX_UNRESAMPLED_SPS) -> SearchSignal:
        """Return `signal` itself if `period` is an integer up to `max_sps`, and otherwise resampled."""
        if period % 1 == 0 and period <= max_sps:
            return SearchSignal(self.signal, round(period), period, self.active_range.start)
        resampled = CacheStage(ResamplerStage.from_step(self.signal, period / RESAMPLED_SPS))
        return SearchSignal(resampled, RESAMPLED_SPS, period, round(self.active_range.start * RESAMPLED_SPS / period))

    @cached_property
    def periods(self) -> list[float]:
        """The symbol periods to try, in samples: the measured one if it matters to a correlation, then the nominal."""
        measured = estimate_symbol_period(self.signal, self.baseband.sps, self.active_range.start)
        return [self.baseband.sps] if measured is None else [measured, self.baseband.sps]
