"""Symbols drawn from their posterior, which train a model as the transmitted ones would: stochastic EM.

Decisions fit the samples better than the transmitted symbols do, so a model fitted to them underestimates the noise.
"""

import numpy as np
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.core.threads import limit_fit_threads
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.metrics.counting import estimate_ser
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import compute_chance_ser
from unsmear.training.blind_em import run_stochastic_em
from unsmear.training.preparation import estimate_scale_and_cfo, prepare_training

_NEGLIGIBLE_ERROR_PROBABILITY = 5e-4  # Labels this reliable change no fit.
_MIN_RESTART_LENGTH = 2048  # Symbols. Blind EM on fewer seldom beats a linear filter, and each burst would pay for it.
_MIN_AGREEMENT = 0.2  # Of the range above chance, between two sets of labels. Even a closed eye gives more.
_MIN_IMPROVEMENT = 0.9  # A restart that leaves more of the expected errors than this is no better.


def draw_symbols(posterior: Array, generator: np.random.Generator) -> Array:
    """Return one index drawn from each row of the (n, M) `posterior`."""
    exceeded = np.cumsum(posterior[:, :-1], axis=1) < generator.random((len(posterior), 1))
    return np.asarray(exceeded.sum(axis=1), np.int32)


def refine_symbols(
    constellation: Constellation,
    sps: int,
    samples: Array,
    symbol_indices: Array,
    is_drawn: Array,
    error_probability: float,
    is_closed_eye: bool,
    threads: int | None,
) -> Array:
    """Return `symbol_indices` with those that are `is_drawn` redrawn from ever better trellis models.

    `error_probability` is that of the posterior from which they were drawn: a linear filter's.
    """
    if not is_drawn.any() or error_probability < _NEGLIGIBLE_ERROR_PROBABILITY:
        return symbol_indices
    with limit_fit_threads(threads):
        # Labels from a linear filter hold stochastic EM near that filter, so EM is first run from other starts.
        if is_closed_eye or np.count_nonzero(is_drawn) >= _MIN_RESTART_LENGTH:
            restarted = _restart_blind(constellation, sps, samples, symbol_indices, error_probability)
            if restarted is not None:
                return np.where(is_drawn, restarted, symbol_indices)
        scale = estimate_scale_and_cfo(constellation, sps, samples, symbol_indices)
        return run_stochastic_em(constellation, sps, samples, scale, symbol_indices, is_drawn, error_probability)[0]


def _restart_blind(
    constellation: Constellation, sps: int, samples: Array, symbol_indices: Array, error_probability: float
) -> Array | None:
    """Return blind EM's labels with the delay and rotation of `symbol_indices`, or None if they are no better."""
    try:
        training = prepare_training(constellation, sps, samples, None, normalize=True)[0]
    except NoLockError, InputError:
        return None
    assert training.posterior is not None
    if estimate_ser(training.posterior) > _MIN_IMPROVEMENT * error_probability:
        return None
    points, count = constellation.points, len(symbol_indices)
    drawn = constellation.nearest(training.tx_symbols)[:count]
    drawn = np.pad(drawn, (count - len(drawn), 0))  # EM skips leading silence.
    known_points = np.where(symbol_indices == UNKNOWN_SYMBOL, 0, points[symbol_indices])
    lag = int(np.abs(fft.ifft(fft.fft(known_points) * fft.fft(points[drawn]).conj())).argmax())
    drawn = np.roll(drawn, lag)
    rotation = max(constellation.symmetries, key=lambda turn: np.vdot(points[drawn] * turn, known_points).real)
    aligned = constellation.compute_permutation(rotation)[drawn]
    agreement, chance = (
        np.mean((aligned == symbol_indices)[symbol_indices != UNKNOWN_SYMBOL]),
        1 - compute_chance_ser(constellation),
    )
    return aligned if agreement > chance + _MIN_AGREEMENT * (1 - chance) else None
