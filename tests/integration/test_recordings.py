"""The command on public instrument captures and on long recordings."""

import json
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from helpers import get_capture_path
from waveforms import generate_noise, generate_symbols, shape_pulses, simulate_waveform

import unsmear as us
from unsmear.cli.main import main
from unsmear.modulation.prbs import PrbsPattern

PRBS_PERIOD = 8191  # Symbols in one period of PRBS13Q: 2^13 - 1.


@pytest.mark.parametrize(
    ("file", "names", "sps", "train", "max_ber"),
    [
        ("pon-pam4.mat", ("rxSamples", "txSymbols"), 2, 10_000, 2.5e-3),
        ("pof-pam2.mat", ("PAMsymRx", "PAMsymTx"), 1, 10_000, 1e-5),
        ("uwoc-pam16.mat", ("PAMRxSig", "PAMsymTx"), 8, 10_000, 2.2e-3),
        ("imdd-lcd.npz", ("received", "sent"), 1, 20_000, 3.2e-4),
        ("imdd-ssmf.npz", ("received", "sent"), 1, 20_000, 9e-4),
        ("imdd-ssmf.npz", ("received", "sent"), 1, 2000, 1e-3),
    ],
)
def test_public_captures_meet_ber_targets(file, names, sps, train, max_ber):
    samples, reference = (us.read(get_capture_path(file), name).samples for name in names)
    summary = us.equalize(samples, reference=reference, sps=sps, train=train).summary()
    assert summary["scored"] == [train, pytest.approx(len(reference), abs=8)]  # The capture cuts off the last pulses.
    assert summary["ber"] <= max_ber
    assert summary["bit_errors"] < 100 or 1 / 1.5 < summary["estimated_ber"] / summary["ber"] < 1.5


