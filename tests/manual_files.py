"""Simulated captures, with the file names that the manual's examples use."""

import json

import numpy as np
from scipy.io import savemat
from waveforms import generate_symbols, simulate_bursts, simulate_waveform

import unsmear as us
from unsmear.modulation.prbs import PrbsPattern

ECHOES = ((0, 1), (1, 0.3))  # Each path's (delay in symbols, gain): mild ISI.
PRBS13Q = PrbsPattern.from_name("prbs13q").read(0, 20_000)


def map_hex_to_qpsk(hex_digits):
    return us.Constellation.named("qpsk").from_bits(np.unpackbits(np.frombuffer(bytes.fromhex(hex_digits), np.uint8)))


def interleave_iq(samples, peak):
    components = samples.view(float)
    return components * peak / np.abs(components).max()


def write_captures(directory):
    def write_pam4_file(name, tx_symbols, snr_db, seed=0):
        (directory / name).parent.mkdir(exist_ok=True)
        savemat(
            directory / name,
            {
                "rx": simulate_waveform("pam4", tx_symbols, 2, snr_db, echoes=ECHOES, seed=seed),
                "tx": 2.0 * tx_symbols - 3,
            },
        )

    def write_scope_file(name, sps, rate):
        volts = 0.1 * simulate_waveform("pam4", PRBS13Q, sps, 22, echoes=ECHOES)
        rows = np.column_stack([np.arange(len(volts)) / rate, volts])
        np.savetxt(directory / name, rows, ["%.9e", "%.3f"], ",", header="Time,CH1", comments="")

    for name, snr_db in [
        ("capture.mat", 18),
        ("lab/rop-12dBm.mat", 15),
        ("lab/rop-11dBm.mat", 17),
        ("monday/a.mat", 17),
    ]:
        write_pam4_file(name, generate_symbols("pam4", 20_000), snr_db)
    write_pam4_file("first.mat", PRBS13Q, 20)
    write_pam4_file("second.mat", PRBS13Q, 20, seed=1)
    write_scope_file("scope.csv", 80 / 26.5625, 80e9)
    write_scope_file("monday/b.csv", 4, 80e9)
    simulate_waveform("nrz", generate_symbols("nrz", 20_000), 40 / 10.3125, 15).astype("<f4").tofile(
        directory / "lane.f32"
    )

    packets, _, _ = simulate_bursts("qpsk", map_hex_to_qpsk("1ACFFC1D1ACFFC1D"), 5, 400, 9.6, 18, offset=0.005)
    np.rint(interleave_iq(packets, 120) + 127.5).astype(np.uint8).tofile(directory / "bursts.cu8")

    frames = generate_symbols("qpsk", 12_000).reshape(6, -1)
    frames[:, 100:116] = map_hex_to_qpsk("1ACFFC1D")
    downlink = interleave_iq(simulate_waveform("qpsk", frames.ravel(), 6.67, 16, carrier=0.01), 30_000).astype("<i2")
    for name in ("pass.ci16", "take.bin"):
        downlink.tofile(directory / name)

    band = simulate_waveform("qpsk", generate_symbols("qpsk", 10_000), 8, 16, carrier=2.4)
    for name in ("band", "take"):
        band.astype("<c8").tofile(directory / f"{name}.sigmf-data")
        fields = {"core:datatype": "cf32_le", "core:sample_rate": 8e6, "core:version": "1.2.0"}
        (directory / f"{name}.sigmf-meta").write_text(json.dumps({"global": fields, "captures": [], "annotations": []}))
