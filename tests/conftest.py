import os

import pytest

# Test workers already use every core, and small matrices do not benefit from BLAS threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("helpers")


def pytest_addoption(parser):
    parser.addoption("--equalizer", metavar="MODULE:CLASS", help="Run the conformance suite on this class only.")
    parser.addoption("--fail-on-skip", action="store_true", help="Report skipped tests as failures, as CI does.")


def fail_if_skipped(report, config):
    if report.skipped and config.getoption("fail_on_skip"):
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)
