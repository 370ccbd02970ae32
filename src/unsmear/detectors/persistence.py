"""The saved form of the trellis detectors, and the checks that a loaded one is consistent."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unsmear.core.invariants import require_array, require_valid
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.detectors.disturbances import WANDER_TERM_COUNT
from unsmear.detectors.fnm import MAX_DIMENSION, FnmDetector
from unsmear.detectors.isi_cancellation import IsiCanceller
from unsmear.detectors.two_pass import TwoPassDetector
from unsmear.models.channel_model import ChannelModel
from unsmear.models.mixture.shrinkage import Mixture
from unsmear.models.patterns import PatternTable, get_memory_limit
from unsmear.models.regressors import Filter
from unsmear.modulation.constellation import Constellation

# Fitted values are far inside these limits, which prevent float32 overflow from a corrupt file's values.
_MIN_VARIANCE, _MAX_VARIANCE = 1e-36, 1e30
_MAX_LLR_SCALE = 1e6
_MAX_PARAMETER_COUNT = 1e12


@dataclass(frozen=True)
class DetectorRecord:
    """One flat record for every detector class. Only an FNM has a `dimension`, and only two passes a `first_pass`."""

    filter: Filter
    table: PatternTable
    mixture: Mixture
    modulation_order: int
    llr_scale: float
    assumes_running_start: bool
    dimension: int = 0
    position: int = 0
    first_pass: DetectorRecord | None = None
    canceller: IsiCanceller | None = None

    @classmethod
    def from_value(cls, detector: BcjrDetector) -> Self:
        """Return the record of `detector`."""
        model, settings = detector.model, (detector.llr_scale, detector.assumes_running_start)
        record = cls(model.filter, model.table, model.mixture, model.modulation_order, *settings)
        if isinstance(detector, FnmDetector):
            return replace(record, dimension=detector.dimension, position=detector.position)
        if isinstance(detector, TwoPassDetector):
            return replace(record, first_pass=cls.from_value(detector.first_pass), canceller=detector.canceller)
        return record

    def to_value(self) -> BcjrDetector:
        """Return the detector. Pass it to `check_detector` before use."""
        model = ChannelModel(self.filter, self.table, self.mixture, self.modulation_order)
        arguments = model, self.llr_scale, self.assumes_running_start
        require_valid((self.first_pass is None) == (self.canceller is None), "canceller")
        if self.first_pass is not None and self.canceller is not None:
            require_valid(not (self.dimension or self.first_pass.dimension), "dimension")
            return TwoPassDetector(*arguments, first_pass=self.first_pass.to_value(), canceller=self.canceller)
        if self.dimension:
            return FnmDetector(*arguments, dimension=self.dimension, position=self.position)
        return BcjrDetector(*arguments)


def check_detector(detector: BcjrDetector, constellation: Constellation, sps: int, is_complex: bool) -> None:
    """Raise `InputError` unless the parts of `detector` agree with each other and with these equalizer settings."""
    model = detector.model
    _check_channel_model(model, len(constellation), sps, is_complex)
    priors = model.mixture.symbol_probabilities
    require_valid((priors is not None) == constellation.is_shaped, "symbol probabilities")
    if priors is not None:
        require_array(priors, "the symbol probabilities", (len(constellation),), "d", np.finfo(float).tiny, 1)
    require_valid(0 < detector.llr_scale < _MAX_LLR_SCALE, "LLR scale")
    if isinstance(detector, FnmDetector):
        require_valid(0 < detector.dimension <= MAX_DIMENSION, "dimension")
        require_valid(0 <= detector.position < model.memory + detector.dimension, "position")
    if isinstance(detector, TwoPassDetector):
        check_detector(detector.first_pass, constellation, sps, is_complex)
        _check_canceller(detector.canceller, model)


def _check_channel_model(model: ChannelModel, modulation_order: int, sps: int, is_complex: bool) -> None:
    model.filter.validate_input_format(sps, is_complex)
    table, mixture, output_count = model.table, model.mixture, len(model.filter.weights)
    require_valid(output_count <= 2 * sps, "number of filter outputs")
    require_array(table.counts, "the pattern counts", (None,), "d", minimum=0)
    memories = range(get_memory_limit(modulation_order, automatic=False) + 1)
    require_valid(model.modulation_order == modulation_order, "modulation order")
    require_valid(model.pattern_count in [modulation_order ** (memory + 1) for memory in memories], "pattern count")
    require_valid(table.total_count > 0, "number of observations")
    shape, dtype = (model.pattern_count, output_count), "D" if np.iscomplexobj(model.filter.weights) else "d"
    require_array(table.means, "the pattern means", shape, dtype)
    require_array(table.scatter, "the scatter", shape, "d", minimum=-1)  # Rounding can make it negative.
    require_array(mixture.means, "the mixture means", shape, dtype)
    require_array(mixture.variances, "the mixture variances", shape[:1], "d", minimum=_MIN_VARIANCE)
    require_valid(0 <= mixture.parameter_count < _MAX_PARAMETER_COUNT, "mixture parameter count")


def _check_canceller(canceller: IsiCanceller, model: ChannelModel) -> None:
    is_complex, disturbances = np.iscomplexobj(model.filter.weights), canceller.disturbances
    canceller.response.validate_input_format(1, is_complex)
    require_valid(len(canceller.response.weights) == len(model.filter.weights), "number of canceller outputs")
    require_valid(canceller.memory == model.memory, "canceller memory")
    require_valid(0 <= canceller.noise_variance < _MAX_VARIANCE, "canceller noise variance")
    require_array(canceller.points, "the canceller points", (model.modulation_order,), "FD" if is_complex else "fd")
    require_array(disturbances.tone_frequencies, "the tone frequencies", (None,), "d", -1, 1)
    require_array(disturbances.wander_weights, "the wander weights", (WANDER_TERM_COUNT,), "d")
    power_count = len(disturbances.tone_frequencies) + 2
    require_array(disturbances.relative_powers, "the disturbance powers", (power_count,), "d", minimum=0)
