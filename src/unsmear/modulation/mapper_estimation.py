"""Estimation of the transmitter's mapper: which point it sent for each value of the reference.

The model is rx[n] = exp(jθ[n]) Σ h[k] points[permutation[values[n - k]]] + noise, at one sample per symbol. Each
permutation is scored by its least-squares residual, and charged the nats that describe it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import uniform_filter1d

from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.mappers import MAPPINGS

MIN_LOG_LIKELIHOOD_RATIO = 15.0  # Nats by which another hypothesis must win: noise does so about once in 3 million.
LEARNED_DESCRIPTION = "was sent with a mapping that was learned from the training symbols"
CHANNEL_HALF_SPAN = 6  # Symbols on each side of the cursor.
_SYMBOLS_PER_LAG = 16  # Symbols per lag of that half span: about 8 equations per tap.
_PHASE_WINDOW = 129  # Symbols over which the carrier phase is averaged: a loss of under 0.1 dB.
_ZERO_PADDING_FACTOR = 4  # FFT bins per symbol in a CFO search. The phase average removes the remaining offset.
_MIN_COHERENT_LENGTH = 256  # Symbols for the CFO search with unknown points: few enough that phase noise is small.
_SYMBOLS_PER_VALUE = 4  # For that search at a high order, so that most values occur more than once.
_ITERATION_COUNT = 6  # Of alternating least squares. Nearly independent symbols converge in two or three.
_ROTATION_COUNT = 128  # Per symmetry sector. Half a step moves a corner of 1024-QAM by 0.13 of the spacing.
_MAX_ROTATION_MEANS = 64  # The most frequent values' means, from which the rotation is found.
_AMPLIFIER_TERM_COUNT = 3  # Odd orders 1, 3 and 5, which give each ring of 32-APSK its own gain.
_MIN_MISFIT_RATIO = 4  # Other distortion moves the means off the points, and no permutation removes 3/4 of that.
_MIN_MSE = 1e-9  # Of the power. Smaller residuals are rounding, and compare as equal.


@dataclass(frozen=True)
class MapperEstimate:
    """The reference value v is sent as the point `permutation`[v]. `description` is None if that is the point v.

    `evidence` is the log-likelihood ratio against noise, less the cost of the permutation. `is_words` is whether the
    values are the integers that a standard mapper takes. `unknown_count` values did not occur, so their points are
    guesses.
    """

    permutation: Array
    description: str | None = None
    is_words: bool = False
    unknown_count: int = 0
    is_conjugated: bool = False
    evidence: float = 0.0
    mse: float = 1.0


def list_standard_mappers(constellation: Constellation, is_bits: bool) -> list[MapperEstimate]:
    """Return the distinct readings of a reference as the input of one of `MAPPINGS`: as its integers, or its bits."""
    order = len(constellation)
    if order != 1 << constellation.bits_per_symbol:
        return []
    tables = {name: np.argsort(codes) for name in MAPPINGS if (codes := constellation.find_codes(name)) is not None}
    as_words = [
        MapperEstimate(table, f"holds the {name} mapping's words in place of indices", is_words=True)
        for name, table in tables.items()
    ]
    as_bits = [
        MapperEstimate(table[constellation.codes], f"was sent with the {name} mapping")
        for name, table in tables.items()
    ]
    distinct = {tuple(range(order)): MapperEstimate(np.arange(order))}
    for mapper in as_bits if is_bits else as_words + as_bits:
        distinct.setdefault(tuple(mapper.permutation.tolist()), mapper)
    return list(distinct.values())[1:]


def estimate_mapper(
    rx_samples: Array, values: Array, constellation: Constellation, is_bits: bool, period: int
) -> MapperEstimate:
    """Return the likeliest mapper from the reference's `values` to `rx_samples`, each at its symbol's main tap.

    The reference as given is preferred, and then a standard mapper, unless the evidence against them is significant.
    `period` is the reference's length: a repetition repeats the model's errors too, and so adds no evidence.
    """
    rx_samples = (rx_samples - rx_samples.mean()).astype(complex if np.iscomplexobj(rx_samples) else float)
    points, order = constellation.points, len(constellation)
    half_span = min(CHANNEL_HALF_SPAN, min(len(values), period) // _SYMBOLS_PER_LAG)
    if not (rms := rx_samples[half_span : len(values) - half_span].std()):
        return MapperEstimate(np.arange(order))
    rx_samples /= rms
    degrees_of_freedom = max(min(len(values) - 2 * half_span, period) - 2 * half_span - 2, 1)
    weight = degrees_of_freedom * (1 if np.iscomplexobj(rx_samples) else 0.5)

    def score_mapper(mapper: MapperEstimate, cost: float) -> MapperEstimate:
        tx_symbols = points[mapper.permutation[values]]
        variants = (tx_symbols, tx_symbols.conj())[: 1 + constellation.is_complex]
        errors = [_fit_channel(_remove_carrier(rx_samples, each), each, half_span)[2] for each in variants]
        mse, is_conjugated = min(errors), errors[0] > errors[-1]
        return replace(mapper, is_conjugated=is_conjugated, evidence=-weight * math.log(mse) - cost, mse=mse)

    best = score_mapper(MapperEstimate(np.arange(order)), 0.0)
    if order == 2:  # The other permutation is the channel's sign.
        return best
    counts = np.bincount(values, minlength=order)
    means, min_mse = _estimate_means(rx_samples, values, counts, half_span)
    if -weight * math.log(min_mse) < best.evidence + MIN_LOG_LIKELIHOOD_RATIO:
        return best
    given_evidence = best.evidence
    for mapper in list_standard_mappers(constellation, is_bits):
        scored = score_mapper(mapper, MIN_LOG_LIKELIHOOD_RATIO)
        # Mappers that differ by a symmetry tie up to rounding, and the first is kept.
        best = scored if scored.evidence > best.evidence + (best.evidence > given_evidence) else best
    unknown_count = int(np.count_nonzero(counts == 0))
    cost = 2 * MIN_LOG_LIKELIHOOD_RATIO + math.lgamma(order + 1) - math.lgamma(unknown_count + 1)
    unknown_count *= unknown_count > 1  # A single one takes the only point that is left.
    # An amplifier also moves the means, and may rotate a ring of APSK by a whole step.
    distortion_misfit = _measure_misfit(means, counts, points[best.permutation], _AMPLIFIER_TERM_COUNT)
    for permutation in _iter_assignments(means, counts, constellation):
        if _MIN_MISFIT_RATIO * _measure_misfit(means, counts, points[permutation], 1) < distortion_misfit:
            scored = score_mapper(MapperEstimate(permutation, LEARNED_DESCRIPTION, unknown_count=unknown_count), cost)
            best = scored if scored.evidence > best.evidence + 1 else best
    return best


def _measure_misfit(means: Array, counts: Array, points: Array, term_count: int) -> float:
    """Return the squared error of `means` as `points` or their conjugates, with an offset and a gain.

    For complex points, the gain is a polynomial in their power with `term_count` terms: AM/AM and AM/PM distortion.
    """
    is_complex, weights = np.iscomplexobj(points), np.sqrt(counts)
    terms = [points * np.abs(points) ** (2 * power) for power in range(term_count if is_complex else 1)]
    design = weights[:, None] * np.column_stack([*terms, np.ones(len(points))])
    targets = weights[:, None] * np.column_stack([means, means.conj()])
    return float((np.abs(targets - design @ np.linalg.lstsq(design, targets)[0]) ** 2).sum(axis=0).min())


def subtract_channel_output(rx_samples: Array, tx_symbols: Array, max_half_span: int) -> Array:
    """Return the residual of a least-squares channel from `tx_symbols` to `rx_samples`."""
    return _fit_channel(rx_samples, tx_symbols, min(max_half_span, len(tx_symbols) // _SYMBOLS_PER_LAG))[1]


def _fit_channel(rx_samples: Array, tx_symbols: Array, half_span: int) -> tuple[Array, Array, float]:
    """Return the least-squares taps, last lag first; the residual, zero at the ends; and its unbiased power."""
    windows = sliding_window_view(tx_symbols, 2 * half_span + 1)
    design, targets = np.column_stack([windows, np.ones(len(windows))]), rx_samples[half_span:][: len(windows)]
    gram = design.conj().T @ design
    taps = np.linalg.solve(gram + _MIN_MSE * len(design) * np.eye(len(gram)), design.conj().T @ targets)
    residual = targets - design @ taps
    mse = float(np.vdot(residual, residual).real) / max(len(design) - len(gram), 1)
    return taps[:-1], np.pad(residual, half_span), mse + _MIN_MSE


def _remove_carrier(rx_samples: Array, tx_symbols: Array) -> Array:
    """Return `rx_samples` without the CFO and the phase noise that they have relative to `tx_symbols`."""
    if not np.iscomplexobj(rx_samples):
        return rx_samples
    products = rx_samples * np.conj(tx_symbols - tx_symbols.mean())
    tone = _find_tone(products[None], len(products))
    phases = np.angle(uniform_filter1d(products * tone.conj(), _PHASE_WINDOW, mode="constant"))
    return np.asarray(rx_samples * np.conj(tone * np.exp(1j * phases)))


def _find_tone(rows: Array, length: int) -> Array:
    """Return `length` values of the unit tone at the peak of the summed periodograms of `rows`."""
    fft_size = fft.next_fast_len(_ZERO_PADDING_FACTOR * max(rows.shape[1], _MIN_COHERENT_LENGTH))
    peak = (np.abs(fft.fft(rows.astype(np.complex64), fft_size)) ** 2).sum(axis=0).argmax()
    return np.asarray(np.exp(2j * np.pi * peak / fft_size * np.arange(length)))


def _average_by_value(samples: Array, values: Array, counts: Array) -> Array:
    sums = np.zeros(len(counts), samples.dtype)
    np.add.at(sums, values, samples)
    return np.asarray(sums / np.maximum(counts, 1))


def _estimate_means(rx_samples: Array, values: Array, counts: Array, half_span: int) -> tuple[Array, float]:
    """Return each value's point up to a common gain and offset, unconstrained; and the residual's power."""
    length = min(len(values), max(_MIN_COHERENT_LENGTH, _SYMBOLS_PER_VALUE * len(counts)))
    initial_samples, initial_values = rx_samples[:length], values[:length]
    initial_counts = np.bincount(initial_values, minlength=len(counts))
    if np.iscomplexobj(rx_samples):  # At the true CFO, the samples of each value add coherently.
        is_value = initial_values == np.flatnonzero(initial_counts > 1)[:, None]
        rows = is_value * initial_samples / np.sqrt(is_value.sum(axis=1, keepdims=True))
        initial_samples = initial_samples * _find_tone(rows, length).conj()
    means = _average_by_value(initial_samples, initial_values, initial_counts)
    for _ in range(_ITERATION_COUNT):
        taps, residual, mse = _fit_channel(_remove_carrier(rx_samples, means[values]), means[values], half_span)
        gradient = np.convolve(residual, taps.conj(), "same") / (np.vdot(taps, taps).real + _MIN_MSE)
        means = means + _average_by_value(gradient, values, counts)
    return means, mse


def _iter_assignments(means: Array, counts: Array, constellation: Constellation) -> Iterator[Array]:
    """Yield the permutation whose points best fit `means`, at the least rotation; then that for their conjugates."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and a correct reference does not need it.

    points, is_seen = constellation.points, counts > 0
    means = (means - means[is_seen].mean()) * points.std() / (means[is_seen].std() + _MIN_MSE)
    frequent = np.argsort(-counts)[: min(_MAX_ROTATION_MEANS, is_seen.sum())]
    angles = 2 * np.pi / len(constellation.symmetries) * (np.arange(_ROTATION_COUNT) / _ROTATION_COUNT - 0.5)
    signs = np.array([1, -1])[: 2 // len(constellation.symmetries)] if not np.iscomplexobj(means) else None
    rotations = np.exp(1j * angles) if signs is None else signs
    for variant in (means, means.conj())[: 1 + constellation.is_complex]:
        rotated = rotations[:, None] * variant[frequent] + points.mean()
        misfits = np.abs(rotated - points[constellation.nearest(rotated)]) ** 2 @ counts[frequent]
        estimates = rotations[misfits.argmin()] * variant + points.mean()
        for _ in range(2):  # The second pass corrects the gain and offset, which rare and unseen values have biased.
            permutation = linear_sum_assignment(counts[:, None] * np.abs(estimates[:, None] - points) ** 2)[1]
            design = np.sqrt(counts)[:, None] * np.column_stack([points[permutation], np.ones(len(points))])
            gain, offset = np.linalg.lstsq(design, np.sqrt(counts) * estimates)[0]
            estimates = (estimates - offset) / (gain or 1)
        yield permutation
