"""The command at and beyond its size limits, within 2 GB of address space. benchmarks/limits.py measures the times."""

import sys

import limits
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


@pytest.mark.parametrize(
    ("title", "prepare", "expected_message"), limits.REJECTED_CASES, ids=[case[0] for case in limits.REJECTED_CASES]
)
def test_rejection_names_the_limit_within_two_gigabytes(title, prepare, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, message, _, _ = limits.run_with_memory_limit(prepare())
    assert status == 2
    assert expected_message in message.splitlines()[-1]


def test_largest_constellation_is_searched_within_two_gigabytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, message, _, _ = limits.run_with_memory_limit(
        limits.write_link(limits.build_channel("qam1024", 36), options="--threads 2")
    )
    assert status == 0, message
