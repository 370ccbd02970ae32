"""Automatic model selection: each family's order by PPL, then the family by log-loss on the training set."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.threads import limit_fit_threads, map_in_threads
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.inputs import validate_training_block
from unsmear.equalizers.table import SizeSettings, create_equalizer
from unsmear.equalizers.trellis import TrellisEqualizer
from unsmear.models.patterns import get_memory_limit
from unsmear.models.replay import replay_if_predictable
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.stream.normalization import Normalization
from unsmear.training.cross_validation import (
    MIN_SCORED_SYMBOLS,
    Candidate,
    build_candidate,
    compute_scored_mask,
    evaluate_candidate,
    evaluate_with_noise_gain,
    select_lowest_loss,
)
from unsmear.training.preparation import prepare_training

FAMILIES = ("slicer", "ffe", "dfe", "volterra", "lre", "trellis")  # In order of preference at equal cost.
_MAX_COST_LIMIT = 10**12  # Multiplications per symbol: far above any model's cost.
_MAX_NOISE_GAIN = 3.0  # In amplitude. With 9.5 dB more noise and still no errors, a simpler equalizer suffices.
_POSTERIOR_FLOOR = 1e-29  # Smaller values are the kernels' floor, not probabilities.
_MAX_PARAMETER_RATIO = 0.5  # Parameters per training symbol, capped so that the overfitting correction is bounded.
_LOSS_OFFSET = 0.5  # Added to each total log-loss, so that ratios are defined on an error-free link.
_SIGNIFICANT_LOSS_RATIO = 1.15  # Ratio of log-losses that counts as a difference between families. Empirical.
_MAX_NETWORK_POINTS = 64  # Modulation order M. A network has M² weights or more, and would take minutes to train.
_MAX_LIMITED_TAPS = 128  # Taps of a cost-limited filter, which bounds the time to fit it.
_SYMBOLS_PER_TAP = 12  # Training symbols needed per tap, against overfitting.
_TAPS_PER_FEEDBACK_TAP = 4  # A cost-limited DFE spends a quarter of its taps on feedback. Empirical.
# Cost-limited sizes, largest first: Volterra (second order, third order, their multiplications); LRE (taps, hidden).
_VOLTERRA_SIZES = ((5, 3, 42), (3, 1, 12), (1, 1, 5), (1, 0, 2))
_NETWORK_SIZES = ((15, 16), (11, 8), (7, 8), (5, 4), (3, 4))
_MULTIPLICATIONS_PER_BRANCH = 5  # Per symbol, for BCJR on real samples: a lower bound on a trellis's cost.


@dataclass(frozen=True)
class FamilyCandidate:
    """A family at its best size. `relative_loss` is its validation log-loss divided by the lowest."""

    family: str
    equalizer: Equalizer[Any]
    relative_loss: float
    is_selected: bool

    def to_summary(self) -> dict[str, Any]:
        cost = self.equalizer.cost
        sizes = {"multiplications": cost.multiplications, "parameters": cost.parameters}
        return {"name": self.family, "loss": round(self.relative_loss, 3), **sizes, "chosen": self.is_selected}


def search_families(
    constellation: Constellation,
    sps: int,
    samples: ArrayLike,
    sent: ArrayLike | None,
    unlabelled: Array,
    *,
    has_more_samples: bool = False,
    max_cost: int | None = None,
    fit_all: bool = False,
    threads: int | None = None,
) -> list[FamilyCandidate]:
    """Return the families, fitted as by `Equalizer.fit`, in order of cost. Exactly one `is_selected`.

    They adapt if the link drifts within `unlabelled`, or if the stream `has_more_samples` after it that they cannot
    learn to predict. None exceeds
    `max_cost` multiplications per symbol. The LRE network is slow to train, so it is fitted only if it might be
    selected, or if `fit_all` is set.
    """
    cost_limit = validation.validate_optional_integer(max_cost, "max_cost", 1, _MAX_COST_LIMIT) or np.inf
    trellis = TrellisEqualizer(constellation, sps=sps, threads=threads)
    with limit_fit_threads(threads):
        block, symbol_indices = validate_training_block(constellation, sps, samples, sent)
        training, normalization = prepare_training(constellation, sps, block, symbol_indices, normalize=True)
        # The trellis makes the fewest errors, so its decisions on the payload train every family.
        refit = trellis.fit_with_payload(replay_if_predictable(training), normalization, unlabelled)
        candidates = _select_family(trellis, refit.training, normalization, cost_limit, fit_all)
    must_adapt = refit.has_drift or bool(normalization.frequency)
    for candidate in candidates:
        # Adaptive taps would learn to predict a pattern. A trellis adapts only its model of the channel.
        may_adapt = has_more_samples and (candidate.family == "trellis" or not training.is_predictable)
        candidate.equalizer.adapt, candidate.equalizer.threads = must_adapt or may_adapt, threads
    return candidates


def _select_family(
    trellis: TrellisEqualizer, training: TrainingSet, normalization: Normalization, cost_limit: float, fit_all: bool
) -> list[FamilyCandidate]:
    """Fit the families within `cost_limit`, and mark the one with the lowest validation loss."""

    def fit_family(family: str) -> Equalizer[Any] | None:
        if family == "trellis" and trellis.cost.multiplications <= cost_limit:
            return trellis
        return _fit_within_cost(family, training, normalization, cost_limit)

    fast_families = [family for family in reversed(FAMILIES) if family != "lre"]
    equalizers = {
        family: equalizer
        for family, equalizer in zip(fast_families, map_in_threads(fit_family, fast_families), strict=True)
        if equalizer
    }
    if not equalizers:
        raise InputError(f"max_cost={cost_limit} is less than the cost of a slicer on these samples")

    def sort_by_cost() -> list[str]:
        return sorted(equalizers, key=lambda name: (equalizers[name].cost.multiplications, FAMILIES.index(name)))

    # With too few symbols for validation, select the most expensive model that PPL accepted.
    if compute_scored_mask(training).sum() < MIN_SCORED_SYMBOLS:
        if fit_all and (network := fit_family("lre")):
            equalizers["lre"] = network
        return [FamilyCandidate(name, equalizers[name], 1.0, name == sort_by_cost()[-1]) for name in sort_by_cost()]
    evaluations, noise_gain = evaluate_with_noise_gain(
        [_create_candidate(equalizers[name], training) for name in sort_by_cost()], training, 1.0, _MAX_NOISE_GAIN
    )
    losses = {
        name: evaluation.compute_losses(evaluation.estimate_llr_scale())
        for name, evaluation in zip(sort_by_cost(), evaluations, strict=True)
    }
    if (fit_all or _should_fit_network(_normalize_losses(losses), training.constellation)) and (
        network := fit_family("lre")
    ):
        network_evaluation = evaluate_candidate(_create_candidate(network, training), training, noise_gain)
        equalizers["lre"], losses["lre"] = (
            network,
            network_evaluation.compute_losses(network_evaluation.estimate_llr_scale()),
        )
    names, relative_losses = sort_by_cost(), _normalize_losses(losses)
    # A stream's first symbol may be undetectable. A DFE propagates that error, which validation does not measure.
    preferred = sorted(names, key=lambda name: name == "dfe")
    best = preferred[select_lowest_loss([losses[name] for name in preferred], noise_gain)]
    return [FamilyCandidate(name, equalizers[name], relative_losses[name], name == best) for name in names]


def _create_candidate(equalizer: Equalizer[Any], training: TrainingSet) -> Candidate:
    """Return the fitted `equalizer` in the form that cross-validation on its `training` compares."""
    if isinstance(equalizer, TrellisEqualizer):
        return build_candidate(equalizer.detector, training)

    def compute_posterior(samples: Array, noise_gain: float) -> Array:
        frozen = copy.deepcopy(equalizer)
        frozen._scale, frozen.adapt = Normalization(), False  # The training samples are already normalized.
        posterior = Detection.join([frozen.process(samples), frozen.flush()]).posterior
        return np.where(posterior > _POSTERIOR_FLOOR, posterior ** np.float32(noise_gain**-2), 0)

    return Candidate(
        compute_posterior, min(equalizer.describe()["parameters"] / training.symbol_count, _MAX_PARAMETER_RATIO)
    )


def _normalize_losses(losses: dict[str, Array]) -> dict[str, float]:
    """Return each family's total loss divided by the lowest."""
    totals = {name: float(loss.sum()) + _LOSS_OFFSET for name, loss in losses.items()}
    return {name: total / min(totals.values()) for name, total in totals.items()}


