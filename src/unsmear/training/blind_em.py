"""Blind channel estimation by expectation-maximization (EM, or Baum-Welch) on the mixture's trellis.

EM converges to a local optimum, so it runs from several initial estimates at each order. It runs both on the raw
samples, for a short channel with any nonlinearity, and on a CMA equalizer's output, for a long channel.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.detectors.trellis import Trellis
from unsmear.dsp.numerics import EPSILON
from unsmear.kernels.vector import LANES, allocate_aligned
from unsmear.metrics.counting import estimate_ser
from unsmear.models.channel_model import ChannelModel
from unsmear.models.constant_modulus import select_cma_filter
from unsmear.models.least_squares import MIN_RELATIVE_MSE, NestedFit
from unsmear.models.mixture.shrinkage import Mixture
from unsmear.models.patterns import PatternTable, compute_max_memory, enumerate_patterns
from unsmear.models.ppl import compute_ppl
from unsmear.models.regressors import Filter
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import get_priors
from unsmear.stream.normalization import Normalization
from unsmear.training.model_search import search_detector

MIN_BLIND_SYMBOLS = 256  # Trades support for short captures against the reliability of blind lock.
_MAX_TRAINING_SYMBOLS = 2**16  # Bounds the run time of stochastic EM.
_MAX_REFINEMENTS = 8  # Steps of stochastic EM, each a full model search. Bounds the run time.
_MAX_ERROR_RATIO, _MIN_ERROR_DECREASE = 0.9, 1e-5  # A step must lower the estimated SER by 10%, plus this, to continue.
_EDGE_LENGTH = 16  # Symbols at each end that are left out of the estimated SER, since they lack samples.

# Signal detection, in blocks of MIN_BLIND_SYMBOLS.
_MAX_SEARCHED_BLOCKS = 4096  # Bounds the run time.
_STD_DIVISOR = 100  # Gives the standard deviation a small weight: it matters if the median differences are zero.
_ACTIVE_LEVEL_DIVISOR = 4  # A block is active within this amplitude ratio (12 dB) of the strongest block.

# Lock detection.
_LOCK_MARGIN = 10.0  # Nats of PPL above the best noise-only model. Trades false locks against sensitivity.
_AR_MODEL_SIZES = (1, 2, 3, 5, 9, 17)  # Parameters of the noise-only models: a mean, and AR order 0, 1, 2, 4, 8 or 16.
_NOISE_SHAPES = (1, 2, 4, 16)  # Generalized Gaussian exponents, from Laplacian to nearly uniform.
_MIN_RESIDUAL = 1e-9  # Of unit amplitude. Keeps the noise scale positive for an exact fit.

# EM. The iteration counts are empirical, and trade run time against the risk of a poor local optimum.
_EM_SYMBOLS = 4096  # Symbols in each iteration,
_LARGE_MODULATION_ORDER = 16  # doubled above this order, whose points each occur less often.
_MAX_PATTERNS = 1024  # Trellis branches. Bounds the time per iteration.
_OPEN_EYE_RATIO = 10  # Point spacing over RMS noise, above which the CMA output needs no trellis.
_MIN_SEARCHED_LENGTH = 3  # Taps. The order search never stops earlier, since a two-tap model may not fit at all.
_LINEAR_ITERATIONS = 15  # For every initial estimate.
_BINARY_ITERATIONS = 40  # For the best memoryless binary estimate.
_PRUNING_SCHEDULE = ((8, 12), (3, 20), (1, 60))  # (survivor count, iterations) per round with nonlinear terms.
_FINAL_ITERATIONS = 10  # For a linear refit of the best estimate.
_TOLERANCE = 0.02  # Nats per iteration at convergence: small against the PPL penalty of one parameter.
_LINEAR_RIDGE, _NONLINEAR_RIDGE = 1e-6, 0.1  # In symbols. The second is larger, as u² and u³ may be collinear with u.
_MIN_VARIANCE = 10 * MIN_RELATIVE_MSE  # Of unit power. The likelihood is unbounded as the variance tends to zero.

# Initial estimates. The noise fractions are empirical: larger ones converge more slowly, but from further away.
_PHASE_COUNT = 12  # Carrier phases tried within one period of the constellation's rotational symmetry.
_MAX_NOISE_FRACTION = 0.5  # Of the output power, for a memoryless estimate,
_NOISE_SPACING_DIVISOR = 8  # which otherwise starts at spacing² over this, so that adjacent components overlap.
_DECISION_NOISE_FRACTION = 0.05  # For a decision-directed estimate.
_DEFAULT_NOISE_FRACTION = 0.1  # For the other estimates.
_MIN_SIGNAL_FRACTION = 0.1  # Of the output power. All-zero taps are a fixed point of EM.
_MAX_ENUMERATED_LENGTH, _MAX_ENUMERATED_PATTERNS = 4, 64  # Taps and branches, up to which extra estimates are cheap.
_SIDE_TAP = 0.3  # Of the main tap: moderate ISI, tried with both signs.


def build_blind_training_set(
    constellation: Constellation, sps: int, samples: Array, scale: Normalization
) -> TrainingSet:
    """Return a training set whose labels are drawn from the best blind model's posterior, with that posterior.

    The sign or phase ambiguity cannot be resolved blind. The labels use the rotation of the strongest path.
    """
    samples = _skip_leading_silence(samples, sps)[: _MAX_TRAINING_SYMBOLS * sps]
    if len(samples) < MIN_BLIND_SYMBOLS * sps:
        raise InputError(
            f"too few symbols for blind training: {len(samples) // sps}, expected at least {MIN_BLIND_SYMBOLS}"
        )
    detector = _fit_blind_detector(constellation, sps, scale.apply(samples))
    labels, posterior = detector.draw_symbols(samples, scale), detector.compute_block_posterior(samples, scale)
    is_drawn, error_probability = np.ones(len(labels), bool), _estimate_interior_ser(posterior)
    labels, refined = run_stochastic_em(constellation, sps, samples, scale, labels, is_drawn, error_probability)
    training = TrainingSet.from_samples(constellation, sps, samples, labels, scale)
    return replace(training, posterior=posterior if refined is None else refined)


def run_stochastic_em(
    constellation: Constellation,
    sps: int,
    samples: Array,
    scale: Normalization,
    labels: Array,
    is_drawn: Array,
    error_probability: float,
) -> tuple[Array, Array | None]:
    """Alternately fit the full trellis model to `labels`, and redraw those that are `is_drawn` from its posterior.

    Return the labels and that posterior, which is None if no model's estimated SER is below `error_probability`.
    """
    best_posterior = None
    for _ in range(_MAX_REFINEMENTS):
        training = TrainingSet.from_samples(constellation, sps, samples, labels, scale)
        detector = search_detector(training, None, shorten=True)
        posterior = detector.compute_block_posterior(samples, scale)
        previous, error_probability = error_probability, _estimate_interior_ser(posterior[is_drawn])
        if error_probability < previous:
            labels, best_posterior = np.where(is_drawn, detector.draw_symbols(samples, scale), labels), posterior
        if error_probability > _MAX_ERROR_RATIO * previous - _MIN_ERROR_DECREASE:
            break
    return labels, best_posterior


def _estimate_interior_ser(posterior: Array) -> float:
    """Return `estimate_ser` without the symbols at each end, unless there are no others."""
    return estimate_ser(posterior[_EDGE_LENGTH:-_EDGE_LENGTH] if len(posterior) > 2 * _EDGE_LENGTH else posterior)


def _skip_leading_silence(samples: Array, sps: int) -> Array:
    """Return `samples` from the first block of `MIN_BLIND_SYMBOLS` symbols that contains a signal throughout."""
    block_size = MIN_BLIND_SYMBOLS * sps
    blocks = samples[: min(len(samples), _MAX_SEARCHED_BLOCKS * block_size) // block_size * block_size].reshape(
        -1, block_size
    )
    if not len(blocks):
        return samples
    levels = np.median(np.abs(np.diff(blocks[:, ::sps])), axis=1) + blocks.std(axis=1) / _STD_DIVISOR
    first_active = int(np.argmax(levels >= levels.max() / _ACTIVE_LEVEL_DIVISOR))
    return samples[(first_active + (0 < first_active < len(levels) - 1)) * block_size :]


def _fit_blind_detector(constellation: Constellation, sps: int, samples: Array) -> BcjrDetector:
    """Return the EM detector with the lowest estimated SER. Raise `NoLockError` if noise fits `samples` as well."""
    count = min(len(samples) // sps, _EM_SYMBOLS * (1 + (len(constellation) > _LARGE_MODULATION_ORDER)))
    strongest_phase = int(samples[: len(samples) // sps * sps].reshape(-1, sps).var(axis=0).argmax())
    identity_filter = Filter.from_sample_lags(sps, np.array([strongest_phase]), np.iscomplexobj(samples))
    cma_filter = select_cma_filter(constellation, sps, samples, strongest_phase)
    cma_em = _EmEstimator(constellation, cma_filter.compute_outputs(samples, count)[:, 0])
    cma_fit = cma_em.run_multistart(cma_em.build_memoryless_estimates())
    candidates = [(cma_fit.ppl - cma_em.compute_noise_only_ppl(), cma_filter, cma_fit)]
    if cma_fit.variance > (constellation.spacing / _OPEN_EYE_RATIO) ** 2:
        raw_em = _EmEstimator(constellation, identity_filter.compute_outputs(samples, count)[:, 0])
        fit = raw_em.select_order(constellation.points[cma_fit.decide_symbols(cma_em.outputs)])
        candidates.append((fit.ppl - raw_em.compute_noise_only_ppl(), identity_filter, fit))

    detectors = [
        fit.to_detector(rx_filter, constellation) for margin, rx_filter, fit in candidates if margin > _LOCK_MARGIN
    ]
    if not detectors:
        raise NoLockError(
            f"no lock: no {constellation.name} symbols were detected. Likely causes: the wrong modulation, the wrong "
            "samples per symbol, a clock or carrier offset, too much ISI for blind equalization, or no signal."
        )
    return min(
        detectors,
        key=lambda detector: _estimate_interior_ser(
            detector.compute_block_posterior(samples[: count * sps], Normalization())
        ),
    )


@dataclass(frozen=True)
class _EmEstimate:
    """`taps` (oldest symbol first) is the linear part of `means`. `ppl` is the PPL of the unlabeled outputs."""

    taps: Array
    means: Array
    variance: float
    ppl: float = -math.inf

    def decide_symbols(self, outputs: Array) -> Array:
        """Return the index of the mean nearest to each of `outputs`."""
        indices: Array = np.abs(outputs[:, None] - self.means).argmin(axis=1)
        return indices

    def to_detector(self, rx_filter: Filter, constellation: Constellation) -> BcjrDetector:
        """Return the detector for this estimate of the channel up to the output of `rx_filter`."""
        points, cursor = constellation.points, int(np.abs(self.taps).argmax())
        # Of the constellation's symmetries, use the one that brings the main tap's phase closest to zero.
        rotation = max(constellation.symmetries, key=lambda symmetry: float((self.taps[cursor] * symmetry).real))
        digits = constellation.nearest(points * rotation)[enumerate_patterns(len(points), len(self.taps))]
        means = self.means[digits @ len(points) ** np.arange(len(self.taps))[::-1], None]
        table = PatternTable.create_empty(len(means), 1, np.iscomplexobj(means))
        mixture = Mixture(means, np.full(len(means), self.variance), symbol_probabilities=get_priors(constellation))
        return BcjrDetector(ChannelModel(rx_filter.advance_output(cursor), table, mixture, len(points)))


class _EmEstimator:
    """EM on one output per symbol. The means are first a linear filter u of the symbols, then a cubic in u."""

    def __init__(self, constellation: Constellation, outputs: Array) -> None:
        self._constellation, self._is_complex = constellation, np.iscomplexobj(outputs)
        self.outputs = outputs[: len(outputs) // LANES * LANES].astype(complex if self._is_complex else float)
        self._energy, self._count = float(np.vdot(self.outputs, self.outputs).real), len(self.outputs)
        self._part_count = 2 if self._is_complex else 1
        self._lanes = allocate_aligned(self._count // LANES, self._part_count + 1, LANES)
        self._lanes[:, :-1] = self.outputs.view(float).reshape(LANES, -1, self._part_count).transpose(1, 2, 0)
        self._lanes[:, -1] = 1

    def compute_noise_only_ppl(self) -> float:
        """Return the highest PPL of the null hypothesis: autoregressive (AR) generalized Gaussian noise."""
        lagged = [np.roll(self.outputs, lag) for lag in range(1, _AR_MODEL_SIZES[-1])]
        design = np.column_stack([np.ones(self._count), *lagged])
        fit, scores = NestedFit.from_design(design, self.outputs), []
        for size in _AR_MODEL_SIZES:
            errors = np.abs((self.outputs - design[:, :size] @ fit.solve_weights(size)).view(float)) + _MIN_RESIDUAL
            for shape in _NOISE_SHAPES:
                ml_scale = (shape * np.mean(errors**shape)) ** (1 / shape)
                mean_log_density = math.log(shape / (2 * ml_scale * math.gamma(1 / shape))) - 1 / shape
                scores.append(compute_ppl(mean_log_density * len(errors), self._part_count * size + 1, self._count))
        return float(max(scores))

    def build_memoryless_estimates(self) -> list[_EmEstimate]:
        """Return single-tap initial estimates: one per trial carrier phase, or only one for real outputs."""
        angles = 2 * np.pi / len(self._constellation.symmetries) * np.arange(_PHASE_COUNT) / _PHASE_COUNT
        rotations = np.exp(1j * angles) if self._is_complex else np.ones(1)
        return [
            self._build_estimate(
                np.array([rotation]), min(_MAX_NOISE_FRACTION, self._constellation.spacing**2 / _NOISE_SPACING_DIVISOR)
            )
            for rotation in rotations
        ]

    def select_order(self, decisions: Array) -> _EmEstimate:
        """Return the estimate with the highest PPL, raising the order until two in succession do not improve it.

        `decisions` are tentative constellation points, one per output, for a decision-directed initial estimate.
        """
        fits = [self.run_multistart(self.build_memoryless_estimates())]
        max_memory = compute_max_memory(len(self._constellation), _MAX_PATTERNS)
        shifted = [np.roll(decisions, -lag) for lag in range(-max_memory - 2, max_memory + 3)]
        response = NestedFit.from_design(np.column_stack(shifted), self.outputs).solve_weights()
        for length in range(2, max_memory + 2):
            start = int(np.convolve(np.abs(response) ** 2, np.ones(length), "valid").argmax())
            initial_estimates = [
                self._build_estimate(response[start : start + length], _DECISION_NOISE_FRACTION),
                *self._generate_estimates(fits[-1], length),
            ]
            fits.append(self.run_multistart(initial_estimates))
            if len(fits) - 1 - int(np.argmax([fit.ppl for fit in fits])) >= 2 and length >= _MIN_SEARCHED_LENGTH:
                break
        return max(fits, key=lambda fit: fit.ppl)

    def run_multistart(self, initial_estimates: list[_EmEstimate]) -> _EmEstimate:
        """Run EM from all `initial_estimates`, prune them in rounds by PPL, and return the best after convergence."""
        fits = [self._run_em(estimate, _LINEAR_ITERATIONS, degree=1) for estimate in initial_estimates]
        if len(fits[0].means) == 2:  # Any function of two levels is affine.
            return self._run_em(max(fits, key=lambda fit: fit.ppl), _BINARY_ITERATIONS, degree=1)
        for survivor_count, max_iterations in _PRUNING_SCHEDULE:
            fits = sorted(fits, key=lambda fit: -fit.ppl)[:survivor_count]
            fits = [self._run_em(fit, max_iterations, degree=3) for fit in fits]
        return max(self._run_em(fits[0], _FINAL_ITERATIONS, degree=1), fits[0], key=lambda fit: fit.ppl)

    def _generate_estimates(self, shorter: _EmEstimate, length: int) -> Iterator[_EmEstimate]:
        """Yield initial estimates of `length` taps, given the best estimate `shorter` with one tap fewer."""
        for padding in ((1, 0), (0, 1)):
            yield self._build_estimate(np.pad(shorter.taps, padding), shorter.variance * self._count / self._energy)
        if len(self._constellation) ** length <= _MAX_ENUMERATED_PATTERNS and length <= _MAX_ENUMERATED_LENGTH:
            combinations = itertools.product((_SIDE_TAP, -_SIDE_TAP), repeat=min(length - 1, 2))
            for cursor, side_taps in itertools.product(range(length), combinations):
                yield self._build_estimate(
                    np.insert(np.resize(side_taps, length - 1), cursor, 1), _DEFAULT_NOISE_FRACTION
                )
        if length <= _MAX_ENUMERATED_LENGTH:  # The same magnitude response, with the opposite phase response.
            yield self._build_estimate(np.pad(shorter.taps[::-1].conj(), (0, 1)), _DEFAULT_NOISE_FRACTION)

    def _enumerate_symbols(self, length: int) -> Array:
        return self._constellation.points[enumerate_patterns(len(self._constellation), length)]

    def _build_estimate(self, taps: Array, noise_fraction: float) -> _EmEstimate:
        """Return the linear estimate with `taps` scaled so that noise is `noise_fraction` of the output power."""
        power = self._energy / self._count
        taps = (
            taps * math.sqrt(power * max(1 - noise_fraction, _MIN_SIGNAL_FRACTION)) / (np.linalg.norm(taps) + EPSILON)
        )
        taps = taps.astype(self.outputs.dtype)
        return _EmEstimate(
            taps, self._enumerate_symbols(len(taps)) @ taps, max(noise_fraction * power, MIN_RELATIVE_MSE)
        )

    def _run_em(self, fit: _EmEstimate, max_iterations: int, degree: int) -> _EmEstimate:
        """Return `fit` after EM iterations, with means that are a polynomial of `degree` 1 or 3 in u."""
        modulation_order, length = len(self._constellation), len(fit.taps)
        symbols, priors = self._enumerate_symbols(length), get_priors(self._constellation)
        design = np.ones((len(symbols), length + degree), self.outputs.dtype)
        design[:, :length] = symbols
        ridge, ppl = np.diag([_LINEAR_RIDGE] * (length + 1) + [_NONLINEAR_RIDGE] * (degree - 1)), -math.inf
        for _ in range(max_iterations):
            # E-step: each pattern's expected count and sum of outputs, by the forward-backward algorithm.
            mixture = Mixture(fit.means[:, None], np.full(len(symbols), fit.variance), symbol_probabilities=priors)
            log_sum, statistics = Trellis(mixture, modulation_order).compute_expectations(self._lanes)
            log_normalizer = math.log(modulation_order) + self._part_count / 2 * math.log(
                2 * math.pi * fit.variance / self._part_count
            )
            previous_ppl = ppl
            ppl = compute_ppl(
                log_sum - self._count * log_normalizer, self._part_count * (length + degree) + 1, self._count
            )

            # M-step: weighted least squares.
            counts = statistics[:, 0]
            sums = statistics[:, 1] + 1j * statistics[:, 2] if self._is_complex else statistics[:, 1]
            if degree > 1:
                u = symbols @ fit.taps / (np.linalg.norm(fit.taps) + EPSILON)
                design[:, -2], design[:, -1] = u * u, u * np.abs(u) ** 2
            adjoint = design.conj().T
            projection = adjoint @ sums
            weights = np.linalg.solve((adjoint * counts) @ design + ridge, projection)
            variance = max((self._energy - np.vdot(projection, weights).real) / self._count, _MIN_VARIANCE)
            fit = _EmEstimate(weights[:length], design @ weights, variance, ppl)
            if abs(ppl - previous_ppl) < _TOLERANCE:
                break
        return fit
