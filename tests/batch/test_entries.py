import pytest

from unsmear.batch.entries import BatchEntry, expand_captures, resolve_plot_variable


@pytest.mark.parametrize(
    ("filename", "pattern", "expected"),
    [
        ("run2/rop-12p5dBm.mat", "{p}dBm", -12.5),
        ("a_10km_07.csv", "km_{p}", 7),
        ("run-3.npy", "run-{p}", 3),
        ("5km/a.npy", "{p}km", 5),
    ],
)
def test_plot_variable_is_parsed_from_filename(filename, pattern, expected):
    assert resolve_plot_variable([BatchEntry(filename)], pattern)[0][0].values == {"p": expected}


def test_sigmf_file_pair_gives_one_entry():
    names = ["a.sigmf-data", "a.sigmf-meta", "b.sigmf-data"]
    assert [entry.capture for entry in expand_captures(names)] == names[1:]
