"""Signals that start, stop, drift, fade and slip."""

from dataclasses import replace

import numpy as np
import pytest
from waveforms import generate_noise, generate_symbols, run_receiver, shape_pulses, simulate_bursts, simulate_waveform

import unsmear as us

SPS = 4
SNRS_DB = {"nrz": 10, "pam4": 17, "bpsk": 7, "qpsk": 10, "8psk": 16, "qam16": 18}  # For a BER near 1e-3.


def simulate_link(modulation, symbol_count, seed, **link):
    tx_symbols = generate_symbols(modulation, symbol_count, seed)
    carrier = None if modulation in ("nrz", "pam4") else 0.01
    link = {"sps": SPS, "snr_db": SNRS_DB[modulation] + 3, "carrier": carrier} | link
    return simulate_waveform(modulation, tx_symbols, seed=seed, **link), tx_symbols


def align_segment(result, segment, tx_symbols, first_index, is_blind):
    """Return the segment's transmitted indices and their bits, under the best delay within two symbols and rotation."""
    constellation, decided = result.constellation, result.symbols[segment.span]
    candidates = [
        (indices, constellation.compute_permutation(rotation)[np.take(tx_symbols, indices, mode="clip")])
        for indices in (first_index + delay + np.arange(len(decided)) for delay in range(-2, 3))
        for rotation in (constellation.symmetries if is_blind else [1])
    ]
    indices, expected = min(candidates, key=lambda candidate: np.count_nonzero(candidate[1] != decided))
    return indices, constellation.labels[expected]


def test_each_transmission_has_its_own_segment_clock_and_carrier():
    links = [{"ppm": 3000, "carrier": 0.05}, {"ppm": -8000, "carrier": -0.2}]
    parts = [simulate_link("qpsk", 3000, seed, snr_db=99, **link)[0] for seed, link in enumerate(links)]
    samples = np.concatenate([np.zeros(5000), parts[0], np.zeros(8000), 3 * parts[1], np.zeros(4000)])
    samples += generate_noise(samples, 15, SPS, np.random.default_rng(0))
    result = run_receiver(samples, modulation="qpsk", sps=SPS)
    summary, starts = result.summary(), [5000, 13_000 + len(parts[0])]
    assert [segment.end_reason for segment in result.segments] == ["signal_lost"] * 2
    for seed, (segment, link, start) in enumerate(zip(result.segments, links, starts, strict=True)):
        assert start - 14 * SPS < segment.start_sample < start + SPS
        assert segment.stop_sample == pytest.approx(start + len(parts[seed]), abs=12 * SPS)
        assert segment.sync["clock_ppm"] == pytest.approx(link["ppm"], abs=100)
        assert segment.sync["carrier_offset"] == pytest.approx(link["carrier"], abs=5e-4)
    is_erased = np.ones(len(result.symbols), bool)
    for segment in result.segments:
        is_erased[segment.span] = False
    assert not result.llr[is_erased].any()
    assert summary["erased_symbols"] == is_erased.sum() == pytest.approx(17_000 / SPS, abs=60)
    assert summary["segments"][1]["mer_db"] == pytest.approx(summary["segments"][0]["mer_db"] + 9.5, abs=1)


def test_bursts_are_found_where_the_idle_noise_is_louder_than_the_signal():
    generator, parts = np.random.default_rng(1), []
    for seed in range(4):
        parts += [4 * generator.normal(size=3000), simulate_link("nrz", 600, seed, snr_db=18)[0]]
    result = run_receiver(np.concatenate(parts), modulation="nrz", sps=SPS)
    assert len(result.segments) == 4
    for seed, segment in enumerate(result.segments):
        first_index = round((segment.start_sample - sum(map(len, parts[: 2 * seed + 1]))) / SPS)
        indices, bits = align_segment(result, segment, generate_symbols("nrz", 600, seed), first_index, True)
        assert (indices[0] < 8, indices[-1] > 591) == (True, True)
        assert (result.bits[segment.span] == bits)[(indices >= 8) & (indices < 592)].all()


