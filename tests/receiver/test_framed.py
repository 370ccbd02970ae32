import numpy as np
import pytest
from helpers import find_best_llr_scale
from waveforms import generate_noise, generate_symbols, run_receiver, simulate_bursts, simulate_waveform

import unsmear as us

PREAMBLE = generate_symbols("qpsk", 128, seed=9)


def count_symbol_errors(result, frames):
    assert len(result.frames) == len(frames)
    return sum(
        np.count_nonzero(frame.symbols[: len(tx_symbols)] != tx_symbols)
        for frame, tx_symbols in zip(result.frames, frames, strict=True)
    )


def test_200_bursts_are_detected_without_misses_or_false_alarms():
    samples, starts, frames = simulate_bursts("qpsk", PREAMBLE, 200, 200, 2.4, 15, gain_db=12)
    result = us.equalize(samples, preamble=PREAMBLE, modulation="qpsk", sps=2.4, frame_length=328)
    assert count_symbol_errors(result, frames) == 0
    np.testing.assert_allclose([frame.start_sample for frame in result.frames], starts, atol=2.4 / 2)
    assert {frame.llr.shape for frame in result.frames} == {(328, 2)}
    np.testing.assert_array_equal(result.symbols, np.concatenate(frames))
    assert (result.summary()["ber"], result.summary()["frames"]) == (None, 200)


@pytest.mark.parametrize(("modulation", "length", "snr_db"), [("qpsk", 128, 15), ("qpsk", 16, 17), ("pam4", 64, 22)])
def test_gaps_do_not_train_and_have_zero_llrs(modulation, length, snr_db):
    preamble = generate_symbols(modulation, length, seed=9)
    samples, starts, frames = simulate_bursts(modulation, preamble, 30, 300, 3, snr_db, gain_db=0, offset=0.1, ppm=500)
    equalizer = us.TrellisEqualizer(modulation, sps=2, adapt=True)
    samples = samples.conj() if modulation == "qpsk" else 7 - samples
    result = run_receiver(samples, preamble=preamble, sps=3.0001, equalizer=equalizer)
    assert count_symbol_errors(result, frames) == 0
    assert result.summary()["mer_db"] == pytest.approx(snr_db, abs=0.6)
    lengths = np.diff(starts, append=len(samples)) / 3
    np.testing.assert_allclose([len(frame.symbols) for frame in result.frames], lengths, atol=2)
    assert not any(frame.llr[length + 300 + 64 :].any() for frame in result.frames)


def test_llrs_stay_calibrated_when_bursts_differ_in_snr():
    samples, _, frames = simulate_bursts("qpsk", PREAMBLE, 60, 600, 2, 6, gain_db=8)
    result = run_receiver(samples, preamble=PREAMBLE, modulation="qpsk", sps=2, frame_length=728)
    weakest = np.argsort(
        [np.abs(frame.equalized - result.constellation.points[frame.symbols]).mean() for frame in result.frames]
    )[-15:]
    llr, tx_symbols = (
        np.concatenate([result.frames[k].llr for k in weakest]),
        np.concatenate([frames[k] for k in weakest]),
    )
    assert find_best_llr_scale(llr, tx_symbols, result.constellation) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("frame_length", [None, 428])
def test_symbol_spaced_bursts_are_detected_at_both_capture_edges(frame_length):
    rng, points = np.random.default_rng(1), us.Constellation.named("qpsk").points
    frames = [np.concatenate([PREAMBLE, rng.integers(4, size=300)]) for _ in range(30)]
    gaps = [*rng.choice([0, 3, 40, 900], 29), 0]
    parts = [
        np.pad(points[frame] * 10 ** rng.uniform(0, 0.3) * np.exp(2j * np.pi * rng.random()), (0, gap))
        for frame, gap in zip(frames, gaps, strict=True)
    ]
    samples = np.convolve(np.concatenate(parts), [1, 0.4j, -0.2])
    result = run_receiver(
        samples + generate_noise(samples, 15, 1, rng), preamble=PREAMBLE, modulation="qpsk", frame_length=frame_length
    )
    assert count_symbol_errors(result, frames) <= 1  # A last symbol may have the next burst within its filter.
    assert [frame.start_sample for frame in result.frames] == np.cumsum([0, *map(len, parts[:-1])]).tolist()


