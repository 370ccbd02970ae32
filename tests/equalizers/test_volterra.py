import itertools

import numpy as np
import pytest
from helpers import run_stream
from reference_filters import RULES, build_tap_windows, run_reference_filter

import unsmear as us
from unsmear.channels import FIRChannel

REAL_LINK = FIRChannel("pam4", [0.15, 0.9, 0.3], snr_db=24)

COMPLEX_LINK = FIRChannel("qam16", [0.15j, 0.9 + 0.1j, -0.1 + 0.25j], snr_db=26)


@pytest.mark.parametrize("link", [REAL_LINK, COMPLEX_LINK], ids=["real", "complex"])
@pytest.mark.parametrize("rule", RULES)
def test_volterra_matches_the_reference_loop_on_its_product_terms(rule, link):
    samples, tx_symbols = link.simulate(700, seed=3)
    linear = build_tap_windows(samples, 1, 5, 2)
    y, pairs = linear[:, 1:4].T, list(itertools.combinations_with_replacement(range(3), 2))
    terms = [y[i] * y[j] for i, j in pairs]
    if link.constellation.is_complex:
        terms += [
            *y.conj(),
            *(a * b.conj() for a in y for b in y),
            *(y[i] * y[j] * c.conj() for i, j in pairs for c in y),
        ]
    else:
        terms += [a * b * c for a, b, c in itertools.combinations_with_replacement(y, 3)]
    rows, options = np.column_stack([linear, *terms, np.ones(700)]), {"step": 1e-3} if rule == "lms" else RULES[rule]
    equalizer = us.VolterraEqualizer(link.constellation, taps=(5, 3, 3), rule=rule, **options, normalize=False)
    expected = run_reference_filter(rows, tx_symbols, link.constellation.points, rule, 0, **options)
    np.testing.assert_allclose(run_stream(equalizer, samples, tx_symbols).equalized, expected, atol=2e-3)