@pytest.mark.parametrize("modulation", ["pam4", "qpsk"])
def test_a_dropout_is_erased_and_left_out_of_the_metrics(modulation):
    samples, tx_symbols = simulate_link(modulation, 14_000, 2, snr_db=25)
    samples[8000 * SPS : 9000 * SPS] = 0
    result = run_receiver(samples, reference=tx_symbols, modulation=modulation, sps=SPS, train=2000)
    summary, (first, second) = result.summary(), result.segments
    assert summary["erased_symbols"] == pytest.approx(1000, abs=20)
    assert (summary["slips"], summary["bit_errors"] <= 4, second.reference_start) == (0, True, second.span.start)
    assert summary["bits"] == 2 * (len(first.scored) + len(second.scored))
    assert result.scored == range(2000, 14_000) == range(first.scored.start, second.scored.stop)


@pytest.mark.parametrize("dropped_count", [SPS, 1001])
def test_dropped_samples_count_as_one_slip_and_not_as_errors(dropped_count):
    samples, tx_symbols = simulate_link("pam4", 14_000, 3, snr_db=25)
    samples = np.delete(samples, np.s_[30_000 : 30_000 + dropped_count])
    summary = run_receiver(samples, reference=tx_symbols, sps=SPS, train=2000).summary()
    assert (summary["slips"], summary["bit_errors"] < 30, summary["bits"] > 22_000) == (1, True, True)


@pytest.mark.parametrize(("dropped_count", "phase_step"), [(2, np.pi / 2), (SPS, 1.1)])
def test_a_jump_that_keeps_lock_ends_the_segment_so_that_the_rotation_is_resolved_again(dropped_count, phase_step):
    samples, tx_symbols = simulate_link("qpsk", 12_000, 6, carrier=0)
    samples = np.concatenate([samples[:28_000], samples[28_000 + dropped_count :] * np.exp(1j * phase_step)])
    result = run_receiver(samples, reference=tx_symbols, modulation="qpsk", sps=SPS, train=2000)
    assert [segment.end_reason for segment in result.segments] == ["discontinuity", "end_of_input"]
    assert result.segments[0].stop_sample == pytest.approx(28_000, abs=100 * SPS)
    assert result.summary()["segments"][1]["bit_errors"] == 0


def test_reacquisition_resolves_the_rotation_behind_a_disturbed_start():
    samples, tx_symbols = us.channels.FIRChannel("qpsk", [1, 0.2j], snr_db=20).simulate(9000)
    samples[5000:5300], samples[5300:] = 0, 1j * samples[5300:]
    reference = tx_symbols.copy()
    reference[5300:5500] = generate_symbols("qpsk", 200, seed=1)
    second = run_receiver(samples, reference=reference, modulation="qpsk", train=2000).summary()["segments"][1]
    assert (second["bit_errors"], second["trained"][1] - second["trained"][0]) == (0, 512)


def test_reacquisition_keeps_the_cfo_where_the_channel_has_no_band_edges():
    taps = [-0.29 + 0.22j, 0.09 + 0.62j, -0.25 + 0.55j, -0.27 + 0.18j]
    samples, tx_symbols = us.channels.FIRChannel("qam16", taps, snr_db=26, sps=2).simulate(9000)
    samples[10_000:10_400] = 0
    summary = run_receiver(samples, reference=tx_symbols, modulation="qam16", sps=2, train=2000).summary()
    assert [segment["sync"]["carrier_offset"] for segment in summary["segments"]] == pytest.approx([0, 0], abs=1e-4)
    assert summary["bit_errors"] == 0


def test_a_header_between_repeats_is_decided_but_not_scored():
    payload, header = generate_symbols("pam4", 5000), generate_symbols("pam4", 600, seed=1)
    samples = simulate_waveform("pam4", np.concatenate([payload, header, payload]), SPS, 25)
    result = run_receiver(samples, reference=payload, sps=SPS, train=1500)
    summary = result.summary()
    assert (summary["unscored_symbols"], summary["bit_errors"]) == (pytest.approx(600, abs=4), 0)
    np.testing.assert_array_equal(result.symbols[5000:5600], header)


def test_scored_symbols_cause_no_erasure_and_move_no_decision():
    samples, tx_symbols = simulate_link("qam16", 12_000, 4)
    samples[6000 * SPS :] *= 0.7
    corrupted = np.concatenate([tx_symbols[:2000], generate_symbols("qam16", 10_000, seed=9)])
    baseline, changed = (
        run_receiver(samples, reference=reference, modulation="qam16", sps=SPS, train=2000)
        for reference in (tx_symbols, corrupted)
    )
    np.testing.assert_array_equal(baseline.llr, changed.llr)
    assert (baseline.summary()["ber"] < 1e-3, changed.summary()["ber"] > 0.45) == (True, True)


