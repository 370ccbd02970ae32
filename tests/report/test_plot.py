"""The plotted data, checked against simulated channels with known parameters."""

import itertools
import pickle

import numpy as np
import pytest
import waveforms
from matplotlib.figure import Figure

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.receiver.blocks import DecisionBlock
from unsmear.receiver.error_profile import MAX_RUN_LENGTH, ErrorProfile
from unsmear.report.channel_analysis import EYE_PHASE_COUNT, get_channel_analysis

TAPS = np.array([0.3, 1, 0.5, -0.2])


def get_plotted_lines(plot, result, **options):
    ax = Figure().add_subplot()
    assert plot(result, ax, **options) is ax
    return {line.get_label(): line.get_data() for line in ax.lines}


def simulate_isi_channel(symbol_count=20_000, quadratic_gain=0.0, noise_std=0.2, tone_amplitude=0.0):
    tx_symbols = waveforms.generate_symbols("pam4", symbol_count)
    noiseless = np.convolve(us.Constellation.named("pam4").points[tx_symbols], TAPS)[:symbol_count]
    tone = tone_amplitude * np.cos(2 * np.pi * 0.3 * np.arange(symbol_count))
    return noiseless + quadratic_gain * noiseless**2 + tone + np.random.default_rng(1).normal(
        0, noise_std, symbol_count
    ), tx_symbols


@pytest.fixture(scope="module")
def linear_result():
    rx_samples, tx_symbols = simulate_isi_channel()
    return us.equalize(5 - 3 * rx_samples, reference=tx_symbols, equalizer="dfe", train=3000)


def test_channel_estimate_matches_true_channel(linear_result):
    times, response = next(iter(get_plotted_lines(us.plot.pulse, linear_result).values()))
    assert response == pytest.approx(np.interp(times, np.arange(-1, 3), TAPS, 0, 0), abs=0.01)
    frequencies, gain = get_plotted_lines(us.plot.responses, linear_result)["Channel"]
    expected_gain = 20 * np.log10(np.abs(np.exp(-2j * np.pi * np.outer(frequencies, np.arange(4))) @ TAPS))
    assert np.std((gain - expected_gain)[expected_gain > -6]) < 0.15
    analysis = get_channel_analysis(linear_result)
    assert analysis.order_selector.order == 3
    powers = [
        analysis.cursor_powers[name] / analysis.cursor_powers["symbol"]
        for name in ("interference", "distortion", "noise")
    ]
    assert powers == pytest.approx([0.38, 0, 0.04], rel=0.05)


def test_plotted_equalizer_gain_matches_frequency_response(linear_result):
    frequencies, gain = get_plotted_lines(us.plot.responses, linear_result)["Equalizer's filter"]
    assert np.ptp(gain - 20 * np.log10(np.abs(linear_result.equalizer.frequency_response(frequencies)[1]))) < 1e-3


def test_complex_channel_response_is_not_mirrored():
    rx_samples, tx_symbols = FIRChannel("qpsk", [1, 0.5j], snr_db=20).simulate(6000)
    result = us.equalize(rx_samples, reference=tx_symbols, modulation="qpsk", equalizer="ffe")
    curves = get_plotted_lines(us.plot.responses, result)
    assert curves["Channel"][0][curves["Channel"][1].argmax()] == pytest.approx(0.25, abs=0.03)
    assert np.std(curves["Channel"][1] + curves["Best filter alone"][1]) < 0.3


def test_plots_show_nonlinearity_and_tone():
    rx_samples, tx_symbols = simulate_isi_channel(quadratic_gain=0.1, tone_amplitude=0.1, noise_std=0.1)
    result = us.equalize(rx_samples, reference=tx_symbols, equalizer="ffe", train=3000, baud=1e9, rate=1e9)
    predictions, means, _ = get_channel_analysis(result).pattern_means
    assert np.polyfit(predictions, means, 2)[0] == pytest.approx(0.1 * rx_samples.std(), rel=0.1)
    frequencies, noise = get_plotted_lines(us.plot.spectrum, result)["Noise"]
    assert frequencies[noise.argmax()] == pytest.approx(0.3e9, rel=0.01)


