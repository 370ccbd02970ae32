"""Symbol-by-symbol MAP detection on a finite normal mixture (FNM)."""

from functools import partial
from typing import Any, ClassVar

from unsmear.core import validation
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_valid
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.detectors.fnm import MAX_DIMENSION, FnmDetector
from unsmear.equalizers.mixture import MixtureEqualizer
from unsmear.equalizers.state import Stream
from unsmear.models.training_set import MAX_DELAY, TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.stream.normalization import Normalization
from unsmear.training.cross_validation import select_calibrated_detector
from unsmear.training.model_search import fit_unfiltered_model, get_memory_range


class FNMEqualizer(MixtureEqualizer):
    """The Bayes equalizer of Ni and Adalı: P(x[k] = a) ∝ Σ φ(y) over the mixture's components with x[k] = a.

    y is the `dimension` symbol periods of samples that end `delay` periods after the symbol's own. The mixture has a
    component for each pattern of `memory` + `dimension` symbols. With None, training selects the memory and the delay,
    and the dimension is 2 × memory + 1.

    There are two extensions to the paper. The components share their coordinates, since each sample depends on only
    `memory` + 1 symbols; and the means of rare patterns are shrunk toward a smooth fit. `FiniteNormalMixture` is the
    paper's unmodified estimator. See `Equalizer` for the other keywords.
    """

    kind = "fnm"
    automatic: ClassVar = {"dimension": None}

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        memory: int | None = None,
        dimension: int | None = 2,
        delay: int | None = None,
        sps: int = 1,
        adapt: bool = False,
        normalize: bool = True,
        threads: int | None = None,
    ) -> None:
        super().__init__(constellation, memory=memory, sps=sps, adapt=adapt, normalize=normalize, threads=threads)
        self._dimension = validation.validate_optional_integer(dimension, "dimension", 1, MAX_DIMENSION)
        self._delay = validation.validate_optional_integer(delay, "delay", 0, MAX_DELAY)

    @property
    def dimension(self) -> int | None:
        """The symbol periods of samples in each decision: the selected number, once there is a model."""
        detector = self._learned.detector
        return detector.dimension if isinstance(detector, FnmDetector) else self._dimension

    @property
    def delay(self) -> int:
        detector = self._learned.detector
        if not isinstance(detector, FnmDetector):
            return self._delay or 0
        return max(self._look_ahead + detector.dimension - 1 - detector.position, 0)

    def describe(self) -> dict[str, Any]:
        detector = self._learned.detector
        sizes = {"memory": self.memory, "dimension": self.dimension, "delay": self.delay}
        return {"kind": self.kind, **sizes, "parameters": 0 if detector is None else round(detector.parameter_count)}

    @property
    def _settings(self) -> dict[str, Any]:
        return {"memory": self._memory, "dimension": self._dimension, "delay": self._delay}

    def _check_learned(self) -> None:
        super()._check_learned()
        require_valid(isinstance(self._learned.detector, FnmDetector | None), "dimension")
        require_valid(self._dimension in (None, self.dimension), "dimension")

    def _search_detector(self, training: TrainingSet) -> BcjrDetector:
        model = fit_unfiltered_model(training, get_memory_range(training, self._memory))
        dimension = self._dimension or 2 * model.memory + 1
        newest_position = model.memory + dimension - 1
        if self._delay is None:
            positions = sorted(range(newest_position + 1), key=lambda position: abs(position - newest_position / 2))[
                : model.memory + 2
            ]
        else:
            min_delay = model.filter.features.extent[1] - model.memory
            if self._delay < min_delay:
                raise InputError(
                    f"delay={self._delay} is too short: the channel delays each symbol by {min_delay} periods"
                )
            positions = [max(newest_position - self._delay + min_delay, 0)]
        candidates = [FnmDetector(model, dimension=dimension, position=position) for position in positions]
        return select_calibrated_detector(candidates, training, allow_ties=False)

    def _detect_range(
        self, detector: BcjrDetector, stream: Stream, normalization: Normalization, start: int, stop: int
    ) -> Detection:
        compute_observations = partial(
            detector.compute_observations,
            stream.samples,
            normalization,
            prior_costs=None,
            symbol_count=stream.tx_symbol_count,
        )
        buffer = detector.compute_posteriors(compute_observations, start, stop, self.threads)
        return Detection.from_posterior(self.constellation, buffer, stream.read_priors(start, stop))