def test_short_bursts_share_one_model(monkeypatch):
    fit, calls = us.Model.fit, []
    monkeypatch.setattr(us.Model, "fit", lambda *arguments: calls.append(arguments) or fit(*arguments))
    samples = simulate_bursts("qpsk", np.zeros(0, int), 6, 500, SPS, 15, offset=0.02)[0]
    assert (len(run_receiver(samples, modulation="qpsk", sps=SPS).segments), len(calls)) == (6, 1)


@pytest.mark.parametrize(
    ("modulation", "options", "message"),
    [("bpsk", {"modulation": "qpsk"}, "modulation bpsk"), ("qpsk", {"sps": 8}, " 4(.0+)? samples")],
)
def test_a_wrong_modulation_or_sps_is_refused_with_the_right_value(modulation, options, message):
    with pytest.raises(us.UnsmearError, match=message):
        run_receiver(
            simulate_link(modulation, 8000, 5, snr_db=22)[0], **{"modulation": modulation, "sps": SPS} | options
        )


def test_the_cfo_of_blind_8psk_at_one_sample_per_symbol_is_unresolved():
    samples = us.channels.FIRChannel("8psk", [1, 0.1j], snr_db=22).simulate(3000, seed=0)[0]
    assert "carrier_offset" in run_receiver(samples, modulation="8psk").sync["unresolved"]


def simulate_impairments(seed):
    """Return a modulation, samples, the symbol time of each sample, the symbols, and the discontinuities' times."""
    generator = np.random.default_rng(seed)
    modulation, symbol_count = list(SNRS_DB)[seed % len(SNRS_DB)], 16_000
    tx_symbols, is_complex = generate_symbols(modulation, symbol_count, seed), modulation not in ("nrz", "pam4")
    times = np.arange(symbol_count * SPS) / SPS * (1 + generator.uniform(-0.008, 0.008))
    times, event_times = times[times < symbol_count], np.sort(generator.uniform(3000, 15_000, 3))
    kinds = generator.choice(["gain", "step", "fade", "zeros", "drop"], 3)
    gain, step, is_zero, is_kept, edges = np.ones(len(times)), np.zeros(len(times)), times < 0, times >= 0, []
    signal = shape_pulses(us.Constellation.named(modulation).points[tx_symbols], times)
    for kind, start in zip(kinds, event_times, strict=True):
        stop = start + generator.uniform(20, 900)
        is_during = (times >= start) & (times < stop)
        edges += [start] if kind in ("gain", "step") else [start, stop]
        gain *= np.where(times >= start, 10 ** generator.uniform(-0.25, 0.25), 1) if kind == "gain" else 1
        step += (times >= start) * generator.uniform(-1, 1) * (kind == "step")
        is_zero |= is_during & (kind == "zeros")
        is_kept &= ~(is_during & (kind == "drop"))
        signal = signal * np.where(is_during & (kind == "fade"), 0.03, 1)
    if is_complex:
        cfo = generator.uniform(-0.15, 0.15) + generator.uniform(-2e-6, 2e-6) * times + 0.05 * step
        signal = signal * np.exp(2j * np.pi * np.cumsum(cfo) / SPS)
    samples = gain * (signal + generate_noise(signal, SNRS_DB[modulation], SPS, generator))
    samples = np.where(is_zero, 0, samples + (0 if is_complex else 0.4 * step))
    return modulation, samples[is_kept], times[is_kept], tx_symbols, np.array([0, *edges, symbol_count])


def count_confident_bits(seed, is_blind):
    """Return the counts of wrong and of all bits with |LLR| > 7, beyond 125 symbols from every discontinuity."""
    modulation, samples, times, tx_symbols, edges = simulate_impairments(seed)
    options = {} if is_blind else {"reference": tx_symbols, "train": 2000}
    result, counts = run_receiver(samples, modulation=modulation, sps=SPS, **options), np.zeros(2, int)
    for segment in result.segments:
        # Dropped samples may leave a segment unbroken, so each stretch between discontinuities is aligned alone.
        positions = np.linspace(segment.start_sample, segment.stop_sample, len(result.symbols[segment.span]), False)
        symbol_times = np.take(times, positions.astype(int), mode="clip")
        is_clear = np.abs(symbol_times[:, None] - edges).min(axis=1) > 125
        for start, stop in np.flatnonzero(np.diff(is_clear, prepend=False, append=False)).reshape(-1, 2):
            piece = replace(segment, span=slice(segment.span.start + start, segment.span.start + stop))
            bits = align_segment(result, piece, tx_symbols, round(symbol_times[start]), is_blind)[1]
            is_confident = np.abs(result.llr[piece.span]) > 7
            counts += np.count_nonzero((result.bits[piece.span] != bits) & is_confident), is_confident.sum()
    return counts


