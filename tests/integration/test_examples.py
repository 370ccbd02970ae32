"""The scripts in examples/ give the results that they describe."""

import optical_capture
import pytest
import sdr_burst
import soft_decoding
import turbo


def test_optical_capture_passes_hard_decision_fec(tmp_path):
    summary = optical_capture.main(tmp_path)
    assert 0 < summary["ber"] < 1.5e-3
    assert summary["sync"]["inverted"]
    assert "7% FEC: passes" in " ".join((tmp_path / "optical.html").read_text("utf-8").split())


def test_sdr_burst_is_detected_and_decoded():
    text, start_sample, cfo_hz = sdr_burst.receive_burst(sdr_burst.simulate_capture())
    assert text == sdr_burst.MESSAGE
    assert start_sample == pytest.approx(5000 + 96, abs=5)
    assert cfo_hz == pytest.approx(1200, abs=10)


def test_llrs_decode_better_than_hard_bits():
    uncoded_ber, hard_ber, soft_ber = soft_decoding.measure_bers()
    assert 0 <= 5 * soft_ber < hard_ber < uncoded_ber / 5


@pytest.mark.parametrize("frame_count", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_turbo_equalization_gains_3_db_at_a_ber_of_1e_4(frame_count):
    max_error_count = 1e-4 * frame_count * turbo.MESSAGE_LENGTH
    assert (
        turbo.count_bit_errors(6.5, frame_count, iteration_count=5)[-1]
        < max_error_count
        < turbo.count_bit_errors(9.5, frame_count, iteration_count=1)[0]
    )