def test_glitch_in_a_preamble_loses_no_frame():
    samples, starts, frames = simulate_bursts("qpsk", PREAMBLE, 5, 200, 2.4, 18)
    samples[int(starts[2]) + 100] = 1000
    assert count_symbol_errors(run_receiver(samples, preamble=PREAMBLE, modulation="qpsk", sps=2.4), frames) <= 1


def test_short_preamble_is_not_overfitted():
    preamble = generate_symbols("pam4", 64, seed=9)
    samples, _, frames = simulate_bursts("pam4", preamble, 40, 300, 2, 24, gain_db=0)
    assert count_symbol_errors(run_receiver(samples, preamble=preamble, modulation="pam4", sps=2), frames) == 0


def test_bursts_with_different_channels_are_equalized():
    def draw_multipath(rng):
        return (0, 1), (rng.uniform(0.5, 2), 0.6 * np.exp(2j * np.pi * rng.random()))

    samples, _, frames = simulate_bursts("qpsk", PREAMBLE, 8, 400, 2, 18, echoes=draw_multipath)
    assert (
        count_symbol_errors(
            run_receiver(samples, preamble=PREAMBLE, modulation="qpsk", sps=2, frame_length=528), frames
        )
        == 0
    )


def test_one_long_preamble_trains_a_nonlinear_link():
    samples, tx_symbols = us.channels.NMP("pam4", snr_db=24).simulate(40_000, seed=1)
    result = run_receiver(samples, preamble=tx_symbols[:2000], modulation="pam4")
    assert (len(result.frames), result.summary()["trained"]) == (1, [0, 2000])
    assert (
        np.count_nonzero(result.symbols[:39_990] != tx_symbols[:39_990]) < 50
    )  # The known-channel detector makes about 20.


@pytest.mark.parametrize("word", ["1ACFFC1D", PREAMBLE], ids=["short", "long"])
@pytest.mark.parametrize("is_conjugated", [False, True])
def test_contiguous_frames_resolve_rotation_after_a_cycle_slip(word, is_conjugated):
    qpsk, frames = us.Constellation.named("qpsk"), generate_symbols("qpsk", 12_000).reshape(-1, 1000)
    word_symbols = qpsk.from_bits([int(bit) for bit in f"{int(word, 16):032b}"]) if isinstance(word, str) else word
    frames[:, : len(word_symbols)] = word_symbols
    samples = simulate_waveform("qpsk", np.roll(frames.ravel(), 300), 3.1, 16, ppm=900, carrier=0.04)
    samples[int(7250 * 3.1 / 1.0009) :] *= 1j
    result = run_receiver(samples.conj() if is_conjugated else samples, preamble=word, modulation="qpsk", sps=3.1)
    assert count_symbol_errors(result, [*frames[:6], frames[6, :940], *frames[7:11], frames[11, :699]]) == 0
    assert [len(frame.symbols) for frame in result.frames[:-1]] == [1000] * 11
    sync = result.summary()["sync"]
    assert (sync["unresolved"], sync["conjugated"]) == ([], is_conjugated)
    assert sync["cycle_slips"] == (
        1 if isinstance(word, str) else None
    )  # Each long preamble restarts carrier recovery.
    assert sync["carrier_offset"] == pytest.approx(-0.04 if is_conjugated else 0.04, abs=1e-4)


@pytest.mark.parametrize("preamble", ["1ACFFC1D", generate_symbols("qpsk", 128, seed=10)], ids=["short", "long"])
def test_wrong_preamble_raises_no_lock(preamble):
    with pytest.raises(us.NoLockError, match="Likely causes"):
        run_receiver(
            simulate_waveform("qpsk", generate_symbols("qpsk", 12_000), 2, 15, carrier=0),
            preamble=preamble,
            modulation="qpsk",
            sps=2,
        )
