"""The lock detector of the symbol-by-symbol equalizers, evaluated once per segment of the stream.

Decision-directed adaptation also converges on noise. So the weights are checkpointed after each segment that passes
the lock test and rolled back after one that fails; adaptation is then held off until the signal returns.
"""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel

SEGMENT_LENGTH = 128  # Symbols per lock test. Trades the variance of its statistics against detection delay.
_INPUT_STRIDE = 4  # Symbols between the inputs used to estimate signal power; subsampling saves time.
_HYSTERESIS_COUNT = 2  # Segments: failures before loss of lock, and passes needed to cancel one failure.
_MAX_HOLDOFF_COUNT = 3 * _HYSTERESIS_COUNT  # Segments. Bounds the recovery time after a long dropout.
_ERROR_COUNT_MARGIN = 2  # Symbol errors, so that a segment with few known symbols does not fail by chance.
_MIN_INPUT_VARIANCE = 0.04  # Relative to the normalized input's unit power (-14 dB). Less is treated as no signal.
_BASELINE_TIME_CONSTANT = 8  # Segments. Trades the baseline's variance against its tracking speed.

# Indices into `lock_state`. The first seven accumulate over the current segment; each equalizer defines the metric in
# METRIC_SUM. TRAINED_SEGMENT_COUNT counts consecutive passing segments whose symbols are all known.
# CHANCE_ERROR_RATE is the symbol error rate of random guessing.
KNOWN_COUNT, ERROR_COUNT, TRANSITION_COUNT, METRIC_SUM, INPUT_SUM, INPUT_SQUARE_SUM, PREVIOUS_SYMBOL = range(7)
BASELINE_METRIC, HOLDOFF_COUNT, FAILURE_COUNT, TRAINED_SEGMENT_COUNT, CHANCE_ERROR_RATE, LOCKED = range(7, 13)
# Row indices of `weights`.
CURRENT, CHECKPOINT = range(2)
# Results of `evaluate_segment`.
CONTINUE, ROLL_BACK, TRAINING_MISMATCH = range(3)


@inline_kernel
def find_run_stop(tx_symbols: Array, start: int, position: int) -> int:
    """Return the stop index of the run from `start` that stays in one segment and is all known or all unknown."""
    stop = min(len(tx_symbols), start + SEGMENT_LENGTH - (position + start) % SEGMENT_LENGTH)
    run, known_count = tx_symbols[start:stop], 0
    for k in range(len(run)):
        known_count += run[k] >= 0
    if 0 < known_count < len(run):
        stop = start + 1
        while (tx_symbols[stop] >= 0) == (tx_symbols[start] >= 0):
            stop += 1
    return stop


@inline_kernel
def accumulate_run(lock_state: Array, symbols: Array, tx_symbols: Array, inputs: Array, position: int) -> None:
    """Add one run's statistics to `lock_state`.

    `inputs` has one equalizer input for each symbol, and `position` is the stream index of the first symbol.
    """
    input_sum, square_sum = lock_state[INPUT_SUM], lock_state[INPUT_SQUARE_SUM]
    for k in range(-position % _INPUT_STRIDE, len(symbols), _INPUT_STRIDE):
        value = inputs[np.uintp(k)]
        input_sum, square_sum = input_sum + value, square_sum + value * value
    lock_state[INPUT_SUM], lock_state[INPUT_SQUARE_SUM] = input_sum, square_sum
    error_count, transition_count = 0, int(symbols[0] != lock_state[PREVIOUS_SYMBOL])
    if tx_symbols[0] >= 0:
        for k in range(len(symbols)):
            error_count += symbols[k] != tx_symbols[k]
        lock_state[KNOWN_COUNT] += len(symbols)
    next_symbols = symbols[1:]
    for k in range(len(next_symbols)):
        transition_count += next_symbols[k] != symbols[k]
    lock_state[ERROR_COUNT] += error_count
    lock_state[TRANSITION_COUNT] += transition_count
    lock_state[PREVIOUS_SYMBOL] = symbols[-1]


@inline_kernel
def evaluate_segment(lock_state: Array, slope: float, margin: float, is_tested: bool, is_protected: bool) -> int:
    """Run the lock test on a complete segment, reset its statistics, and return the action to take.

    A segment with no known symbols passes if its mean metric is below `slope` × the baseline + `margin`. If not
    `is_tested`, only the reset is done. If not `is_protected`, lock is reported but the result is always `CONTINUE`.
    """
    metric = lock_state[METRIC_SUM] / SEGMENT_LENGTH
    baseline = lock_state[BASELINE_METRIC]
    has_known_symbols = lock_state[KNOWN_COUNT] > 0
    is_fully_known = lock_state[KNOWN_COUNT] == SEGMENT_LENGTH
    if has_known_symbols:
        passed = (
            lock_state[ERROR_COUNT] <= lock_state[KNOWN_COUNT] * lock_state[CHANCE_ERROR_RATE] / 2 + _ERROR_COUNT_MARGIN
        )
    else:
        # Decision feedback can sustain transitions with no input, so input power is tested too.
        has_signal = (
            lock_state[INPUT_SQUARE_SUM] - lock_state[INPUT_SUM] ** 2 * _INPUT_STRIDE / SEGMENT_LENGTH
        ) * _INPUT_STRIDE / SEGMENT_LENGTH > _MIN_INPUT_VARIANCE or not is_protected
        has_transitions = lock_state[TRANSITION_COUNT] > SEGMENT_LENGTH * lock_state[CHANCE_ERROR_RATE] / 2
        passed = has_signal and has_transitions and (baseline < 0 or metric < slope * baseline + margin)
    lock_state[KNOWN_COUNT] = lock_state[ERROR_COUNT] = lock_state[TRANSITION_COUNT] = lock_state[
        METRIC_SUM
    ] = lock_state[INPUT_SUM] = lock_state[INPUT_SQUARE_SUM] = 0
    if not is_tested:
        return CONTINUE
    if passed and (has_known_symbols or baseline < 0):
        lock_state[BASELINE_METRIC] = (
            metric if baseline < 0 else baseline + (metric - baseline) / _BASELINE_TIME_CONSTANT
        )
    # The holdoff grows with the length of the dropout.
    holdoff_count = (
        max(lock_state[HOLDOFF_COUNT] - 1, 0)
        if passed
        else min(lock_state[HOLDOFF_COUNT] + _HYSTERESIS_COUNT, _MAX_HOLDOFF_COUNT)
    )
    lock_state[HOLDOFF_COUNT] = 0 if has_known_symbols or not is_protected else holdoff_count
    lock_state[TRAINED_SEGMENT_COUNT] = (
        lock_state[TRAINED_SEGMENT_COUNT] + 1 if passed and is_fully_known and is_protected else 0
    )
    lock_state[FAILURE_COUNT] = 0 if passed else lock_state[FAILURE_COUNT] + 1
    if lock_state[FAILURE_COUNT] >= _HYSTERESIS_COUNT or (passed and not lock_state[HOLDOFF_COUNT]):
        lock_state[LOCKED] = passed
    return CONTINUE if passed or not is_protected else TRAINING_MISMATCH if has_known_symbols else ROLL_BACK