@pytest.mark.parametrize("sps", [2, 3, 4.7])
def test_eye_is_open_at_center_only_after_equalization(sps):
    tx_symbols = waveforms.generate_symbols("bpsk", 6000)
    rx_samples = waveforms.simulate_waveform("bpsk", tx_symbols, sps, 30, echoes=((0, 1), (1, 0.7), (2, 0.4)))
    analysis = get_channel_analysis(us.equalize(rx_samples, reference=tx_symbols, sps=sps, equalizer="ffe"))
    before, after = (np.abs(analysis.compute_eye_traces(equalized)).min(axis=0) for equalized in (False, True))
    assert before.max() < 0.2 < 0.7 < after.max()
    assert abs(after.argmax() - EYE_PHASE_COUNT // 2) <= 1
    assert analysis.compute_eye_traces(False)[:100, EYE_PHASE_COUNT // 2] == pytest.approx(
        analysis.cursor_samples[16:116], abs=0.01
    )


def test_excerpt_polarity_is_consistent_after_sync_word_inversion():
    sync_word, tx_symbols = (
        np.unpackbits(np.array([0x1A, 0xCF, 0xFC], np.uint8))[:20],
        waveforms.generate_symbols("bpsk", 20_000),
    )
    tx_symbols.reshape(-1, 500)[:, 37:57] = sync_word
    rx_samples = FIRChannel("bpsk", [1, 0.4], snr_db=20).transmit(tx_symbols)
    for sign in (1, -1):
        result = us.equalize(
            sign * rx_samples, preamble=sync_word, modulation="bpsk", frame_length=400, equalizer="ffe"
        )
        analysis = get_channel_analysis(result)
        assert analysis.cursor_powers["noise"] == pytest.approx(0.01, rel=0.1)
        assert np.abs(analysis.compute_eye_traces(True)[:, EYE_PHASE_COUNT // 2]).min() > 0.5


def test_error_profile_matches_decisions(linear_result):
    summary, profile = linear_result.summary(), linear_result.profile
    assert (profile.bit_counts.sum(), profile.error_counts.sum()) == (summary["bits"], summary["bit_errors"])
    assert profile.llr_bit_counts.sum() == summary["bits"]
    assert profile.predicted_errors.sum() / summary["bits"] == pytest.approx(summary["estimated_ber"], rel=0.02)
    assert np.array_equal(
        np.flatnonzero(profile.error_counts), np.unique(linear_result.errors // profile.interval_length)
    )
    llr, bits = linear_result.llr[linear_result.scored], linear_result.constellation.labels[linear_result.sent]
    assert profile.llr_error_counts[2] == np.sum(((llr < 0) != bits) & (np.abs(llr) // 1 == 2)) > 0


@pytest.mark.parametrize("block_size", [1, 7, 64, 1000])
def test_error_runs_are_counted_across_blocks(block_size):
    bpsk, error_mask = us.Constellation.named("bpsk"), (np.random.default_rng(0).random(1000) < 0.5).astype(np.int32)
    error_mask[100:130] = error_mask[-3:] = error_mask[:2] = 1
    equalizer = us.TrellisEqualizer.from_channel(bpsk, bpsk.points, 0.1)
    profile = ErrorProfile()
    for start in range(0, 1000, block_size):
        tx_symbols = error_mask[start : start + block_size]
        detection = us.Detection.join([equalizer.process(-np.ones(len(tx_symbols))), equalizer.flush()])
        profile.add_block(DecisionBlock(detection, np.zeros(len(tx_symbols)), tx_symbols, tx_symbols=tx_symbols))
    lengths = [min(len(list(run)), MAX_RUN_LENGTH) for is_error, run in itertools.groupby(error_mask) if is_error]
    assert profile.run_counts.tolist() == np.bincount(lengths).tolist()


def test_streamed_result_is_small_and_gives_identical_plots():
    rx_samples, tx_symbols = simulate_isi_channel(600_000)
    rx_samples[400_000:420_000] += np.random.default_rng(3).normal(0, 0.5, 20_000)
    kept, streamed = (
        us.equalize(rx_samples, reference=tx_symbols, equalizer="dfe", train=3000, keep=keep) for keep in (True, False)
    )
    assert len(pickle.dumps(streamed)) < 400_000
    for plot in (us.plot.errors, us.plot.calibration, us.plot.spectrum):
        np.testing.assert_equal(get_plotted_lines(plot, kept), get_plotted_lines(plot, streamed))
    positions, ber = get_plotted_lines(us.plot.errors, streamed)["Counted"]
    assert 400_000 < positions[ber.argmax()] < 420_000


def test_every_plot_creates_axes_by_default(linear_result):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    for name in us.plot.__all__:
        ax = getattr(us.plot, name)(linear_result)
        assert pyplot.get_fignums() == [ax.figure.number]
        assert ax.has_data()
        pyplot.close(ax.figure)


def test_unavailable_plot_raises_input_error_with_reason():
    rx_samples, tx_symbols = FIRChannel("pam4", [1, 0.3], snr_db=35).simulate(5000)
    with pytest.raises(us.InputError, match="no errors"):
        us.plot.bursts(us.equalize(rx_samples, reference=tx_symbols, equalizer="dfe"))
    with pytest.raises(us.InputError, match="needs a reference"):
        us.plot.calibration(us.equalize(rx_samples, preamble=tx_symbols[:1000], equalizer="dfe"))
