"""The parts of the client and the worker that need no GNU Radio."""

import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import unsmear as us
from tests.gnuradio.flowgraph_runner import QPSK, TRAINING_COUNT, simulate_capture
from unsmear.gnuradio.client.unsmear_gnuradio import arguments
from unsmear.gnuradio.client.unsmear_gnuradio.connection import WorkerConnection
from unsmear.gnuradio.client.unsmear_gnuradio.fitted import FittedModel
from unsmear.gnuradio.client.unsmear_gnuradio.protocol import Message, MessageKind, MessageReader, encode_message
from unsmear.gnuradio.session import create_session
from unsmear.modulation.reference import parse_reference

DEFAULTS = {"model": None, "equalizer": "ffe:taps=15", "sps": 1, "retrain": "fit", "input": "complex"}
DEFAULTS |= {"output": "symbols", "llr_convention": "unsmear", "synchronize": None}


def transfer_fields(fields):
    """Return `fields` after a trip through a pipe, in writes that split the prefix, the header and the arrays."""
    content = b"".join(encode_message(Message(MessageKind.CONFIGURE, fields)))
    read_descriptor, write_descriptor = os.pipe2(os.O_NONBLOCK)
    with open(read_descriptor, "rb"), open(write_descriptor, "wb", buffering=0) as pipe:
        reader = MessageReader(read_descriptor)
        for start in range(0, len(content), 13):
            assert reader.read_message() is None
            pipe.write(content[start : start + 13])
        return reader.read_message().fields


def create_settings(modulation="qpsk", training=(0, 1, 2, 3), **settings):
    fields = {**arguments.encode_modulation(modulation), "training": arguments.encode_training(training)}
    return transfer_fields({**DEFAULTS, **fields, **settings})


def create_request(samples, tag_offsets, is_final=True):
    fields = {"samples": samples, "sample_index": 0, "tag_offsets": tag_offsets, "is_final": is_final}
    return Message(MessageKind.PROCESS, fields)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"training": [], "synchronize": False}, "training symbols, or a saved model"),
        ({"training": [], "sps": 0.5}, "sps"),
        ({"training": [], "input": "float"}, "input='complex'"),
        ({"synchronize": True}, "training's length"),
        ({"training": [0, 9, 2]}, "3 real levels"),
        ({"training": "prbs31"}, "training's length"),
        ({"training": [[0, 1], [2]]}, "rectangular"),
        ({"training": [None, 1]}, "array of numbers"),
        ({"training": 3}, "one-dimensional"),
        ({"training": np.ma.masked_equal([0, 1, 2], 1)}, "masked"),
        ({"modulation": None}, "give the modulation"),
        ({"modulation": [-1, 1]}, "points, labels"),
        ({"modulation": ([-1, 1], [1, 1])}, "same label"),
        ({"modulation": "qam1024"}, "do not fit in a byte"),
        ({"equalizer": "dfe:tap=3"}, "'tap'"),
        ({"output": "soft"}, "'soft'"),
        ({"llr_convention": "other"}, "'other'"),
        ({"sps": 1.5}, "sps"),
        ({"model": "absent.npz"}, "absent.npz"),
    ],
)
def test_invalid_settings_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        create_session(create_settings(**settings))


@pytest.mark.parametrize("form", ["indices", "bits", "points", "hexadecimal", "pattern"])
def test_each_form_of_training_fits_a_custom_modulation(form):
    points, labels = [-3, -1, 1, 3], ["00", "01", "10", "11"]
    constellation = us.Constellation(points, labels)
    tx_symbols = parse_reference("prbs7", constellation)[0].read(0, 254)
    bits = constellation.labels[tx_symbols].ravel()
    forms = {"indices": tx_symbols, "bits": bits, "points": np.take(points, tx_symbols), "pattern": "prbs7"}
    forms["hexadecimal"] = f"0x{int(''.join(map(str, bits)), 2):0127x}"
    session = create_session(create_settings((points, labels), forms[form], input="float", output="bits"))
    samples = us.channels.FIRChannel(constellation, [1, 0.3], snr_db=35).transmit(tx_symbols).astype(np.float32)
    np.testing.assert_array_equal(session.process_request(create_request(samples, [0])).fields["items"], bits)


@pytest.mark.parametrize("retrain", ["fit", "track"])
@pytest.mark.parametrize("split_index", [0, 701, 5001, 6001, 8000])
def test_a_session_resumes_from_a_checkpoint_at_any_sample(split_index, retrain):
    samples, tx_symbols = simulate_capture(QPSK, 3000)
    samples, tag_offsets = np.tile(samples, 2), [0, 6000]
    settings = create_settings("qpsk", tx_symbols[:TRAINING_COUNT], sps=2, retrain=retrain, output="llr")
    expected = create_session(settings).process_request(create_request(samples, tag_offsets)).fields
    session = create_session(settings)
    first = session.process_request(create_request(samples[:split_index], tag_offsets, is_final=False)).fields
    checkpoint = session.copy_state()
    request = create_request(samples[split_index:], [tag - split_index for tag in tag_offsets if tag >= split_index])
    session.process_request(request)  # As if its reply were lost in a stop.
    second = create_session(settings | transfer_fields(checkpoint.create_snapshot())).process_request(request).fields
    np.testing.assert_array_equal(np.concatenate([first["items"], second["items"]]), expected["items"])
    assert first["tag_offsets"] + [len(first["items"]) + tag for tag in second["tag_offsets"]] == [0, 6000]


def test_the_worker_ignores_gnu_radios_python_variables(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('the NumPy of another Python')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    with closing(WorkerConnection(str(Path(sys.executable).with_name("unsmear")))) as connection:
        connection.send_message(Message(MessageKind.CONFIGURE, create_settings()))
        assert connection.receive_message(120).kind is MessageKind.READY


@pytest.mark.parametrize(("name", "cause"), [("absent/model", "No such file"), (".", "not a regular file")])
def test_a_failed_save_names_its_cause_and_leaves_no_file(name, cause, tmp_path):
    with pytest.raises(ValueError, match=f"cannot write .*{cause}"):
        FittedModel({"model_file": np.zeros(4, np.uint8)}).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
