import numpy as np
import pytest
from scipy import stats

import unsmear as us
from unsmear.metrics.counting import ErrorCount

BPSK = us.Constellation.named("bpsk")


def count_errors(is_error):
    return ErrorCount.from_decisions(is_error.astype(int), np.zeros(len(is_error), int), BPSK)


@pytest.mark.parametrize(("burst_count", "burst_length"), [(3, 1), (100, 1), (5, 3), (40, 8), (600, 6)])
def test_confidence_intervals_cover_the_true_ber_with_error_bursts(burst_count, burst_length):
    generator, bit_count, trial_count = np.random.default_rng(0), 50_000, 400
    true_ber, covered_count, widths = 1 - (1 - burst_count / bit_count) ** burst_length, 0, []
    for _ in range(trial_count):
        is_error = np.convolve(generator.random(bit_count) < burst_count / bit_count, np.ones(burst_length), "same") > 0
        low, high = count_errors(is_error).compute_confidence_interval()
        covered_count += low <= true_ber <= high
        widths.append(high - low)
    assert covered_count >= stats.binom.ppf(0.001, trial_count, 0.95)
    assert burst_count < 40 or np.mean(widths) < 1.3 * (2 * 1.96 * true_ber / np.sqrt(burst_count))


def test_zero_errors_give_an_upper_bound():
    low, high = count_errors(np.zeros(10**6, bool)).compute_confidence_interval()
    assert low == 0
    assert high == pytest.approx(-np.log(0.025) * 2 / 1e6, rel=1e-3)  # The prior burst of 2 bits doubles it.


def test_bit_errors_are_counted_from_the_bit_labels():
    count = ErrorCount.from_decisions(np.array([0, 1, 2, 3]), np.zeros(4, int), us.Constellation.named("pam4"))
    assert (count.bit_errors, count.bit_count, count.ser) == (4, 8, 0.75)
