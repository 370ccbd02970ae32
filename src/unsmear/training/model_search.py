"""Model selection for the trellis equalizer: orders by PPL, then shortening and ISI cancellation by log-loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.threads import map_in_threads
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.models.channel_model import ChannelModel
from unsmear.models.channel_response import estimate_noise
from unsmear.models.least_squares import NestedFit, compute_gram
from unsmear.models.mixture.shrinkage import fit_mixture
from unsmear.models.patterns import PatternTable, get_memory_limit
from unsmear.models.regressors import MAX_DEGREE, Filter
from unsmear.models.replay import replay_if_predictable
from unsmear.models.shortening import ShorteningFilterSearch
from unsmear.models.training_set import MIN_TRAINING_SYMBOLS, TrainingSet
from unsmear.stream.buffer import StreamBuffer
from unsmear.training.cancellation_search import fit_two_pass_detectors
from unsmear.training.cross_validation import select_calibrated_detector

_MAX_SEARCH_SYMBOLS = 2**15  # Symbols used for order selection. Bounds its run time.
_SYMBOLS_PER_MEMORY = 12  # Training symbols required per symbol of memory, to limit overfitting.


def search_detector(training: TrainingSet, memory: int | None, shorten: bool, cancel: bool = True) -> BcjrDetector:
    """Return the best calibrated detector for `training`. `memory=None` selects the memory.

    `shorten` allows a channel-shortening filter and, with `cancel`, a second pass with ISI cancellation.
    """
    training = replay_if_predictable(training)
    memories = get_memory_range(training, memory)
    if not shorten:
        return select_calibrated_detector([BcjrDetector(fit_unfiltered_model(training, memories))], training)

    # Cross-validation requires the noise estimate, so compute it concurrently.
    tasks: list[Callable[[], Any]] = [
        partial(ShorteningFilterSearch, training, memories),
        partial(estimate_noise, training),
    ]
    filter_search, _ = map_in_threads(call, tasks, training.is_large)

    def fit_shortened_model(max_degree: int) -> ChannelModel:
        fit = filter_search.select_filter(max_degree)
        return _fit_channel_model(training, fit.filter.advance_output(fit.memory), fit.memory)

    # Volterra terms can lower the MSE and still raise the error rate, so the linear filter is also a candidate.
    tasks = [partial(fit_shortened_model, MAX_DEGREE), partial(fit_shortened_model, 1)]
    if training.sps <= 2:  # At higher rates the noise is never white, and a filter always performs better.
        tasks.append(partial(fit_unfiltered_model, training, memories))
    nonlinear, linear, *unfiltered = map_in_threads(call, tasks, training.is_large)
    candidates = [*unfiltered, linear, *([nonlinear] if nonlinear.filter.features.has_products else [])]
    first_pass = select_calibrated_detector([BcjrDetector(model) for model in candidates], training)
    two_pass = fit_two_pass_detectors(training, first_pass, memories) if cancel else []
    return (
        select_calibrated_detector([replace(first_pass, llr_scale=1.0), *two_pass], training)
        if two_pass
        else first_pass
    )


def get_memory_range(training: TrainingSet, memory: int | None) -> range:
    """Return only `memory` or, if it is None, every memory that the state limit and `training` can support."""
    max_memory = memory
    if max_memory is None:
        limit = get_memory_limit(len(training.constellation), automatic=True)
        max_memory = min(limit, training.symbol_count // _SYMBOLS_PER_MEMORY)
        while (
            max_memory and training.compute_usable_mask(max_memory, max_memory, 0, 0).sum() < training.symbol_count / 2
        ):
            max_memory -= 1
    if (
        training.compute_usable_mask(max_memory, max_memory, training.sps, training.sps).sum()
        < MIN_TRAINING_SYMBOLS / 2
    ):
        raise InputError(f"too few consecutive symbols to train a model with memory={max_memory}")
    return range(memory or 0, max_memory + 1)


def _fit_channel_model(
    training: TrainingSet, rx_filter: Filter, memory: int, mask: Array | None = None
) -> ChannelModel:
    """Fit a mixture to the outputs of `rx_filter` at the trellis steps in `mask` (default: all complete steps)."""
    modulation_order = len(training.constellation)
    outputs, patterns = training.compute_steps(rx_filter, memory)
    if mask is not None:
        patterns = np.where(StreamBuffer(mask).read(0, len(patterns)), patterns, UNKNOWN_SYMBOL)
    table = PatternTable.from_observations(outputs, patterns, modulation_order ** (memory + 1))
    return ChannelModel(rx_filter, table, fit_mixture(table, training.constellation), modulation_order)


def fit_unfiltered_model(training: TrainingSet, memories: range) -> ChannelModel:
    """Return the mixture model of the raw samples, for the window of symbols with the highest PPL.

    Each candidate window contains the cursor, and all are scored on the same samples.
    """
    sps, max_memory, identity = training.sps, memories[-1], training.identity_filter
    mask = training.compute_usable_mask(max_memory, max_memory, sps // 2, (sps - 1) // 2)
    mask &= np.cumsum(mask) <= _MAX_SEARCH_SYMBOLS
    subset = training.truncate_labels(int(np.flatnonzero(mask)[-1]) + max_memory + 1)
    cumulative = np.cumsum([0, *_estimate_tap_powers(subset, identity, mask[: len(subset.labels)], max_memory)])

    # A window is (delay, memory), where the delay is the number of its symbols that precede the cursor.
    scores: dict[tuple[int, int], float] = {}
    best_delay: int | None = None
    for memory in memories:
        # Try the window with the most linear energy and, for nonlinear ISI, both extensions of the previous best.
        energy = cumulative[max_memory + 1 : max_memory + memory + 2] - cumulative[max_memory - memory : max_memory + 1]
        delays = {memory - int(energy.argmax())}
        delays |= set() if best_delay is None else {best_delay, best_delay + 1}
        for delay in sorted(delays):
            scores[delay, memory] = _fit_channel_model(
                subset, identity.advance_output(delay), memory, mask[delay:]
            ).mixture.ppl
        best_delay = max(sorted(delays), key=lambda delay: scores[delay, memory])
    delay, memory = max(scores, key=scores.__getitem__)
    return _fit_channel_model(training, identity.advance_output(delay), memory)


def _estimate_tap_powers(training: TrainingSet, rx_filter: Filter, mask: Array, half_span: int) -> Array:
    """Return the power of the linear channel's tap for each symbol within `half_span` of the cursor, oldest first."""
    positions = np.flatnonzero(mask)
    tx_symbols = training.tx_symbols[positions[:, None] + np.arange(-half_span, half_span + 1)]
    gram = compute_gram(
        np.column_stack([np.ones(len(positions)), tx_symbols, training.compute_steps(rx_filter, 0)[0][positions]])
    )
    inputs = range(2 * half_span + 2)
    responses = [NestedFit(gram, inputs, target).solve_weights()[1:] for target in range(len(inputs), len(gram))]
    powers: Array = (np.abs(responses) ** 2).sum(axis=0)
    return powers
