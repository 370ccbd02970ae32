"""Files saved by an earlier release still load, and continue with the same outputs."""

import json

import numpy as np
import pytest
from stored_models import FIXTURE_DIRECTORY, REAL_LINK, RECEIVER_CASES, USER_CLASSES, build_stream_cases, finish_stream

import unsmear as us
from unsmear.equalizers.table import CLASSES_BY_KIND
from unsmear.serialization.archive import FORMAT_VERSION

MODELS = sorted(FIXTURE_DIRECTORY.glob("*/*.model"))
RECEIVERS = sorted(FIXTURE_DIRECTORY.glob("*/*.receiver"))
CURRENT_DIRECTORY = FIXTURE_DIRECTORY / f"version-{FORMAT_VERSION}"
CURRENT_FILES = sorted(path for path in CURRENT_DIRECTORY.iterdir() if path.suffix != ".npz")


def format_test_id(path):
    return f"{path.parent.name}-{path.stem}"


def read_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def read_saved_tree(path):
    """Return the JSON header, with each array reference replaced by the array's dtype, shape and bytes."""
    arrays = read_arrays(path)

    def resolve_array(node):
        if "$array" not in node:
            return node
        array = arrays.pop(node["$array"])
        return array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("<")).tobytes()

    tree = json.loads(arrays.pop("header").tobytes(), object_hook=resolve_array)
    assert not arrays, "the header does not refer to every array"
    return tree


def test_every_class_has_a_fixture_in_this_format():
    kinds = {us.load(path, *USER_CLASSES).kind for path in CURRENT_DIRECTORY.glob("*.model")}
    assert kinds == {*CLASSES_BY_KIND, *(cls.kind for cls in USER_CLASSES)}


def test_every_case_has_a_fixture_in_this_format():
    expected = {f"{name}.model" for name in build_stream_cases()} | {f"{name}.receiver" for name in RECEIVER_CASES}
    assert expected <= {path.name for path in CURRENT_FILES}


@pytest.mark.parametrize("path", MODELS, ids=format_test_id)
def test_a_stored_equalizer_continues_as_recorded(path):
    equalizer, stored = us.load(path, *USER_CLASSES), read_arrays(path.with_suffix(".npz"))
    if "locked" in stored:
        assert equalizer.locked == stored["locked"]
    detection = finish_stream(equalizer, stored)
    np.testing.assert_allclose(detection.llr, stored["llr"], rtol=0.01, atol=0.05)
    if "symbols" in stored:  # Another processor's rounding may change a near tie.
        assert np.count_nonzero(detection.symbols != stored["symbols"]) <= 2


@pytest.mark.parametrize("path", RECEIVERS, ids=format_test_id)
def test_a_stored_receiver_gives_the_recorded_outputs(path):
    stored = read_arrays(path.with_suffix(".npz"))
    result = us.equalize(stored["samples"], reference=stored["reference"], model=path)
    if path.stem in ("complex-carrier", "trellis-canceller"):
        # These captures have a CFO and baseline wander. The loops that track those are not part of the saved model.
        np.testing.assert_array_equal(result.bits, stored["llr"] < 0)
        assert np.linalg.norm(result.llr - stored["llr"]) < 0.04 * np.linalg.norm(stored["llr"])
        return
    np.testing.assert_allclose(result.llr, stored["llr"], rtol=0.01, atol=0.05)
    np.testing.assert_allclose(result.equalized, stored["equalized"], atol=1e-3)


@pytest.mark.parametrize("path", CURRENT_FILES, ids=format_test_id)
def test_loading_and_saving_preserves_header_and_arrays(path, tmp_path):
    load = us.load if path.suffix == ".model" else us.Model.load
    load(path, *USER_CLASSES).save(tmp_path / "saved")
    assert read_saved_tree(tmp_path / "saved") == read_saved_tree(path)


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("*/receiver")), ids=lambda path: path.parent.name)
def test_a_stored_receiver_applies_to_a_new_capture(path):
    samples, tx_symbols = REAL_LINK.simulate(5000, seed=2)
    assert us.equalize(-3 * samples, reference=tx_symbols, model=path).summary()["ber"] < 1e-3
