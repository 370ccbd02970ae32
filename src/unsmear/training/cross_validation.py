"""Model selection and LLR calibration by log-loss on the training set.

Models with different filters have different observations, so their PPLs are not comparable, but the log-losses of their
posteriors are. At a high SNR, the training set has too few errors to estimate that loss. So the residual noise is
amplified, which preserves its spectrum and distribution, until the best model makes enough errors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.threads import map_in_threads
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.models.channel_response import MAX_NOISE_FRACTION, estimate_noise
from unsmear.models.patterns import MIN_DIVISOR, PatternTable, erode_mask
from unsmear.models.training_set import MIN_THREADED_SYMBOLS, TrainingSet, cache_per_training_set
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization
from unsmear.training.llr_calibration import PosteriorScores, estimate_standard_error

MIN_SCORED_SYMBOLS = 64  # With fewer, the log-loss is too noisy to rank models.
_EDGE_MARGIN = 4  # Symbols not scored next to a gap in the noise estimate, where the noise is only partly amplified,
_MIN_SYMBOLS_FOR_MARGIN = 4 * MIN_SCORED_SYMBOLS  # unless so few are valid that all are needed.

# The search for the noise gain.
_TARGET_ERRORS = 300  # Symbol errors: a relative standard error of about 6%, if they are independent.
_MAX_TARGET_SER = 0.03  # At a higher error rate, the ranking may not hold at the actual SNR.
_ERRORS_PER_LABEL_ERROR = 20  # With decisions as labels: so that wrong labels cause about 5% of the errors,
_MAX_DECISION_DIRECTED_SER = 0.1  # up to this error rate,
_MIN_DECISION_DIRECTED_GAIN = 1.25  # and with at least this amplitude gain (2 dB).
_MAX_GAIN_STEPS = 12  # Bounds the run time.
_REFERENCE_FRACTION, _BEST_FRACTION = 0.6, 0.4  # Of the target: errors that suffice for one candidate, and for all.
_MIN_ERRORS = 0.1  # Replaces an error count of zero in a logarithm.
_INITIAL_DISTANCE = (
    5.5  # Noise standard deviations to an error at the initial gain: too few errors, so gain only rises.
)
_MAX_NOISE_GAIN = 1e4  # Amplitude (80 dB). Ends the search on a noiseless channel.

# Ties, which resolve to the model of lower complexity. The values are empirical.
_MAX_TIE_FRACTION = 0.03  # Of the loss. A larger difference decides even if it is not statistically significant.
_MIN_TIE_LOSS = 0.5  # Nats: less than the loss of one symbol error.
_MARGIN_GAIN = 1.5  # Above this noise gain the link has SNR margin, and a small improvement has no value,
_MARGIN_SLOPE, _MAX_MARGIN_FRACTION = 0.15, 0.25  # so ties widen by this loss fraction per unit of gain, to this limit.

# Two-fold cross-validation of the mixture.
_MIN_FOLD_PATTERNS = 64  # A smaller table does not overfit noticeably.
_MIN_FOLD_OBSERVATIONS = 1000  # With fewer, half of the data gives a much worse table.
_MAX_FOLD_REDUCTION = 3  # Each fold must keep more than 1/3 of the observations.


@dataclass(frozen=True)
class Candidate:
    """A model to compare. `compute_posterior` takes normalized samples and the amplitude gain of their noise.

    `parameter_fraction` is parameters per fitted sample: about the fraction of the noise power that the fit absorbs.
    """

    compute_posterior: Callable[[Array, float], Array]
    parameter_fraction: float


@cache_per_training_set
def compute_scored_mask(training: TrainingSet) -> Array:
    """Return which of the first symbols of `training` count toward the log-loss."""
    is_valid = estimate_noise(training).is_valid
    return erode_mask(is_valid, _EDGE_MARGIN, _EDGE_MARGIN) if is_valid.sum() > _MIN_SYMBOLS_FOR_MARGIN else is_valid


def evaluate_candidate(candidate: Candidate, training: TrainingSet, noise_gain: float) -> PosteriorScores:
    """Return the scores of `candidate` on the scored symbols, with the noise amplitude multiplied by `noise_gain`."""
    noise, mask = estimate_noise(training), compute_scored_mask(training)
    added_noise = (
        np.float32(noise_gain + min(candidate.parameter_fraction / (1 - candidate.parameter_fraction), 1) - 1)
        * noise.samples
    )
    posterior = StreamBuffer(
        candidate.compute_posterior(training.samples[: len(added_noise)] + added_noise, noise_gain)
    ).read(0, len(mask))
    return PosteriorScores.from_posterior(posterior[mask], training.labels[: len(mask)][mask])


def evaluate_with_noise_gain(
    candidates: Sequence[Candidate], training: TrainingSet, min_gain: float, max_gain: float
) -> tuple[list[PosteriorScores], float]:
    """Return the scores, and the noise gain from `min_gain` to `max_gain` that gives all candidates enough errors."""
    mask = compute_scored_mask(training)
    count = int(mask.sum())
    target_errors, noise_gain = min(_TARGET_ERRORS, _MAX_TARGET_SER * count), min(min_gain, max_gain)
    if not training.is_data_aided[: len(mask)][mask].all():
        # Wrong decisions favor the model that made them, and truncate the noise. So most errors must be new ones.
        min_ser = min(_ERRORS_PER_LABEL_ERROR * training.error_probability, _MAX_DECISION_DIRECTED_SER)
        target_errors, noise_gain = max(target_errors, min_ser * count), max(noise_gain, _MIN_DECISION_DIRECTED_GAIN)

    evaluate_cached, reference = cache(partial(evaluate_candidate, training=training)), candidates[-1]
    for _ in range(2):
        for _ in range(_MAX_GAIN_STEPS):
            if (
                noise_gain >= max_gain
                or (error_count := evaluate_cached(reference, noise_gain=noise_gain).error_count)
                >= _REFERENCE_FRACTION * target_errors
            ):
                break
            # In a Gaussian tail, ln SER is about proportional to -1 / gain².
            step = math.sqrt(math.log(count / max(error_count, _MIN_ERRORS)) / math.log(count / target_errors))
            noise_gain = min(noise_gain * step, max_gain)
        results = map_in_threads(
            partial(evaluate_cached, noise_gain=noise_gain), candidates, count > MIN_THREADED_SYMBOLS
        )
        reference = candidates[int(np.argmin([scores.error_count for scores in results]))]
        if noise_gain >= max_gain or min(scores.error_count for scores in results) >= _BEST_FRACTION * target_errors:
            break
    return results, noise_gain


def select_lowest_loss(losses: Sequence[Array], noise_gain: float, allow_ties: bool = True) -> int:
    """Return the first index whose total loss is the lowest or, with `allow_ties`, not significantly higher.

    `losses` holds each model's loss per symbol, in order of increasing complexity.
    """
    lowest = min(losses, key=np.sum)
    margin = min(_MARGIN_SLOPE * (noise_gain - _MARGIN_GAIN), _MAX_MARGIN_FRACTION) * float(lowest.sum())

    def compute_tolerance(loss: Array) -> float:
        return (
            max(min(estimate_standard_error(loss - lowest), _MAX_TIE_FRACTION * lowest.sum()), margin) + _MIN_TIE_LOSS
            if allow_ties
            else 0.0
        )

    return next(index for index, loss in enumerate(losses) if (loss - lowest).sum() <= compute_tolerance(loss))


def select_calibrated_detector(
    detectors: Sequence[BcjrDetector], training: TrainingSet, allow_ties: bool = True
) -> BcjrDetector:
    """Return the one of `detectors` that `select_lowest_loss` selects, with its `llr_scale` calibrated."""
    estimate_noise(training)  # Fill the cache before the threads read it.
    use_threads = training.is_large
    detectors = map_in_threads(
        lambda detector: replace(detector, llr_scale=_estimate_initial_llr_scale(detector, training)),
        detectors,
        use_threads,
    )
    if compute_scored_mask(training).sum() < MIN_SCORED_SYMBOLS:
        return detectors[0]
    candidates = map_in_threads(lambda detector: build_candidate(detector, training), detectors, use_threads)
    distance = max(_estimate_error_distance(detector) for detector in detectors) * training.constellation.spacing
    results, noise_gain = evaluate_with_noise_gain(candidates, training, distance / _INITIAL_DISTANCE, _MAX_NOISE_GAIN)
    llr_scales = [scores.estimate_llr_scale() for scores in results]
    index = select_lowest_loss(
        list(map(PosteriorScores.compute_losses, results, llr_scales, strict=False)), noise_gain, allow_ties
    )
    return replace(detectors[index], llr_scale=detectors[index].llr_scale * llr_scales[index])


def _compute_parameter_fraction(detector: BcjrDetector) -> float:
    return min(
        detector.parameter_count / (detector.model.table.total_count * len(detector.model.filter.weights)),
        MAX_NOISE_FRACTION,
    )


def build_candidate(detector: BcjrDetector, training: TrainingSet) -> Candidate:
    """Return `detector` as a `Candidate`. A large mixture overfits outliers, so it gets two-fold cross-validation."""
    count, sps = len(estimate_noise(training).is_valid), training.sps
    folds, parameter_fraction = [detector], _compute_parameter_fraction(detector)
    model = detector.model
    if model.pattern_count >= _MIN_FOLD_PATTERNS and model.table.total_count >= _MIN_FOLD_OBSERVATIONS:
        outputs, patterns = detector.compute_training_steps(training, count)
        pattern_count, halves = model.pattern_count, (slice(count // 2), slice(count // 2, None))
        tables = [
            model.table.subtract_table(PatternTable.from_observations(outputs[half], patterns[half], pattern_count))
            for half in halves
        ]
        if min(table.total_count for table in tables) > model.table.total_count / _MAX_FOLD_REDUCTION:
            folds = [replace(detector, model=model.refit_mixture(table, training.constellation)) for table in tables]
            parameter_fraction *= 1 - model.mixture.parameter_count / detector.parameter_count

    def compute_posterior(samples: Array, noise_gain: float) -> Array:
        bounds, blocks = (0, count // 2, count) if len(folds) > 1 else (0, count), []
        for fold, start, fold_stop in zip(folds, bounds, bounds[1:], strict=False):
            stop = max(min(fold_stop, len(samples) // sps), start)
            blocks.append(fold.scale_noise(noise_gain).compute_block_posterior(samples, Normalization(), start, stop))
        return np.concatenate(blocks)

    return Candidate(compute_posterior, parameter_fraction)


def _estimate_initial_llr_scale(detector: BcjrDetector, training: TrainingSet) -> float:
    """Return the mixture's variance over the predicted out-of-sample MSE, at most 1.

    With parameter fraction f, the training MSE is 1 - f of the noise power; the test MSE is about 1 / (1 - f) of it.
    """
    outputs, patterns = detector.compute_training_steps(training, len(estimate_noise(training).is_valid))
    if not (is_known := patterns != UNKNOWN_SYMBOL).any():
        return 1.0
    model = detector.model
    mse = (
        np.mean(np.abs(outputs - model.compute_branch_means(patterns))[is_known] ** 2)
        / (1 - _compute_parameter_fraction(detector)) ** 2
    )
    return min(float(np.mean(model.mixture.variances[patterns[is_known]]) / (mse + MIN_DIVISOR)), 1.0)


def _estimate_error_distance(detector: BcjrDetector) -> float:
    """Return the approximate distance to a single-symbol error, in noise standard deviations, for unit spacing."""
    mixture = detector.model.mixture
    return (
        math.sqrt(mixture.signal_variance * mixture.means.shape[1] * detector.llr_scale / mixture.variances.mean()) / 2
    )