def list_seeds(quick_count, total_count):
    """Return `total_count` seeds, of which all but the first `quick_count` are marked slow."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick_count)) for seed in range(total_count)]


@pytest.mark.parametrize("is_blind", [True, False], ids=["blind", "reference"])
@pytest.mark.parametrize("seed", list_seeds(6, 48))
def test_confident_bits_are_right_under_mixed_impairments(seed, is_blind):
    wrong_count, confident_count = count_confident_bits(seed, is_blind)
    assert confident_count > 6000
    assert wrong_count <= confident_count / 500


@pytest.mark.parametrize("seed", list_seeds(12, 100))
def test_noise_tones_and_silence_give_no_segment(seed):
    generator, modulation = np.random.default_rng(seed), list(SNRS_DB)[seed % len(SNRS_DB)]
    sample_count, kind = int(generator.integers(4000, 40_000)), seed // len(SNRS_DB) % 4
    samples = generator.normal(size=2 * sample_count).view(complex)
    if kind == 1:
        tones = np.exp(2j * np.pi * np.outer(np.arange(sample_count), generator.uniform(-0.2, 0.2, 1 + seed % 3)))
        samples = samples * 10 ** generator.uniform(-2, 0) + tones.sum(axis=1)
    elif kind == 2:
        samples *= np.arange(sample_count) > generator.uniform(0.2, 1.2) * sample_count
    elif kind == 3:
        samples = np.convolve(samples, np.hanning(generator.integers(4, 12)), "same")
    with pytest.raises(us.NoLockError if samples.any() else us.UnsmearError):
        run_receiver(samples.real if modulation in ("nrz", "pam4") else samples, modulation=modulation, sps=SPS)


@pytest.mark.parametrize("seed", list_seeds(6, 100))
def test_a_stationary_link_gives_one_segment_and_no_erasure(seed):
    generator, modulation = np.random.default_rng(seed), list(SNRS_DB)[seed % len(SNRS_DB)]
    link = {"sps": generator.uniform(2, 6), "snr_db": SNRS_DB[modulation] + generator.uniform(0, 12)}
    echoes = (0, 1), (generator.uniform(0.3, 2), generator.uniform(-0.3, 0.3))
    samples, tx_symbols = simulate_link(
        modulation, 10_000, seed, ppm=generator.uniform(-500, 500), echoes=echoes, **link
    )
    options = {"reference": tx_symbols} if seed // len(SNRS_DB) % 2 else {}
    result = run_receiver(samples, modulation=modulation, sps=link["sps"], **options)
    assert ([segment.end_reason for segment in result.segments], result.summary()["erased_symbols"]) == (
        ["end_of_input"],
        0,
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("start", "train"), [(500, 2000), (12_500, 2000), (11_000, 2000), (500, 12_500)])
def test_a_reference_with_an_inverted_copy_is_read_upright_unless_the_training_tells(start, train, sign):
    first, second = generate_symbols("pam4", 24_000, 1).reshape(2, -1)
    pattern = np.concatenate([first, 3 - first, second])
    tx_symbols = np.roll(pattern, -start)[:20_000]
    samples = sign * np.convolve(2.0 * tx_symbols - 3, [1, 0.3])[:20_000] + np.random.default_rng(0).normal(
        0, 0.1, 20_000
    )
    result = run_receiver(samples, "ffe", reference=pattern, modulation="pam4", train=train)
    summary, is_ambiguous = result.summary(), start % 12_000 + train < 12_000
    assert (summary["bit_errors"], summary["slips"], summary["unscored_symbols"]) == (0, 0, 0)
    assert summary["sync"]["unresolved"] == ["sign"] * is_ambiguous
    is_output_inverted = is_ambiguous and sign < 0
    np.testing.assert_array_equal(result.symbols[10:], (3 - tx_symbols if is_output_inverted else tx_symbols)[10:])
    assert any("inverted" in warning for warning in summary["warnings"]) == is_output_inverted
