"""The result of `us.equalize` is invariant to the capture's dtype, memory layout, gain and DC offset."""

import numpy as np
import pytest
from waveforms import generate_symbols, run_receiver, simulate_waveform

import unsmear as us

SYMBOL_COUNT = 5000  # Enough to train and score, and few enough for a fast test.

ECHOES = ((0, 1), (1, 0.4))  # Each path's (delay in symbols, gain).

# Modulation, samples per symbol, SNR in dB, and impairments.
LINKS = {
    "synchronous": ("pam4", 2, 19, {}),
    "resampled": ("pam4", 2.37, 19, {"ppm": 200}),
    "carrier": ("qpsk", 2, 11, {"carrier": 0.02}),
    "off center": ("qpsk", 5.3, 11, {"carrier": 0.9}),
}


def make_read_only_copy(values):
    values = values.copy()
    values.flags.writeable = False
    return values


CONVERSIONS = {
    "single": lambda x: x.astype(np.complex64 if np.iscomplexobj(x) else np.float32),
    "long double": lambda x: x.astype(np.clongdouble if np.iscomplexobj(x) else np.longdouble),
    "integers": lambda x: x if np.iscomplexobj(x) else x.astype(">i2"),
    "swapped bytes": lambda x: x.astype(x.dtype.newbyteorder()),
    "strided": lambda x: x.repeat(3)[::3],
    "backward": lambda x: x[::-1].copy()[::-1],
    "column": lambda x: x[:, None],
    "list": lambda x: x.tolist(),
}


@pytest.fixture(scope="module", params=LINKS)
def link(request):
    """Return read-only integer-valued samples, their `us.equalize` options, and the expected result."""
    modulation, sps, snr_db, impairments = LINKS[request.param]
    tx_symbols = make_read_only_copy(generate_symbols(modulation, SYMBOL_COUNT))
    samples = make_read_only_copy(
        np.round(2000 * simulate_waveform(modulation, tx_symbols, sps, snr_db, echoes=ECHOES, **impairments))
    )
    options = {"reference": tx_symbols, "modulation": modulation, "sps": sps}
    return samples, options, run_receiver(samples, "ffe", **options)


def assert_results_close(result, expected, llr_scale=1):
    assert (result.start, result.scored, result.sync["delay"]) == (
        expected.start,
        expected.scored,
        expected.sync["delay"],
    )
    is_saturated = np.abs(expected.llr) > 60  # These LLRs are clipped, so they do not scale.
    np.testing.assert_allclose(result.llr[~is_saturated] * llr_scale, expected.llr[~is_saturated], rtol=0.01, atol=0.02)


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_result_is_invariant_to_dtype_byte_order_and_layout(link, conversion):
    samples, options, expected = link
    convert = CONVERSIONS[conversion]
    result = run_receiver(convert(samples), "ffe", **{**options, "reference": convert(options["reference"])})
    assert_results_close(result, expected)


@pytest.mark.parametrize(("gain", "offset"), [(-1, 0), (1e-60, 0), (1e60, 0), (1e-3, 1e5), (-7, 3e3)])
def test_result_is_invariant_to_gain_polarity_and_offset(link, gain, offset):
    samples, options, expected = link
    result = run_receiver(gain * samples + offset, "ffe", **options)
    # LLR calibration adds seeded noise, which does not invert with the signal, so the scale differs slightly.
    llr_scale = np.quantile(np.abs(expected.llr), 0.2) / np.quantile(np.abs(result.llr), 0.2) if gain < 0 else 1
    assert llr_scale == pytest.approx(1, abs=0.05)
    assert_results_close(result, expected, llr_scale)
    assert (result.sync["inverted"] != expected.sync["inverted"]) == (gain < 0)


@pytest.mark.parametrize("gain", [1e-60, 1e60])
def test_model_transfers_across_input_scales(link, gain):
    samples, options, expected = link
    result = us.equalize(samples, model=run_receiver(gain * samples, "ffe", **options).model, **options)
    assert np.mean(result.symbols != expected.symbols) < 0.01


def test_input_arrays_are_neither_modified_nor_aliased(link):
    samples, options, expected = link
    caller_samples, tx_symbols = samples.copy(), options["reference"].astype(np.int32)
    result = run_receiver(caller_samples, "ffe", **{**options, "reference": tx_symbols})
    np.testing.assert_array_equal(caller_samples, samples)
    np.testing.assert_array_equal(tx_symbols, options["reference"])
    caller_samples[:], tx_symbols[:] = 0, 0  # LLRs and metrics are computed lazily, on first access.
    assert result.summary() == expected.summary()
    np.testing.assert_array_equal(result.llr, expected.llr)
