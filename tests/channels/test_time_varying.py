import numpy as np
import pytest
from scipy import special, stats

import unsmear as us


def test_fading_is_rayleigh_with_clarkes_correlation():
    link = us.channels.RayleighChannel("qpsk", np.ones(400), snr_db=20, doppler=1e-3)
    gains = link.gains(2000, np.random.default_rng(0)) * 20
    assert stats.kstest(np.abs(gains[:, 0]) ** 2, "expon").pvalue > 0.001
    for lag in (100, 383, 600):
        assert np.mean(gains[:, lag:] * gains[:, :-lag].conj()).real == pytest.approx(
            special.j0(2e-3 * np.pi * lag), abs=0.05
        )