def _should_fit_network(losses: dict[str, float], constellation: Constellation) -> bool:
    """Return whether Volterra terms reduce the loss clearly, and sequence detection not much further."""
    if len(constellation) > _MAX_NETWORK_POINTS:
        return False
    volterra_loss = losses.get("volterra", np.inf)
    outperforms_ffe = volterra_loss * _SIGNIFICANT_LOSS_RATIO < losses.get("ffe", 0)
    return outperforms_ffe and volterra_loss < _SIGNIFICANT_LOSS_RATIO * losses.get("trellis", np.inf)


def _fit_within_cost(
    family: str, training: TrainingSet, normalization: Normalization, cost_limit: float
) -> Equalizer[Any] | None:
    """Return the `family` fitted at the first size that is within `cost_limit`, or None if there is none."""
    for settings in _generate_sizes(family, training, cost_limit):
        equalizer = create_equalizer(family, training.constellation, training.sps, 1, settings)
        try:
            equalizer.fit_training_set(training, normalization)
        except InputError:  # Too few symbols for this size.
            continue
        if equalizer.cost.multiplications <= cost_limit:
            return equalizer
    return None


def _generate_sizes(family: str, training: TrainingSet, cost_limit: float) -> Iterator[SizeSettings]:
    """Yield the automatic settings, then decreasing sizes that may be within `cost_limit`."""
    if family != "trellis":
        yield SizeSettings()
    modulation_order = len(training.constellation)
    cost_per_tap = 4 if training.constellation.is_complex else 1 + np.iscomplexobj(training.samples)
    taps = int(min(cost_limit // cost_per_tap, training.symbol_count // _SYMBOLS_PER_TAP, _MAX_LIMITED_TAPS))
    if family == "ffe" and taps > 1:
        yield SizeSettings(taps=taps)
    if family == "dfe" and taps > 1:
        feedback = max(taps // _TAPS_PER_FEEDBACK_TAP, 1)
        yield SizeSettings(taps=taps - feedback, feedback=feedback)
    if family == "volterra":
        for quadratic, cubic, cost in _VOLTERRA_SIZES:
            if taps >= 2 * cost + quadratic:
                yield SizeSettings(taps=(taps - cost, quadratic, cubic))
    if family == "lre":
        for input_count, hidden in _NETWORK_SIZES:
            if (input_count + modulation_order) * hidden <= cost_limit:
                yield SizeSettings(taps=input_count, hidden=hidden)
    if family == "trellis":
        for memory in range(get_memory_limit(modulation_order, automatic=True), -1, -1):
            if _MULTIPLICATIONS_PER_BRANCH * modulation_order ** (memory + 1) <= cost_limit:
                yield SizeSettings(memory=memory)
                yield SizeSettings(memory=memory, cancel=False)
                yield SizeSettings(memory=memory, shorten=False)
