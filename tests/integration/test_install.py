"""Installation outside the checkout, from a wheel and from the last commit, on each supported Python."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import h5py
import pytest
from helpers import get_capture_path

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]

H5PY_VERSION = "3.14"  # The only Python for which h5py has a wheel.


def find_interpreter(version):
    """Return the path of a working `python<version>`. A version manager's shim may exist and yet fail."""
    name = f"python{version}"
    for path in filter(None, (shutil.which(name), shutil.which(name, path="/usr/local/bin:/usr/bin"))):
        probe = subprocess.run([path, "-c", "import sys; print(sys.executable)"], capture_output=True, text=True)
        if probe.returncode == 0:
            return probe.stdout.strip()
    return pytest.skip(f"{name} is not installed")


@pytest.fixture(params=["3.14", "3.15"])
def version(request):
    return request.param


@pytest.fixture(params=["wheel", "git"])
def run_command(request, version, tmp_path):
    """Yield a function that runs the `unsmear` command of a new environment."""
    run = partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True)
    run([find_interpreter(version), "-m", "venv", "environment"], check=True)
    requirement = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run([sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT], check=True)
        (requirement,) = tmp_path.glob("unsmear-*.whl")
    installation = run(["environment/bin/pip", "install", "--no-compile", "--only-binary", "h5py", requirement])
    assert installation.returncode == 0, installation.stderr
    yield lambda *arguments: run(["environment/bin/unsmear", *arguments])
    shutil.rmtree(tmp_path / "environment")


def test_installed_command_equalizes_a_capture_and_reads_hdf5_or_names_h5py(run_command, version, tmp_path):
    capture = get_capture_path("pon-pam4.mat")
    assert run_command("demo").returncode == 0

    options = ["--reference", f"{capture}:txSymbols", "--sps", "2", "--train", "10000", "--json"]
    equalization = run_command("equalize", f"{capture}:rxSamples", *options)
    assert equalization.returncode == 0, equalization.stderr
    assert json.loads(equalization.stdout)["ber"] <= 1.6e-3

    with h5py.File(tmp_path / "capture.h5", "w") as file:
        file["rx"] = [0.0, 1.0, 2.0]
    listing = run_command("info", "capture.h5")
    if version == H5PY_VERSION:
        assert listing.returncode == 0, listing.stderr
    else:
        (message,) = listing.stderr.splitlines()
        assert listing.returncode == 2
        assert "h5py" in message
        assert f"Python {H5PY_VERSION}" in message
