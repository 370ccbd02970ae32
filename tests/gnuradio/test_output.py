"""The block's output in real flowgraphs, against the library's."""

import os
import subprocess
import sys

import numpy as np
import pytest

import unsmear as us
from tests.gnuradio.flowgraph_runner import (
    GNURADIO_PYTHON,
    QPSK,
    ROOT,
    SCENARIO_TIMEOUT,
    TRAINING_COUNT,
    create_environment,
    detect_samples,
    fit_library_equalizer,
    run_scenario,
    simulate_capture,
)
from unsmear.channels import NMP, FIRChannel

OUTPUTS = ["symbols", "bits", "llr"]


@pytest.mark.parametrize("name", ["auto", "slicer", "ffe", "dfe", "volterra", "lre", "fnm", "trellis"])
def test_every_output_of_several_frames_equals_the_library(name, tmp_path):
    link = FIRChannel("pam4", [0.3, 1, 0.2], snr_db=22)  # The precursor makes an equalizer delay its decisions.
    frames = np.random.default_rng(1).integers(4, size=(3, 1000))
    frames[:, :400] = training = frames[0, :400]
    samples, starts = link.transmit(frames.ravel()).astype(np.float32), [0, 1000, 2000]
    expected = []
    for start in starts:  # A frame's last decisions use the next frame's training samples.
        equalizer = fit_library_equalizer(name, link, samples[start:], training)
        expected.append(detect_samples(equalizer, samples[start : start + 1400]))

    arrays, variants = {"samples": samples, "training": training}, [{"output": output} for output in OUTPUTS]
    settings = {"modulation": "pam4", "equalizer": name, "input": "float", "llr_convention": "unsmear"}
    results, _ = run_scenario(tmp_path, "run_blocks", arrays, tag_offsets=starts, variants=variants, **settings)
    for output, items_per_symbol, result in zip(OUTPUTS, (1, 2, 2), results, strict=True):
        assert len(result["items"]) == frames.size * items_per_symbol
        expected_items = np.concatenate([getattr(detection, output)[:1000] for detection in expected]).ravel()
        np.testing.assert_array_equal(result["items"], expected_items)
        assert result["tag_offsets"] == [start * items_per_symbol for start in starts]
        assert (result["error"], result["child_pids"], result["is_fitted_initially"]) == (None, [], False)
    saved_equalizer = us.load(tmp_path / "fitted.model")
    np.testing.assert_array_equal(detect_samples(saved_equalizer, samples[2000:]).llr, expected[-1].llr)


@pytest.mark.parametrize("max_noutput_items", [333, 10**7])
def test_an_adaptive_equalizer_equals_the_library_for_any_chunk_size(max_noutput_items, tmp_path):
    (samples, tx_symbols), name = simulate_capture(QPSK, 150_000), "dfe:taps=15,feedback=2,adapt=true"
    constellation, training = QPSK.constellation, tx_symbols[:TRAINING_COUNT]
    expected = detect_samples(fit_library_equalizer(name, QPSK, samples, training), samples)
    arrays = {"samples": np.concatenate([samples[-77:], samples]), "training": constellation.points[training]}
    variants = [{"modulation": "qpsk", "equalizer": name, "sps": 2, "output": "llr"}]
    (result,), _ = run_scenario(
        tmp_path, "run_blocks", arrays, tag_offsets=[77], variants=variants, max_noutput_items=max_noutput_items
    )
    np.testing.assert_array_equal(result["items"], -expected.llr.ravel())
    assert result["tag_offsets"] == [0]
    assert np.mean(expected.symbols != tx_symbols) < 0.01


def test_a_saved_trellis_at_a_relative_path_gives_llrs_with_gnu_radios_sign(tmp_path):
    samples, tx_symbols = simulate_capture(link := NMP("pam4", snr_db=22), 30_000)
    equalizer = fit_library_equalizer("trellis:memory=2", link, samples, tx_symbols[:TRAINING_COUNT])
    expected = detect_samples(equalizer, samples)
    equalizer.process(samples[:500])  # Saved in mid-stream.
    equalizer.save(tmp_path / "model")
    variants = [{"model": "model", "input": "float", "output": "llr"}]
    (result,), _ = run_scenario(tmp_path, "run_blocks", {"samples": samples}, tag_offsets=[], variants=variants)
    np.testing.assert_array_equal(result["items"], -expected.llr.ravel())
    assert result["is_fitted_initially"]


