"""Helper functions shared by the test modules."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

import unsmear as us
from unsmear.metrics.information import compute_gmi


def run_stream(equalizer, samples, tx_symbols=None, **options):
    """Process `samples` as one complete stream, flush, and return the joined `Detection`."""
    return us.Detection.join([equalizer.process(samples, tx_symbols, **options), equalizer.flush()])


def mask_after_training(tx_symbols, training_length):
    """Return `tx_symbols` with all but the first `training_length` masked as unknown."""
    return np.ma.masked_array(tx_symbols, np.arange(len(tx_symbols)) >= training_length)


def count_bit_errors(detection, tx_symbols, symbol_range=slice(None)):
    return np.count_nonzero(detection.bits[symbol_range] != detection.constellation.labels[tx_symbols[symbol_range]])


def build_known_channel_equalizer(channel, **options):
    """Return a trellis equalizer that has the true means and noise variance of `channel`."""
    return us.TrellisEqualizer.from_channel(
        channel.constellation, channel.means, channel.variance, sps=channel.sps, **options
    )


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual.symbols, expected.symbols)
    np.testing.assert_array_equal(actual.posterior, expected.posterior)
    np.testing.assert_array_equal(actual.llr, expected.llr)


def assert_no_more_errors(error_count, baseline_count, factor=1.0):
    """Assert `error_count` <= `factor` * `baseline_count`, within 4 standard deviations for error bursts of 3."""
    assert error_count <= factor * baseline_count + 4 * np.sqrt(3 * (factor * baseline_count + 1))


def find_best_llr_scale(llr, tx_symbols, constellation):
    """Return the factor on `llr` that maximizes the GMI. It is 1 for calibrated LLRs."""

    def compute_loss(scale):
        return -compute_gmi(scale * llr, tx_symbols, constellation)[0]

    return optimize.minimize_scalar(compute_loss, bounds=(0.2, 3), method="bounded").x


def compute_pam_ber(constellation, snr_db):
    """Return the exact BER of a PAM slicer in AWGN."""
    points, bit_labels = constellation.points, constellation.labels
    thresholds = np.concatenate([[-np.inf], (points[1:] + points[:-1]) / 2, [np.inf]])
    confusion = np.diff(stats.norm.cdf(thresholds, points[:, None], 10 ** (-snr_db / 20)))
    return (confusion * (bit_labels[:, None] != bit_labels).mean(axis=2)).sum() / len(points)


def generate_prbs(taps, bit_count):
    """Return `bit_count` bits from an LFSR with feedback `taps` and an all-ones initial state."""
    bits = [1] * max(taps)
    while len(bits) < bit_count:
        bits.append(sum(bits[-tap] for tap in taps) % 2)
    return np.array(bits)


def get_capture_path(name):
    """Return the path of the public capture `name`. Skip the test if UNSMEAR_CAPTURES is not set."""
    if not os.environ.get("UNSMEAR_CAPTURES"):
        pytest.skip("UNSMEAR_CAPTURES is not set")
    return Path(os.environ["UNSMEAR_CAPTURES"]) / name
