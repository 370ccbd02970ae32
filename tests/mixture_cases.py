"""The links on which the finite normal mixture (FNM) and its equalizer are tested."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

import unsmear as us
from unsmear.channels import NMP, FIRChannel

CASES = {
    "bpsk": (NMP("bpsk", snr_db=8), 1),
    "bpsk-d3": (NMP("bpsk", snr_db=8), 3),
    "pam4-d2": (FIRChannel("pam4", [1, 0.4], polynomial=(1, 0.1), snr_db=14), 2),
    "qpsk-d2": (FIRChannel("qpsk", [0.8 - 0.6j, 0.4j], snr_db=9), 2),
}
parametrize_cases = pytest.mark.parametrize(
    ("link", "create_mixture"),
    [
        pytest.param(link, partial(us.FiniteNormalMixture, link.constellation, link.memory, dimension), id=name)
        for name, (link, dimension) in CASES.items()
    ],
)


def compute_log_density(vectors, means, variance):
    """Evaluate equation (3), with a complex sample as two real ones."""
    return stats.norm.logpdf(np.ascontiguousarray(vectors - means).view(float), 0, np.sqrt(variance)).sum(axis=-1)
