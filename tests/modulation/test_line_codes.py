import numpy as np
import pytest
from waveforms import generate_symbols, run_receiver, simulate_waveform

from unsmear.modulation.line_codes import DIFFERENTIAL, PRECODED
from unsmear.modulation.prbs import PrbsPattern

LARGE_OFFSET = 1_234_567_891  # Symbols: an arbitrary position deep inside PRBS31.


def precode_symbols(data, state):
    return np.array([state := (value - state) % 4 for value in data])


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("reference", ["once", "repeating", "prbs13q", "prbs31q"])
def test_precoding_is_decoded_from_any_initial_state(reference, is_declared):
    if reference.startswith("prbs"):
        data = PrbsPattern.from_name(reference).read(LARGE_OFFSET, 12_000)
    else:
        reference = generate_symbols("pam4", 12_000 if reference == "once" else 1001)
        data = np.resize(reference, 12_000)
    result = run_receiver(
        -simulate_waveform("pam4", precode_symbols(data, 3), 2, 26), reference=reference, sps=2, precoding=is_declared
    )
    np.testing.assert_array_equal(result.symbols[1:], data[1:])
    summary = result.summary()
    assert (summary["bit_errors"], summary["sync"]["coding"], len(summary["warnings"])) == (
        0,
        "precoded",
        not is_declared,
    )


def test_encoders_match_their_definitions():
    data = generate_symbols("pam4", 100)
    np.testing.assert_array_equal(PRECODED.encode_symbols(data, 4, 2), precode_symbols(data, 2))
    np.testing.assert_array_equal(DIFFERENTIAL.encode_symbols(data, 4, 2), (2 + np.cumsum(data)) % 4)


@pytest.mark.parametrize("blind", [False, True])
def test_differential_psk_doubles_the_errors_and_needs_no_absolute_phase(blind):
    data = generate_symbols("qpsk", 30_000)
    samples = simulate_waveform("qpsk", np.cumsum(data) % 4, 2, 8, carrier=0.02)
    result = run_receiver(samples, reference=None if blind else data, modulation="qpsk", sps=2, differential=True)
    ber = np.mean(result.bits[1:30_000] != result.constellation.labels[data[1:]])
    assert ber == pytest.approx(2 * 6.0e-3, rel=0.25)  # 700 errors, in pairs: 0.25 is four standard deviations.
    assert result.summary()["estimated_ber"] == pytest.approx(ber, rel=0.3)
    assert result.summary()["sync"]["unresolved"] == (["mirroring"] if blind else [])
