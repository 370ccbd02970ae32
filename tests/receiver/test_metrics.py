"""Which symbols and which outputs the metrics describe."""

import numpy as np
import pytest
from waveforms import generate_symbols, simulate_waveform

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.formats.reading import Capture


@pytest.mark.parametrize("name", ["ffe:taps=3", "dfe:taps=1,feedback=2", "volterra:taps=5,3,1"])
def test_a_named_filter_gives_its_own_output_and_so_does_its_saved_model(name, tmp_path):
    samples, tx_symbols = FIRChannel("pam4", [1, 0.5, 0.3], snr_db=32).simulate(8000)
    result = us.equalize(samples, reference=tx_symbols, equalizer=name)
    result.save_model(tmp_path / "model")
    (equalizer := us.load(tmp_path / "model")).flush()
    expected = np.concatenate([equalizer.process(samples).equalized, equalizer.flush().equalized])
    np.testing.assert_allclose(result.equalized[20:-20], expected[20:-20], atol=1e-3)
    errors = (expected - result.constellation.points[tx_symbols])[result.scored]
    assert result.summary()["mer_db"] == pytest.approx(-10 * np.log10(np.mean(errors**2)), abs=0.1)
    reapplied = us.equalize(samples, model=tmp_path / "model").summary()
    assert (reapplied["mer_db"], reapplied["warnings"]) == (pytest.approx(result.summary()["mer_db"], abs=0.3), [])


def test_other_equalizers_give_the_mmse_output():
    samples, tx_symbols = FIRChannel("pam4", [1, 0.5, 0.3], snr_db=32).simulate(8000)
    outputs = [us.equalize(samples, reference=tx_symbols, equalizer=name).equalized for name in ("slicer", "trellis")]
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("cut_count", range(0, 8))
@pytest.mark.parametrize("is_blind", [False, True])
def test_symbols_that_the_record_cuts_off_are_in_no_metric(cut_count, is_blind):
    tx_symbols = generate_symbols("pam4", 3000)
    samples = simulate_waveform("pam4", tx_symbols, 4, 45, echoes=((0, 0.3), (1.5, 1)))[40 : 11_000 - cut_count]
    result = us.equalize(samples, reference=None if is_blind else tx_symbols, modulation="pam4", sps=4, equalizer="ffe")
    errors = (result.equalized - result.constellation.points[result.symbols])[900:-100]
    assert result.summary()["mer_db"] == pytest.approx(-10 * np.log10(np.mean(errors**2)), abs=0.5)
    assert not result.summary()["bit_errors"]


@pytest.mark.parametrize("modulation", ["pam4", "qpsk"])
def test_a_gap_that_only_the_file_knows_of_ends_the_segment(modulation):
    tx_symbols = generate_symbols(modulation, 9000)
    samples = simulate_waveform(modulation, tx_symbols, 4, 25)
    samples = np.concatenate([samples[:20_000], -samples[20_400:]])
    capture = Capture(samples, None, (), discontinuities=(20_000,))
    result = us.equalize(capture, reference=tx_symbols, modulation=modulation, sps=4, equalizer="ffe", start=400)
    first, second = result.segments
    assert (first.end_reason, first.stop_sample) == ("discontinuity", pytest.approx(20_000, abs=4))
    assert second.start_sample == pytest.approx(20_000, abs=4)
    assert (result.summary()["bit_errors"], result.summary()["slips"]) == (0, 1)


def test_a_warning_of_a_reader_is_in_the_summary_once():
    samples, tx_symbols = FIRChannel("nrz", [1], snr_db=20).simulate(1000)
    capture, reference = (
        Capture(each, None, (), warnings=("the file is truncated",)) for each in (samples, tx_symbols)
    )
    assert us.equalize(capture, reference=reference, equalizer="ffe").summary()["warnings"] == ["the file is truncated"]
