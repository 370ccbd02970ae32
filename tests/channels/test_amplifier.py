import numpy as np
import pytest

import unsmear as us


@pytest.mark.parametrize("amplifier", ["saleh", "rapp"])
def test_an_amplifier_is_linear_only_when_backed_off(amplifier):
    def measure_mer_db(backoff_db, snr_db):
        link = us.channels.AmplifierLink("qam16", amplifier=amplifier, backoff_db=backoff_db, snr_db=snr_db)
        samples, tx_symbols = link.simulate(50_000)
        points = link.constellation.points[tx_symbols]
        return -10 * np.log10(np.var(samples / np.mean(samples / points) - points))

    assert measure_mer_db(50, 20) == pytest.approx(20, abs=0.15)
    assert measure_mer_db(2, 60) < 25
