"""Probabilistic shaping: drawing symbols with a constellation's probabilities, and estimating those from symbols."""

import math

import numpy as np
from scipy.special import gammaln, softmax

from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation

_SHAPING_THRESHOLD = -math.log(
    1e-6
)  # On the Bayes factor, which equiprobable symbols pass with under this probability.
# Bits per symbol. A PRBS is imbalanced by less over thousands of symbols, which says nothing about its later symbols.
_MIN_ENTROPY_DEFICIT = 0.02
_RATES = np.linspace(-4, 16, 401)  # Maxwell-Boltzmann exponents per unit power, from inverse to extreme shaping.
_CONCENTRATIONS = 4.0 ** np.arange(11)  # Dirichlet pseudo-counts per point, from hardly any to overwhelming.


def get_priors(constellation: Constellation) -> Array | None:
    """Return the constellation's probabilities, or None if they are equal."""
    return constellation.probabilities if constellation.is_shaped else None


def draw_independent_symbols(constellation: Constellation, count: int, generator: np.random.Generator) -> Array:
    """Return `count` independent symbol indices with the constellation's probabilities."""
    return generator.choice(len(constellation), count, p=get_priors(constellation))


def compute_chance_ser(constellation: Constellation) -> float:
    """Return the probability that two independent symbols differ."""
    return 1 - float(constellation.compute_mean(constellation.probabilities))


def compute_variance(constellation: Constellation) -> float:
    """Return the variance of the transmitted points."""
    points = constellation.points
    return float(constellation.compute_mean(np.abs(points - constellation.compute_mean(points)) ** 2))


def estimate_probabilities(constellation: Constellation, counts: Array) -> Array | None:
    """Return each point's probability given the `counts` of each, or None unless they are significantly non-uniform.

    The prior is a Dirichlet distribution about a Maxwell-Boltzmann one. Its rate and concentration are those of
    maximum likelihood, so rare points get the usual shaping's probabilities unless the counts contradict it.
    """
    order, count = len(constellation), int(counts.sum())
    powers = np.abs(constellation.points) ** 2
    shapes = softmax(-np.outer(_RATES, powers / powers.mean()), axis=1) + 1e-12
    totals = order * _CONCENTRATIONS
    priors = np.outer(totals, shapes[int((np.log(shapes) @ counts).argmax())])
    evidence = gammaln(totals) - gammaln(totals + count) + (gammaln(priors + counts) - gammaln(priors)).sum(axis=1)
    log_bayes_factor = evidence.max() + count * math.log(order) - math.log(len(_RATES) * len(totals))
    probabilities = (posterior := priors[evidence.argmax()] + counts) / posterior.sum()
    entropy_deficit = float(probabilities @ np.log2(order * probabilities))
    is_shaped = log_bayes_factor > _SHAPING_THRESHOLD and entropy_deficit > _MIN_ENTROPY_DEFICIT
    return probabilities if is_shaped else None


def apply_priors(likelihoods: Array, constellation: Constellation) -> None:
    """Turn the (n, M) `likelihoods` into posteriors under the constellation's probabilities, in place."""
    if constellation.is_shaped:
        likelihoods *= constellation.probabilities.astype(likelihoods.dtype)
        likelihoods /= likelihoods.sum(axis=1, keepdims=True)
