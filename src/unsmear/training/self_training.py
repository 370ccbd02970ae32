"""Self-training: decision-directed refitting of a detector on an unlabeled payload."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.detectors.lock_detector import LOCK_WINDOW, check_decision_directed_lock
from unsmear.models.channel_response import MAX_POSTCURSORS
from unsmear.models.predictability import estimate_correlation_energy
from unsmear.models.replay import replay_if_predictable, replay_independent_symbols
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.posteriors import compute_max_posterior_length
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization
from unsmear.training.cross_validation import select_calibrated_detector
from unsmear.training.llr_calibration import MIN_CALIBRATION_ERRORS

MAX_SELF_TRAINING_SYMBOLS = 2**16  # Payload symbols used. Bounds the run time.
_MAX_ROUNDS = 3  # Model searches on decisions, which bounds the run time,
_MIN_MULTIROUND_RATIO = 8  # if the payload is over this many times the training set. Otherwise there is one.
_MAX_TRAINING_RATIO = 4  # Training symbols per usable decision. With more, the decisions add too little data.
_MAX_SER = 0.15  # Estimated. Above it, a refit would reinforce the decision errors.
_MAX_SER_RATIO = 0.7  # Another round requires the last one to have lowered the estimated SER by this factor.
_NEGLIGIBLE_SER = 2e-4  # Below it, more accurate decisions would not change the fit.
# Errors in correlated decisions resemble ISI, and bias the taps in proportion to SER × correlation. If its square times
# the known symbol count exceeds this empirical value, that bias exceeds the error of the estimate from those alone.
_MAX_BIAS_RATIO = 0.1
_MAX_EM_ITERATIONS = 8  # Of stochastic EM. Bounds the run time.
_MIN_VARIANCE_GROWTH = 1.01  # Per iteration. EM has converged once the noise variance grows by less.

_DRIFT_BLOCK_LENGTH = 4096  # Symbols. The MSE of a block has a relative standard error of about 2%.
_DRIFT_THRESHOLD = 1.12  # MSE relative to the first two blocks: over four standard errors of that ratio.
_MIN_DRIFT_BLOCKS = 4  # Two reference blocks, and two final ones.

_MIN_OUTLIER_WINDOWS = 8  # Lock detector windows required for a usable median.
_OUTLIER_MSE_RATIO = 4  # Times the median: far outside the 25% standard deviation of a window's MSE.
_MIN_OUTLIER_MSE = 0.05  # Of the signal variance, added so that small errors at a high SNR are not outliers.


@dataclass(frozen=True)
class SelfTrainingResult:
    """`training` includes the payload's symbols if they were used. `has_drift` is whether the channel varies."""

    detector: BcjrDetector
    training: TrainingSet
    has_drift: bool


def fit_with_self_training(
    search: Callable[[TrainingSet], BcjrDetector], training: TrainingSet, scale: Normalization, samples: Array | None
) -> SelfTrainingResult:
    """Run `search` on `training`, then again with the decisions on the payload `samples` if they are reliable.

    If the channel drifts, only the stationary start of the payload is used.
    """
    detector = search(training)
    if samples is None:
        return SelfTrainingResult(detector, training, has_drift=False)
    decisions, error_probabilities, squared_errors = _detect_payload(detector, samples, scale)
    stationary_length, extended, previous_ser = _find_stationary_length(squared_errors), training, np.inf
    count, has_drift = min(stationary_length, MAX_SELF_TRAINING_SYMBOLS), stationary_length < len(squared_errors)
    samples = samples[: count * training.sps]
    for rounds_left in reversed(range(_MAX_ROUNDS if training.symbol_count < count / _MIN_MULTIROUND_RATIO else 1)):
        is_known = decisions[:count] != UNKNOWN_SYMBOL
        if is_known.sum() < training.symbol_count / _MAX_TRAINING_RATIO:
            break
        if (ser := error_probabilities[:count][is_known].mean()) > min(_MAX_SER, _MAX_SER_RATIO * previous_ser):
            break
        energy = estimate_correlation_energy(training.constellation.points, decisions[:count], MAX_POSTCURSORS)
        if ser**2 * energy * training.symbol_count > _MAX_BIAS_RATIO:
            break
        extended, previous_ser = training.append_decisions(samples, decisions[:count], scale, float(ser)), ser
        detector = search(replay_if_predictable(extended))
        if ser < _NEGLIGIBLE_SER or not rounds_left:
            break
        decisions, error_probabilities, _ = _detect_payload(detector, samples, scale)
    if extended is not training:
        is_labeled = extended.labels[len(training.labels) :] != UNKNOWN_SYMBOL
        detector, extended = _run_stochastic_em(detector, training, samples, is_labeled, scale, extended.is_predictable)
        # Only known symbols reveal the errors that a model makes with high confidence.
        if previous_ser * training.symbol_count >= MIN_CALIBRATION_ERRORS / 2:
            detector = replace(
                detector, llr_scale=min(detector.llr_scale, select_calibrated_detector([detector], training).llr_scale)
            )
    return SelfTrainingResult(detector, extended, has_drift)


