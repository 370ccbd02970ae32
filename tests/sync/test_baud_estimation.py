import numpy as np
import pytest
from waveforms import generate_symbols, simulate_waveform

from unsmear.modulation.prbs import PrbsPattern
from unsmear.sync.baud_estimation import estimate_baud

TX_INDICES = generate_symbols("pam4", 30_000)


@pytest.mark.parametrize(
    ("sps", "link"),
    [(1.3, {}), (2, {}), (37.3, {"carrier": 3}), (2.37, {"rolloff": 0.1, "echoes": ((0, 0.35), (1, 0.87), (2, 0.35))})],
)
def test_baud_estimate_is_accurate_to_10_ppm(sps, link):
    samples = simulate_waveform("pam4", TX_INDICES[: 4000 if sps > 9 else None], sps, 20, **link)
    assert estimate_baud(samples) == pytest.approx(1 / sps, 1e-5)


def test_baud_estimate_rejects_harmonics_prbs_lines_and_tones():
    noise, times = np.random.default_rng(3).normal(size=80_000), np.arange(80_000)
    assert estimate_baud(TX_INDICES[:5000].repeat(16) + noise / 50) == pytest.approx(1 / 16, 1e-5)
    prbs_samples = simulate_waveform("nrz", PrbsPattern.from_name("prbs7").read(0, 20_000), 4.3, 30)
    assert estimate_baud(prbs_samples) == pytest.approx(1 / 4.3, 1e-5)
    for samples in (noise, noise + np.sin(0.3 * times) + np.sin(1.3 * times), TX_INDICES, 0 * noise, noise[:9]):
        assert estimate_baud(samples) is None
