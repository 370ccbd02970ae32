"""PRBS synchronization by LFSR state recovery, for periods that are too long for a correlation search.

The LFSR's polynomial is a parity check on the bits, and so is each of its repeated squares. The PRBS is therefore a
code of very low rate: belief propagation decodes it from unreliable decisions, and 31 correct bits give the offset.
"""

from collections.abc import Iterator

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.correlation import compute_detection_threshold
from unsmear.dsp.numerics import EPSILON
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.line_codes import LineCode
from unsmear.modulation.posteriors import PosteriorBuffer
from unsmear.modulation.prbs import Lfsr, PrbsPattern
from unsmear.sync.acquisition_filter import compute_soft_decisions

_ITERATION_COUNT = 12  # Of belief propagation. Trades decoding at low SNR against time.
_MAX_DECODING_ATTEMPTS = 6  # Hypotheses decoded, best parity score first. Bounds the time.
_MIN_PARITY_SCORE = 4  # Standard deviations. A hypothesis with less is indistinguishable from random bits.
_FALSE_ALARM_PROBABILITY = 1e-3  # Of a wrong state. The correlation search verifies each candidate afterward.
_MAX_CHANNEL_CONFIDENCE = 0.9  # Scales the soft bits, so that the checks can overrule any decision.
_MAX_MESSAGE_CONFIDENCE = 0.999  # Keeps arctanh finite.
_MAX_SQUARINGS = 32  # Of the polynomial: more than any block length permits.


def find_prbs_offsets(
    pattern: PrbsPattern, outputs: Array, constellation: Constellation, line_code: LineCode | None
) -> Iterator[int]:
    """Yield candidates for the index in `pattern` of the symbol at `outputs[0]`. `outputs` may have ISI and rotation.

    An XOR of shifts of a PRBS is the same PRBS at another offset, so a candidate may be such a false offset.
    """
    outputs = (outputs - outputs.mean()) / (outputs.std() + EPSILON) * constellation.points.std()
    outputs += constellation.points.mean()
    lfsr, bits_per_symbol, hypotheses = pattern.lfsr, 1 if pattern.lane_offsets else constellation.bits_per_symbol, []
    noise_variance = constellation.spacing**2 / (2 if constellation.is_complex else 4)  # Spacing / 2 rms per axis.
    for variant in (outputs, outputs.conj())[: 1 + constellation.is_complex]:
        for rotation in constellation.symmetries:
            detection = compute_soft_decisions(variant * rotation, constellation, noise_variance)
            detection = line_code.decode_detection(detection, None) if line_code else detection
            soft_bits = np.tanh(
                PosteriorBuffer.from_posterior(detection.posterior).compute_llrs(pattern.constellation) / 2
            )
            soft_bits = soft_bits[:, :1] if pattern.lane_offsets else soft_bits
            # The MSB is the most robust to a closed eye, and a PRBS decimated by 2 satisfies the same recurrence.
            for bits in (soft_bits, soft_bits * (np.arange(bits_per_symbol) == 0))[: 1 + (bits_per_symbol > 1)]:
                hypotheses += [bits.ravel(), -bits.ravel()]
    scores = np.array([_compute_parity_score(hypothesis, lfsr) for hypothesis in hypotheses])
    ranking = np.argsort(-scores)[:_MAX_DECODING_ATTEMPTS]
    threshold = compute_detection_threshold(lfsr.period, _FALSE_ALARM_PROBABILITY)
    for soft_bits in (hypotheses[index] for index in ranking if scores[index] > _MIN_PARITY_SCORE):
        state = _solve_initial_state(_propagate_beliefs(soft_bits, lfsr), lfsr)
        signs = 1 - 2.0 * Lfsr(lfsr.lags, state).generate_bits(0, len(soft_bits))
        if state and signs @ soft_bits > np.sqrt(threshold * (soft_bits @ soft_bits)):
            yield lfsr.find_position(state) * pow(bits_per_symbol, -1, lfsr.period) % lfsr.period


def _list_parity_checks(bit_count: int, lfsr: Lfsr) -> list[list[slice]]:
    """Return, for each repeated square of the polynomial that fits in `bit_count`, the slices that XOR to zero."""
    strides = [1 << exponent for exponent in range(_MAX_SQUARINGS) if lfsr.degree << exponent < bit_count]
    return [
        [slice((lfsr.degree - lag) * stride, bit_count - lag * stride) for lag in (0, *lfsr.lags)] for stride in strides
    ]


def _compute_parity_score(soft_bits: Array, lfsr: Lfsr) -> float:
    """Return the z-score of the parity checks against random bits. `soft_bits` is P(0) - P(1) for each bit."""
    checks = _list_parity_checks(len(soft_bits), lfsr)
    terms = [np.prod([soft_bits[part] for part in check], axis=0) for check in checks]
    return float(sum(term.sum() for term in terms) / np.sqrt(sum(term @ term for term in terms) + EPSILON))


def _propagate_beliefs(soft_bits: Array, lfsr: Lfsr) -> Array:
    """Return each bit's LLR after layered sum-product decoding of the parity checks."""
    checks = _list_parity_checks(len(soft_bits), lfsr)
    llr: Array = 2 * np.arctanh(_MAX_CHANNEL_CONFIDENCE * soft_bits)
    messages: list[Array | float] = [0.0] * len(checks)
    for _ in range(_ITERATION_COUNT):
        for index, check in enumerate(checks):
            incoming = np.tanh((np.array([llr[part] for part in check]) - messages[index]) / 2)
            extrinsic = np.array([np.delete(incoming, edge, axis=0).prod(axis=0) for edge in range(len(check))])
            outgoing = 2 * np.arctanh(_MAX_MESSAGE_CONFIDENCE * extrinsic)
            for part, change in zip(check, outgoing - messages[index], strict=True):
                llr[part] += change
            messages[index] = outgoing
    return llr


def _solve_initial_state(llr: Array, lfsr: Lfsr) -> int:
    """Return the LFSR state that generates the most reliable independent bits, by Gaussian elimination over GF(2)."""
    masks = lfsr.compute_masks(len(llr))
    rows: dict[int, int] = {}  # By bit length: a mask of state bits, with their parity appended as the LSB.
    for position in np.argsort(-np.abs(llr)).tolist():
        row = int(masks[position]) << 1 | int(llr[position] < 0)
        while row > 1 and row.bit_length() in rows:
            row ^= rows[row.bit_length()]
        if row > 1:
            rows[row.bit_length()] = row
        if len(rows) == lfsr.degree:
            break
    state = 0
    for length, row in sorted(rows.items()):
        state |= (((row >> 1 & state).bit_count() ^ row) & 1) << length - 2
    return state