def _run_stochastic_em(
    detector: BcjrDetector,
    training: TrainingSet,
    samples: Array,
    mask: Array,
    scale: Normalization,
    is_predictable: bool,
) -> tuple[BcjrDetector, TrainingSet]:
    """Refit the mixture and `llr_scale` on posterior draws in `mask`, since hard decisions underestimate the noise."""
    detector = replace(detector, llr_scale=min(detector.llr_scale, 1.0))
    for _ in range(_MAX_EM_ITERATIONS):
        drawn = np.where(mask, detector.draw_symbols(samples, scale), UNKNOWN_SYMBOL)
        extended = training.append_decisions(samples, drawn, scale)
        if is_predictable:
            extended = replay_independent_symbols(extended)
        previous_table, detector = detector.model.table, detector.refit_mixture(extended)
        if (
            detector.model.table.scatter.sum() / detector.model.table.total_count
            < _MIN_VARIANCE_GROWTH * previous_table.scatter.sum() / previous_table.total_count
        ):
            break
    return select_calibrated_detector([detector], extended), extended


def _detect_payload(detector: BcjrDetector, samples: Array, scale: Normalization) -> tuple[Array, Array, Array]:
    """Return each symbol's decision (`UNKNOWN_SYMBOL` if out of lock), error probability and squared residual."""
    detector = detector.sequence_detector
    count = len(samples) // detector.model.filter.features.symbol_period
    block_length = compute_max_posterior_length(detector.model.modulation_order)
    decisions, error_probabilities = np.empty(count, np.int32), np.empty(count)
    for start in range(0, count, block_length):
        stop = min(start + block_length, count)
        posterior = detector.compute_block_posterior(samples, scale, start, stop)
        decisions[start:stop] = posterior.argmax(axis=1)
        error_probabilities[start:stop] = 1 - posterior.max(axis=1).astype(float)
    if count <= detector.model.memory + LOCK_WINDOW:
        return np.full(count, UNKNOWN_SYMBOL), np.ones(count), np.zeros(count)
    outputs, patterns = detector.compute_steps(StreamBuffer(samples), scale, 0, decisions)
    is_locked = StreamBuffer(
        np.repeat(check_decision_directed_lock(detector.model, outputs, patterns), LOCK_WINDOW)
    ).read(0, count)
    errors = detector.model.compute_squared_errors(outputs, patterns)
    return np.where(is_locked, decisions, UNKNOWN_SYMBOL), error_probabilities, StreamBuffer(errors).read(0, count)


def _find_stationary_length(squared_errors: Array) -> int:
    """Return half the number of symbols before a lasting increase in MSE or, if there is none, the full length."""
    block_mse = (
        squared_errors[: len(squared_errors) // _DRIFT_BLOCK_LENGTH * _DRIFT_BLOCK_LENGTH]
        .reshape(-1, _DRIFT_BLOCK_LENGTH)
        .mean(axis=1)
    )
    if len(block_mse) < _MIN_DRIFT_BLOCKS:
        return len(squared_errors)
    is_high = block_mse > _DRIFT_THRESHOLD * block_mse[:2].mean()
    if not is_high[-2:].all():
        return len(squared_errors)
    return (len(is_high) - int(is_high[::-1].argmin())) * _DRIFT_BLOCK_LENGTH // 2


def find_outlier_symbols(detector: BcjrDetector, training: TrainingSet) -> Array:
    """Return which symbols are in or next to a window with an outlying MSE, as when the labels start in a dropout."""
    errors = detector.model.compute_squared_errors(*detector.compute_training_steps(training))
    sums = errors[: len(errors) // LOCK_WINDOW * LOCK_WINDOW].reshape(-1, LOCK_WINDOW).sum(axis=1)
    if np.count_nonzero(sums) < _MIN_OUTLIER_WINDOWS:
        return np.zeros(len(training.labels), bool)
    is_outlier = (
        sums
        > _OUTLIER_MSE_RATIO * np.median(sums[sums > 0])
        + _MIN_OUTLIER_MSE * LOCK_WINDOW * detector.model.mixture.signal_variance
    )
    is_excluded = np.convolve(is_outlier, np.ones(3), "same") > 0
    return StreamBuffer(np.repeat(is_excluded, LOCK_WINDOW)).read(0, len(training.labels))
