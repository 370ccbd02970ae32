import numpy as np
import pytest
from helpers import get_capture_path

from unsmear.channels import LCD, SSMF


@pytest.mark.parametrize(("name", "link"), [("lcd", LCD), ("ssmf", SSMF)])
def test_imdd_matches_imdd_task_generator(name, link):
    published = np.load(get_capture_path(f"imdd-{name}.npz"))
    tx_symbols = published["sent"]
    noiseless_samples = link(noise_db=-300).transmit(tx_symbols)
    # The residual is the published noise: variance 0.01 × 3², filtered to one third of the bandwidth.
    assert np.mean((published["received"] - noiseless_samples) ** 2) == pytest.approx(0.03, rel=0.02)
    assert np.mean((link().transmit(tx_symbols) - noiseless_samples) ** 2) == pytest.approx(0.03, rel=0.02)