def test_a_failed_training_warns_and_nan_ends_the_stream_with_its_index(tmp_path):
    samples, tx_symbols = simulate_capture(QPSK, 20_000)
    samples = np.concatenate([np.zeros(4000, np.complex64), samples])
    samples[34_000] = np.nan
    arrays, variants = {"samples": samples, "training": tx_symbols[:TRAINING_COUNT]}, [{"modulation": "qpsk", "sps": 2}]
    (result,), stderr = run_scenario(
        tmp_path, "run_blocks", arrays, tag_offsets=[0, 4000], variants=variants, max_noutput_items=500
    )
    assert len(result["items"]) == 15_000
    assert result["error"] == "NaN or infinity at sample 34,000"
    assert "could not train at a tag" in stderr
    assert stderr.count(result["error"]) == 1


def test_the_companion_example_compiles_and_recovers_its_symbols(tmp_path):
    directory = subprocess.check_output([sys.executable, "-m", "unsmear.gnuradio"], text=True).strip()
    assert sorted(os.listdir(directory)) == ["unsmear_equalizer.block.yml", "unsmear_gnuradio"]
    environment = {"PATH": create_environment()["PATH"], "GRC_BLOCKS_PATH": directory, "PYTHONPATH": directory}
    environment["HOME"] = str(tmp_path)  # For Companion's cache.
    command = [GNURADIO_PYTHON, "/usr/bin/grcc", "--run", ROOT / "examples" / "gnuradio" / "qpsk_link.grc"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=SCENARIO_TIMEOUT)
    tx_symbols, decisions = (np.fromfile(tmp_path / name, np.uint8) for name in ("sent.u8", "decided.u8"))
    assert len(decisions) > len(tx_symbols) - 16  # The channel model's resampler keeps a few.
    assert np.mean(decisions != tx_symbols[: len(decisions)]) < 1e-3


def test_the_manuals_example_gives_llrs_that_are_positive_for_a_one(tmp_path):
    code = (ROOT / "docs" / "gnuradio.md").read_text().split("```python\n")[1].split("```")[0]
    us.LinearEqualizer("pam4").fit(*NMP("pam4", snr_db=24).simulate(TRAINING_COUNT)).save(tmp_path / "link.model")
    samples, tx_symbols = simulate_capture(QPSK, 5000)
    arrays = {"samples": samples, "preamble": tx_symbols[:TRAINING_COUNT]}
    llr, _ = run_scenario(tmp_path, "run_manual_example", arrays, code=code)
    assert np.mean((np.array(llr) > 0) != QPSK.constellation.labels[tx_symbols].ravel()) < 0.01


def simulate_frames(taps):
    """Return six frames that follow 300 other symbols, and the arrays for `run_correlator`."""
    link, random = FIRChannel("qpsk", taps, snr_db=20, sps=2, pulse="rc"), np.random.default_rng(3)
    frames = random.integers(4, size=(6, 1500))
    frames[:, :128] = frames[0, :128]
    samples = link.transmit(np.concatenate([random.integers(4, size=300), *frames, random.integers(4, size=5000)]))
    sync_word = FIRChannel("qpsk", snr_db=20, sps=2, pulse="rc").noiseless(frames[0, :128])
    return frames, {"samples": samples.astype(np.complex64), "sync_word": sync_word}


def test_corr_est_cc_tags_the_first_sample_at_mark_delay_1(tmp_path):
    mark_delays = [0, 1, 9]
    results, _ = run_scenario(tmp_path, "run_correlator", simulate_frames([1])[1], mark_delays=mark_delays)
    for mark_delay, result in zip(mark_delays, results, strict=True):
        assert result["input_offsets"] == [600 + 3000 * index + mark_delay - 1 for index in range(6)]


@pytest.mark.parametrize("retrain", ["fit", "track"])
def test_it_follows_the_tags_of_corr_est_cc(retrain, tmp_path):
    frames, arrays = simulate_frames([1, 0.1, 0.3j])
    settings = {"modulation": "qpsk", "training": frames[0, :128].tolist(), "sps": 2, "equalizer": "ffe:taps=15"}
    results, _ = run_scenario(tmp_path, "run_correlator", arrays, mark_delays=[0, 1, 9], retrain=retrain, **settings)
    for result in results:
        # A late tag cuts off the samples of a frame's first symbols, which are training symbols.
        payloads = [result["items"][start + 16 : start + 1500] for start in result["tag_offsets"]]
        np.testing.assert_array_equal(payloads, frames[:, 16:])
