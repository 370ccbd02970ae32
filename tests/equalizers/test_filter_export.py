import numpy as np
import pytest
from helpers import run_stream

import unsmear as us
from unsmear.channels import FIRChannel

REAL_LINK = FIRChannel("pam4", [0.15, 0.9, 0.3], snr_db=24)

COMPLEX_LINK = FIRChannel("qam16", [0.15j, 0.9 + 0.1j, -0.1 + 0.25j], snr_db=26)

FRACTIONAL_LINK = FIRChannel("8psk", [0.1, 0.2j, 0.9, 0.3 - 0.1j, 0.1], snr_db=24, sps=2)


@pytest.mark.parametrize("training_mode", ["fit", "adaptive"])
@pytest.mark.parametrize("feedback", [0, 2])
@pytest.mark.parametrize(
    "link", [REAL_LINK, COMPLEX_LINK, FRACTIONAL_LINK, FIRChannel("bpsk", [0.3j, 0.6 + 0.8j, -0.4], snr_db=12)]
)
def test_exported_taps_give_the_output_in_the_inputs_units(link, feedback, training_mode):
    samples, tx_symbols = link.simulate(3000, seed=8)
    samples, equalizer = 250 * samples + 40, us.LinearEqualizer(link.constellation, feedback=feedback, sps=link.sps)
    equalizer.fit(samples, tx_symbols) if training_mode == "fit" else run_stream(equalizer, samples, tx_symbols)
    detection = run_stream(equalizer, samples)
    outputs = np.convolve(samples, equalizer.taps)[equalizer.lead :: link.sps][:3000] + equalizer.offset
    outputs += np.convolve(link.constellation.points[detection.symbols], [0, *equalizer.feedback_taps])[:3000]
    assert len(equalizer.taps) == 15
    outputs = outputs if link.constellation.is_complex else outputs.real
    np.testing.assert_allclose(outputs[20:-20], detection.equalized[20:-20], atol=1e-4)


def test_frequency_response_inverts_the_channel():
    link = FIRChannel("qpsk", [0.1j, 1, 0.3 - 0.2j], snr_db=50)
    frequencies, response = us.LinearEqualizer("qpsk", taps=31).fit(*link.simulate(4000)).frequency_response()
    channel = np.exp(-2j * np.pi * np.outer(frequencies, range(3))) @ link.taps
    np.testing.assert_allclose(response * channel, 1, atol=0.01)
