import numpy as np
import pytest

import unsmear as us


def test_backplane_has_specified_loss_and_reflections():
    def compute_nyquist_gain_db(loss_db):
        taps = us.channels.Backplane("pam4", snr_db=20, loss_db=loss_db, reflections=[], sps=8).taps
        return 20 * np.log10(abs(taps @ np.exp(-1j * np.pi * np.arange(len(taps)) / 8)))

    assert compute_nyquist_gain_db(6) - compute_nyquist_gain_db(18) == pytest.approx(12, abs=0.1)
    direct_taps, multipath_taps = (
        us.channels.Backplane("pam4", snr_db=20, reflections=reflections).taps for reflections in ([], [(12, 0.1)])
    )
    assert (multipath_taps[: len(direct_taps)] - direct_taps)[direct_taps.argmax() + 12] == pytest.approx(
        0.1 * direct_taps.max(), rel=0.02
    )
