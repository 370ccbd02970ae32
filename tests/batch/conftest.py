import os

import numpy as np
import pytest
from batch_captures import CAPTURES

from unsmear.cli.main import main


@pytest.fixture
def run_batch_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("lab")
    for power, (rx_samples, tx_symbols) in CAPTURES.items():
        np.savez(f"lab/rop{power}dBm.npz", rx=rx_samples, tx=tx_symbols)

    def run_command(*args, workers=("--workers", "1")):
        status = main(["equalize", *args, *workers])
        return status, *capsys.readouterr()

    return run_command
