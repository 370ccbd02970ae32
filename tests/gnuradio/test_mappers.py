"""GNU Radio's own encoder, mappers and decoder, on either side of `us.equalize`."""

import numpy as np
import pytest
from waveforms import generate_noise

import unsmear as us
from tests.gnuradio.flowgraph_runner import run_scenario

# GNU Radio's name: our modulation, and an SNR in dB at which the decoder has errors to correct.
LINKS = {"bpsk": ("bpsk", 6), "qpsk": ("qpsk", 9), "8psk": ("8psk", 14), "16qam": ("qam16", 16), "64qam": ("qam64", 22)}
MESSAGE = np.random.default_rng(0).integers(2, size=12_000)


@pytest.fixture(scope="module")
def transmission(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transmission")
    return run_scenario(directory, "encode_and_map", {"message": MESSAGE}, constellation_names=list(LINKS))[0]


@pytest.mark.parametrize("reference_form", ["bits", "points"])
@pytest.mark.parametrize("name", LINKS)
def test_message_survives_gnuradios_mapper_and_decoder(name, reference_form, transmission, tmp_path):
    (modulation, snr_db), bits, points = (
        LINKS[name],
        np.array(transmission[0]),
        [1, 1j] @ np.array(transmission[1][name]),
    )
    samples = np.convolve(points, [1, 0.3j, -0.1])
    samples = samples / samples.std() * np.exp(2j * np.pi * 0.003 * np.arange(len(samples)))
    samples += generate_noise(samples, snr_db, 1, np.random.default_rng(1))
    reference = bits if reference_form == "bits" else points
    options = {"out": tmp_path / "out.npz", "llr_convention": "gnuradio"}
    us.equalize(samples, reference=reference, modulation=modulation, equalizer="ffe", **options)
    llr = np.load(tmp_path / "out.npz")["llr"].ravel()
    assert np.any((llr > 0) != bits)
    # The decoder quantizes to 8 bits over ±2.7, so the LLRs are scaled to about ±1.
    assert run_scenario(tmp_path, "decode_llrs", {"llr": llr / np.median(np.abs(llr))})[0] == MESSAGE.tolist()


def test_dvb_s2_mapping_is_gnuradios_at_every_code_rate(tmp_path):
    rates = ["2/3", "3/4", "4/5", "5/6", "8/9", "9/10"]
    modulations = [("QPSK", 4, "1/2"), ("8PSK", 8, "2/3")]
    modulations += [("16APSK", 16, rate) for rate in rates] + [("32APSK", 32, rate) for rate in rates[1:]]
    tables = run_scenario(tmp_path, "list_dvb_s2_points", modulations=modulations)[0]
    for (name, order, rate), table in zip(modulations, tables, strict=True):
        ours = us.Constellation.named(f"{name}:rate={rate}" if order > 8 else name).mapped("dvb-s2")
        expected = [1, 1j] @ np.array(table)
        np.testing.assert_allclose(ours.points[np.argsort(ours.codes)], expected / expected.std(), atol=1e-5)
