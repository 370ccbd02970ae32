"""Files saved by instruments, compared with their recorded expected values."""

import os
from pathlib import Path

import pytest

import unsmear as us


@pytest.fixture
def data_directory():
    if not os.environ.get("UNSMEAR_FORMATS"):
        pytest.skip("UNSMEAR_FORMATS is not set")
    return Path(os.environ["UNSMEAR_FORMATS"])


@pytest.mark.parametrize(
    ("path", "options", "sample_count", "first_sample", "last_sample", "rate"),
    [
        ("complex-text/TxSymb.csv", {"name": "1"}, 16384, -0.31622777 + 0.31622777j, 0.31622777 + 0.31622777j, None),
        ("gnuradio-c64/symbols_0015.c64", {}, 95955, 0.26159963 - 0.18640196j, -0.28175724 - 0.52443737j, None),
        ("iq-wav-plain/vdl2_model_16b_1050kHz.wav", {}, 395544, 13 - 11j, 27 - 19j, 44100),
        ("keysight-csv/scope_0.csv", {"name": "1"}, 2000, -0.00040201005, -0.00020100502, 1e9),
        ("mat-v73/array.mat", {"name": "a2x2:1"}, 2, 1, 4, None),
        ("rigol-ds1054z-csv/DS1054Z-A.csv", {"name": "CH1"}, 1200, 3.28, 4.08, 2e9),
        ("rs-rtp-2ch-csv/rs_rtp_02.Wfm.csv", {"name": "1"}, 4000, -0.031620555, 1.027668, None),
        ("rs-rtp-csv/rs_rtp_04.Wfm.csv", {}, 4000, -0.000286438, -1.47e-05, 4e10),
        ("rtlsdr-cu8/modes1.bin", {"format": "cu8"}, 356868, 1.5 - 0.5j, -0.5 - 0.5j, None),
        ("sigmf-ci16/V16-beacon-NB-IoT-uplink.sigmf-meta", {}, 512000, -5 - 1j, 0, 640e3),
        ("sigmf-ri16-2ch/sigmf_logo.sigmf-meta", {"name": "1"}, 288000, -1, 1, 48000),
        ("tek-mat-v5/analog_waveform.mat", {}, 50000, -0.148, 0.144, 25e9),
        ("tek-mat-v5/iq_waveform.mat", {}, 3625, 0.1625 - 0.14828125j, 0.11609375 - 0.10234375j, 1249994.55),
        ("tek-mso64-csv/analog_waveform.csv", {}, 50000, -0.148, 0.144, 25e9),
        ("tek-mso64-iq-csv/iq_waveform.csv", {}, 3625, 0.1625 - 0.14828125j, 0.11609375 - 0.10234375j, 1249994.55),
        ("tek-tbs-csv/F0000CH1.CSV", {}, 2500, 1.84, 2.28, 250),
    ],
)
def test_instrument_file_has_expected_samples_and_rate(
    data_directory, caplog, path, options, sample_count, first_sample, last_sample, rate
):
    capture = us.read(data_directory / path, **options)
    assert len(capture.samples) == sample_count
    assert capture.samples[[0, -1]].tolist() == pytest.approx([first_sample, last_sample], rel=1e-7)
    assert capture.rate == (rate and pytest.approx(rate, rel=1e-8))
    assert not caplog.text
    if options:
        with pytest.raises(us.InputError, match=r"choose one as|--format"):
            us.read(data_directory / path)


def test_complex_mat_7_3_is_read(data_directory):
    assert us.read(data_directory / "mat-v73/complex.mat").samples[:3].tolist() == [1, -1, 1 + 1j]
