import numpy as np
import pytest
from waveforms import generate_symbols, run_receiver, simulate_waveform

import unsmear as us


def test_exported_dfe_taps_reproduce_the_symbols(tmp_path):
    samples, tx_symbols = us.channels.FIRChannel("nrz", [1, 0.8, 0.5], snr_db=30).simulate(4000, seed=1)
    us.equalize(samples + 3, reference=tx_symbols, equalizer="dfe:taps=3,feedback=2", out=tmp_path / "out.npz")
    saved = np.load(tmp_path / "out.npz")
    points = saved["points"][saved["symbols"]]
    forward = np.convolve(samples + 3, saved["taps"])[saved["lead"] :: saved["sps"]] + saved["offset"]
    outputs = forward[:3900] + np.convolve(points, [0, *saved["feedback_taps"]])[:3900]
    assert np.std((outputs - points[:3900])[10:]) < 0.1


@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize(
    ("modulation", "link_options", "options"),
    [
        ("pam4", {"ppm": 100}, {}),
        ("qpsk", {"carrier": 0.01}, {}),
        ("qpsk", {"carrier": 0.01, "ppm": 100}, {"bandwidth": 0.9}),
    ],
    ids=["resampled", "derotated", "selected"],
)
def test_exported_taps_are_in_the_captures_units(modulation, link_options, options, is_blind, tmp_path):
    tx_symbols, offset = generate_symbols(modulation, 8000), 0.4 * (modulation == "pam4")
    arguments = {"reference": None if is_blind else tx_symbols, "modulation": modulation, "out": tmp_path / "out.npz"}
    run_receiver(
        offset + 2e-3 * simulate_waveform(modulation, tx_symbols, 2, 25, **link_options),
        "ffe",
        sps=2,
        **arguments,
        **options,
    )
    saved, synchronized = (
        np.load(tmp_path / "out.npz"),
        offset + 2e-3 * simulate_waveform(modulation, tx_symbols, 2, 25),
    )
    outputs = (np.convolve(synchronized, saved["taps"]) + saved["offset"])[200:-200]
    assert np.sqrt(np.mean(np.abs(outputs) ** 2)) == pytest.approx(1, abs=0.1)  # Unit power at any timing phase.


@pytest.mark.parametrize("tool", ["sionna", "gnuradio", "aff3ct"])
@pytest.mark.parametrize("form", ["indices", "mapping", "bits", "bits of another mapper", "preamble"])
def test_llr_convention_gives_the_transmitted_bit_stream(tool, form, tmp_path):
    tx_symbols = generate_symbols("qam16", 3000)
    bits = us.Constellation.named("qam16").mapped("binary" if "another" in form else tool).labels[tx_symbols]
    options = {
        "indices": {"reference": tx_symbols},
        "mapping": {"reference": tx_symbols, "mapping": tool},
        "preamble": {"preamble": bits[:200]},
    }.get(form, {"reference": bits})
    options |= {"out": tmp_path / "streamed.npz", "llr_convention": tool}
    result = run_receiver(simulate_waveform("qam16", tx_symbols, 2, 25), "ffe", modulation="qam16", sps=2, **options)
    result.save(tmp_path / "saved.npz", llr_convention=tool)
    for written in map(np.load, tmp_path.iterdir()):
        np.testing.assert_array_equal(written["bits"][:2900], bits[:2900])
        np.testing.assert_array_equal(written["llr"][:2900] > 0, bits[:2900] == (tool != "aff3ct"))


@pytest.mark.parametrize(("tool", "order"), [("sionna", 1), ("aff3ct", -1)])
def test_given_mapping_overrides_that_of_the_llr_convention(tool, order, tmp_path):
    tx_symbols, options = generate_symbols("pam4", 3000), {"out": tmp_path / "out.npz", "llr_convention": tool}
    run_receiver(
        simulate_waveform("pam4", tx_symbols, 2, 25), "ffe", reference=tx_symbols, sps=2, mapping="gray", **options
    )
    expected = np.array([[0, 0], [0, 1], [1, 1], [1, 0]])[tx_symbols, ::order]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["bits"][:2900], expected[:2900])