@pytest.fixture
def run_equalize(capsys):
    """Return a function that runs `unsmear equalize` and parses its JSON summary. Paths are not split at spaces."""

    def run_command(*arguments):
        words = (word for item in arguments for word in ([str(item)] if "/" in str(item) else item.split()))
        assert main(["equalize", "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


def test_oscilloscope_capture_is_scored_to_its_end(run_equalize):
    data, pattern = get_capture_path("scope-pam4.mat"), get_capture_path("scope-pam4-pattern.txt")
    summary = run_equalize(f"{data}:data", "--reference", pattern, "--sps 5 --train 10000")
    assert (summary["bit_errors"], summary["scored"]) == (0, [10_000, pytest.approx(320_000, abs=1)])


def test_gray_coded_reference_scores_the_same_as_levels(run_equalize):
    file = get_capture_path("pon-pam4.mat")
    codes, levels = (
        run_equalize(f"{file}:rxSamples", "--reference", f"{file}:{name}", "--sps 2")
        for name in ("dataIn", "txSymbols")
    )
    assert (codes["bit_errors"], codes["sync"]["permutation"]) == (levels["bit_errors"], [0, 1, 3, 2])


def test_ethernet_gives_valid_blocks_and_a_valid_frame(run_equalize, tmp_path):
    run_equalize(
        get_capture_path("10gbase-r.f32"), "--modulation nrz --baud 10.3125e9 --rate 40e9 --out", tmp_path / "eth.npz"
    )
    bits = np.load(tmp_path / "eth.npz")["symbols"].astype(np.uint8)
    alignments = [bits[offset:][: (len(bits) - offset) // 66 * 66].reshape(-1, 66) for offset in range(66)]
    (blocks,) = [alignment for alignment in alignments if (alignment[:, 0] != alignment[:, 1]).all()]
    assert len(blocks) >= 778
    blocks = blocks ^ (blocks[:, 0].mean() < 0.5)  # Most blocks are idle, and their header is 10.
    scrambled = blocks[:, 2:].ravel()
    octets = np.packbits(scrambled ^ np.roll(scrambled, 39) ^ np.roll(scrambled, 58), bitorder="little").reshape(-1, 8)
    data_indices = np.flatnonzero(blocks[:, 0] == 0)
    terminate_block = octets[data_indices[-1] + 1]
    tail = terminate_block[1 : 1 + [0x87, 0x99, 0xAA, 0xB4, 0xCC, 0xD2, 0xE1, 0xFF].index(terminate_block[0])]
    frame = (octets[data_indices[0] - 1 : data_indices[-1] + 1].tobytes() + tail.tobytes()).partition(b"\x55\xd5")[2]
    assert len(frame) >= 64
    assert zlib.crc32(frame[:-4]) == int.from_bytes(frame[-4:], "little")


def test_satellite_capture_contains_periodic_sync_words(run_equalize, tmp_path):
    options = get_capture_path("satellite-qpsk.ci16"), "--modulation qpsk --baud 75e6 --rate 500e6"
    summary = run_equalize(*options, "--out", tmp_path / "sat.npz")
    assert summary["sync"]["carrier_offset"] * 75e6 == pytest.approx(-93_300, abs=2000)
    assert summary["mer_db"] >= 16
    sync_word = f"{0x1ACFFC1D:032b}"
    for rail in np.load(tmp_path / "sat.npz")["bits"].T:
        correlation = np.correlate(2.0 * rail - 1, [2 * int(bit) - 1 for bit in sync_word])
        assert np.diff(np.flatnonzero(np.abs(correlation) == 32)).tolist() == [8192] * 3
    assert run_equalize(*options, f"--preamble {int(''.join(2 * bit for bit in sync_word), 2):016x}")["frames"] == 4


def test_streamed_output_file_matches_library_result(run_equalize, tmp_path):
    tx_symbols = generate_symbols("qpsk", 5000)
    samples = np.tile(
        simulate_waveform("qpsk", np.tile(tx_symbols, 3), 2.5, 9, carrier=0.01, delay=0)[12_500:25_000], 60
    )
    (samples.view(float) * 2000).astype("<i2").tofile(tmp_path / "link.bin")
    np.save(tmp_path / "sent.npy", tx_symbols)
    options = "--format ci16_le --modulation qpsk --sps 2.5 --train 3000 --equalizer ffe --llr-convention sionna"
    summary = run_equalize(
        tmp_path / "link.bin", options, "--reference", tmp_path / "sent.npy", "--out", tmp_path / "out.npz"
    )
    capture, written = us.read(tmp_path / "link.bin", format="ci16_le"), np.load(tmp_path / "out.npz")
    result = us.equalize(capture, reference=tx_symbols, modulation="qpsk", sps=2.5, train=3000, equalizer="ffe")
    assert summary == result.summary()
    assert summary["bit_errors"] == np.count_nonzero(
        (result.bits != result.constellation.labels[np.tile(tx_symbols, 60)])[3000:]
    )
    # 3GPP's QPSK has the sign of I first, and Gray labels by angle have that of Q.
    np.testing.assert_allclose(written["llr"], -result.llr[:, ::-1], atol=1e-5)
    np.testing.assert_array_equal(written["equalized"], result.equalized)


def test_info_suggests_the_baud_rate(tmp_path, capsys):
    np.save(tmp_path / "link.npy", simulate_waveform("pam4", generate_symbols("pam4", 9000), 3.2, 20))
    assert main(["info", str(tmp_path / "link.npy")]) == 0
    assert float(capsys.readouterr().out.partition("suggests --sps ")[2]) == pytest.approx(3.2, 1e-5)


def write_long_recording(path, max_symbol_count):
    """Write PRBS13Q at 2.5 sps, with a dropout at 60% and a two-symbol slip at 90%. Return the symbol count."""
    points = us.Constellation.named("pam4").points[PrbsPattern.from_name("prbs13q").read(0, 4 * PRBS_PERIOD)]
    block = shape_pulses(points, PRBS_PERIOD + np.arange(5 * PRBS_PERIOD) / 2.5, echoes=((0, 1), (1, 0.4))).astype(
        np.float32
    )
    rng, block_count = np.random.default_rng(0), max_symbol_count // (2 * PRBS_PERIOD)
    noise_samples = generate_noise(np.tile(block, 2), 24, 2.5, rng).astype(np.float32)
    with path.open("wb") as file:
        for index in range(block_count):
            samples = block * (index != block_count * 6 // 10) + noise_samples[rng.integers(len(block)) :][: len(block)]
            file.write(samples[5 * (index == block_count * 9 // 10) :].tobytes())
    return block_count * 2 * PRBS_PERIOD - 2


def assert_dropout_and_slip_counted(summary, symbol_count):
    assert summary["scored"][1] == pytest.approx(symbol_count, abs=1)
    assert summary["erased_symbols"] == pytest.approx(2 * PRBS_PERIOD, abs=32)
    assert (len(summary["segments"]), summary["slips"], summary["mismatches"]) == (2, 1, [])
    assert summary["ber"] < 2e-5


def test_memory_does_not_grow_with_the_recording(tmp_path):
    peak_bytes = []
    for max_symbol_count in (1_500_000, 1_500_000, 9_000_000):  # The first run fills the caches.
        symbol_count = write_long_recording(tmp_path / "long.f32", max_symbol_count)
        tracemalloc.start()
        options = {"reference": "prbs13q", "sps": 2.5003, "train": 4000, "equalizer": "dfe", "keep": False}
        result = us.equalize(us.open_source(tmp_path / "long.f32"), out=tmp_path / "out.u8", **options)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert_dropout_and_slip_counted(result.summary(), symbol_count)
        assert (tmp_path / "out.u8").stat().st_size == result.summary()["symbols"]
    # The peak varies by 3e6 with the dropout's position in its block. Keeping one byte of each symbol would add 7.5e6.
    assert peak_bytes[2] < peak_bytes[1] + 4e6
    with pytest.raises(us.InputError, match="not kept"):
        _ = result.symbols


@pytest.mark.slow
def test_four_gigabyte_recording_uses_under_one_gigabyte_of_memory(tmp_path):
    resource = pytest.importorskip("resource")
    symbol_count = write_long_recording(file := tmp_path / "long.f32", 400_100_000)
    command = [sys.executable, "-m", "unsmear", "equalize", file, "--reference", "prbs13q", "--sps", "2.5003", "--json"]
    try:
        output = subprocess.run([*command, "--out", tmp_path / "out.u8"], check=True, stdout=subprocess.PIPE).stdout
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
    assert_dropout_and_slip_counted(json.loads(output), symbol_count)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"peak {usage.ru_maxrss:,} kB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    assert usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) < 1e9


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"sps": 2, "baud": 1e9, "rate": 2e9}, "sps or baud"),
        ({"baud": 1e9}, "give rate"),
        ({"baud": 3e9, "rate": 2e9}, "rate / baud"),
        ({"start": 10**6}, "start must be"),
        ({"shift": 1e6}, "cycles per sample"),
        ({"sps": 8, "bandwidth": 0.01}, "bandwidth"),
        ({"reference": "prbs8"}, "unknown pattern"),
        ({"reference": "prbs13q", "modulation": "nrz"}, "four levels"),
        ({"reference": "prbs7", "preamble": "ab"}, "not both"),
        ({"preamble": "a"}, "too short"),
        ({"preamble": "prbs31"}, "too long"),
        ({"preamble": "abcd", "frame_length": 3}, "frame_length must be"),
        ({"frame_length": 100}, "needs a preamble"),
        ({"train": 100}, "needs a reference"),
        ({"differential": True}, "is for PSK"),
        ({"mapping": "natural"}, "unknown mapping"),
        ({"llr_convention": "other"}, "LLR convention"),
    ],
)
def test_invalid_options_are_named_in_the_error(options, expected_message):
    with pytest.raises(us.InputError, match=expected_message):
        us.equalize(np.arange(4000.0), **{"modulation": "pam4", **options})
