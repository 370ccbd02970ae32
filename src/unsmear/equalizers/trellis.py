"""BCJR and Viterbi sequence detection on a Gaussian mixture."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_valid
from unsmear.detectors.bcjr import BcjrDetector, Observations
from unsmear.detectors.fnm import FnmDetector
from unsmear.detectors.trellis import Span
from unsmear.detectors.two_pass import TwoPassDetector
from unsmear.detectors.viterbi import detect_sequence
from unsmear.equalizers.base import MAX_SPS
from unsmear.equalizers.mixture import MixtureEqualizer, MixtureState
from unsmear.equalizers.state import Stream
from unsmear.models.channel_model import ChannelModel
from unsmear.models.least_squares import MIN_RELATIVE_MSE
from unsmear.models.mixture.shrinkage import Mixture
from unsmear.models.patterns import PatternTable, compute_max_memory
from unsmear.models.regressors import Filter
from unsmear.models.training_set import TrainingSet
from unsmear.modulation import posteriors
from unsmear.modulation.constellation import Constellation, resolve_constellation
from unsmear.modulation.detection import Detection
from unsmear.modulation.priors import get_priors
from unsmear.stream.normalization import Normalization
from unsmear.training.model_search import search_detector

_KNOWN_CHANNEL_WEIGHT = 65536  # Known symbols that a given channel counts as: enough that later ones change it slowly.


class TrellisEqualizer(MixtureEqualizer):
    """BCJR (MAP) or Viterbi (MLSE) detection, with a Gaussian mixture as the branch metrics.

    The model is z[n] = m(x[n - L], ..., x[n]) + noise, with a free mean m and a variance for each pattern of
    L + 1 symbols, so the channel may be any nonlinear function of them. z is the samples or, if `shorten` allows it
    and it fits better, the output of a channel-shortening filter with a target of L + 1 symbols. `cancel` then allows
    a second pass, which cancels residual ISI, tones and baseline wander using the first pass's decisions.

    `memory` is L; None selects it by penalized partial likelihood (PPL). `algorithm="viterbi"` detects the most
    probable sequence rather than the most probable symbols; its soft outputs still come from BCJR.
    See `Equalizer` for the other keywords.
    """

    kind = "trellis"

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        memory: int | None = None,
        algorithm: str = "bcjr",
        shorten: bool = True,
        cancel: bool = True,
        sps: int = 1,
        adapt: bool = False,
        normalize: bool = True,
        threads: int | None = None,
    ) -> None:
        super().__init__(constellation, memory=memory, sps=sps, adapt=adapt, normalize=normalize, threads=threads)
        self.algorithm = validation.validate_choice(algorithm, "algorithm", ("bcjr", "viterbi"))
        self.shorten, self.cancel = (
            validation.validate_boolean(shorten, "shorten"),
            validation.validate_boolean(cancel, "cancel"),
        )

    @classmethod
    def from_channel(
        cls, constellation: Constellation | str, means: ArrayLike, variance: ArrayLike, **options: Any
    ) -> Self:
        """Return the optimal detector for a known channel, in the units of the samples.

        `means[p]` is the noiseless sample n when the digits of p in base M are x[n - L], ..., x[n], the oldest most
        significant; with `sps` > 1 it is a row of samples. `variance` is E |noise|², for all patterns or for each.
        `options` are passed to the constructor.
        """
        constellation = resolve_constellation(constellation)
        sps = validation.validate_integer(options.get("sps", 1), "sps", 1, MAX_SPS)
        table = validation.validate_array(means, "means")
        memory = compute_max_memory(len(constellation), max(table.size // sps, 1))
        pattern_count = len(constellation) ** (memory + 1)
        if memory < 0 or table.size != pattern_count * sps:
            raise InputError(
                f"means needs a value for each of {len(constellation)}^(memory + 1) patterns, not {table.size}"
            )
        equalizer = cls(constellation, **{"shorten": False, "normalize": False, **options, "memory": memory})
        is_complex = constellation.is_complex or np.iscomplexobj(table)
        table = table.reshape(pattern_count, sps).astype(complex if is_complex else float)
        variances = validation.validate_array(variance, "variance").ravel()
        if variances.dtype.kind == "c" or variances.size not in (1, pattern_count) or (variances < 0).any():
            raise InputError(
                f"variance must be one number, or one for each of the {pattern_count} patterns, and not negative"
            )

        # Normalize to zero mean and unit variance, so that any units are representable in float32.
        normalization = Normalization(table.mean().item(), 1 / (float(table.std()) or 1.0))
        table = (table - normalization.offset) * normalization.gain
        variances = np.maximum(np.broadcast_to(variances, pattern_count) * normalization.gain**2, MIN_RELATIVE_MSE**2)
        counts = np.full(pattern_count, _KNOWN_CHANNEL_WEIGHT / pattern_count)
        model = ChannelModel(
            Filter.from_sample_lags(sps, memory * sps + np.arange(sps), is_complex),
            PatternTable(counts, table, np.outer(counts * variances, np.ones(sps))),
            Mixture(table, variances, parameter_count=table.size, symbol_probabilities=get_priors(constellation)),
            len(constellation),
        )
        detector = BcjrDetector(model, assumes_running_start=True)
        return equalizer._set_model(
            MixtureState(detector, trained_count=_KNOWN_CHANNEL_WEIGHT, is_locked=True), normalization, is_complex
        )

    @property
    def delay(self) -> int:
        return max(self._look_ahead, 0)

    def describe(self) -> dict[str, Any]:
        detector = self._learned.detector
        description = {"kind": self.kind, "algorithm": self.algorithm, "memory": self.memory, "parameters": 0}
        if detector is None:
            return description
        model = detector.model
        degrees = model.filter.features.degrees if model.is_shortened else np.zeros(0)
        taps = {"taps": int((degrees == 1).sum()), "nonlinear_taps": int((degrees > 1).sum())}
        canceller_sizes = detector.canceller.describe() if isinstance(detector, TwoPassDetector) else {}
        sizes = {"parameters": round(detector.parameter_count), "states": detector.trellis.state_count}
        return {**description, **sizes, **taps, **canceller_sizes}

    @property
    def _settings(self) -> dict[str, Any]:
        return {"memory": self._memory, "algorithm": self.algorithm, "shorten": self.shorten, "cancel": self.cancel}

    def _check_learned(self) -> None:
        super()._check_learned()
        require_valid(not isinstance(self._learned.detector, FnmDetector), "dimension")

    def _search_detector(self, training: TrainingSet) -> BcjrDetector:
        return search_detector(training, self._memory, self.shorten, self.cancel)

    def _detect_range(
        self, detector: BcjrDetector, stream: Stream, normalization: Normalization, start: int, stop: int
    ) -> Detection:
        def compute_observations(span: Span) -> Observations:
            priors = stream.read_priors(span.first_step, span.first_step + span.step_count)
            costs = None if priors is None else posteriors.compute_prior_costs(priors, self.constellation)
            return detector.compute_observations(stream.samples, normalization, span, costs, stream.tx_symbol_count)

        prior, threads = stream.read_priors(start, stop), self.threads
        if self.algorithm == "bcjr":
            buffer = detector.compute_posteriors(compute_observations, start, stop, threads)
            return Detection(self.constellation, buffer.decide_symbols(), lambda: buffer, prior)
        symbols, observations = detect_sequence(detector, compute_observations, start, stop, threads)
        compute_posteriors = partial(detector.compute_posteriors, observations.__getitem__, start, stop, threads)
        return Detection(self.constellation, symbols, compute_posteriors, prior)
