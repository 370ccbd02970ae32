"""Impulses and bursts of noise, as a hidden Markov chain of noise levels behind an equalizer's outputs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.markov import smooth_states
from unsmear.modulation.constellation import Constellation

# Noise powers over the usual one, which is state 0: four that last, as in a burst, and four for impulses.
LEVELS = np.array([1, 0.4, 2.5, 6, 15, 10, 40, 160, 640])
_LASTING_STATES = np.arange(1, 5)
_MIN_PERSISTENCE = 0.97  # Of those, so that they cannot model ISI or level-dependent noise, which a detector knows.
_INITIAL_ENTRY, _INITIAL_BURST_EXIT, _INITIAL_IMPULSE_EXIT = 1e-3, 0.01, 0.5  # Probabilities from which EM starts.
_PRIOR_COUNT = 1e-3  # For each transition, so that a disturbance that is not in the fit remains possible.
_VARIANCE_UPDATES, _TRANSITION_UPDATES = 4, 3  # The second are within each of the first, and much cheaper.
_MIN_LIKELIHOOD = 1e-30  # Relative. Keeps the recursion finite at an output that no state explains.
_GAUSSIAN_MEDIANS = 0.455, math.log(2)  # Of the power of real and of complex noise, over its mean.


@dataclass(frozen=True)
class NoiseStates:
    """Output k is a point of `constellation` plus Gaussian noise of power `variance` × `LEVELS`[s[k]].

    `evidence` is the log-likelihood ratio against stationary Gaussian noise, on the outputs that were fitted.
    """

    constellation: Constellation
    variance: float
    transitions: Array
    evidence: float = 0.0

    @classmethod
    def from_outputs(cls, constellation: Constellation, outputs: Array) -> NoiseStates:
        """Return the model of maximum likelihood for `outputs`, by EM. The symbols need not be known."""
        distances = compute_distances(outputs, constellation)
        exits = np.where(np.arange(len(LEVELS)) <= _LASTING_STATES[-1], _INITIAL_BURST_EXIT, _INITIAL_IMPULSE_EXIT)
        transitions = _INITIAL_ENTRY + np.diag(1 - exits)
        transitions[:, 0] += exits
        variance = estimate_usual_variance(distances.min(axis=0), constellation.is_complex)
        model = cls(constellation, variance, transitions / transitions.sum(axis=1, keepdims=True))
        for _ in range(_VARIANCE_UPDATES):
            log_densities = model._compute_log_densities(distances)
            for _ in range(_TRANSITION_UPDATES):
                posterior, counts, log_likelihood = model._smooth(log_densities)
                model = replace(model, transitions=_estimate_transitions(counts))
            errors = _evaluate_mixture(distances, constellation, model.variance)[1]
            model = replace(model, variance=float(np.average(errors, weights=posterior[:, 0] + 1e-12)) + 1e-12)
        variance, null_likelihood = model.variance, -math.inf
        for _ in range(_VARIANCE_UPDATES):
            log_densities, errors = _evaluate_mixture(distances, constellation, variance)
            variance, null_likelihood = float(errors.mean()) + 1e-12, float(log_densities.sum(dtype=float))
        return replace(model, evidence=log_likelihood - null_likelihood)

    def compute_posterior(self, distances: Array) -> Array:
        """Return the (n, S) probabilities of the states, given `compute_distances` of the outputs."""
        return self._smooth(self._compute_log_densities(distances))[0]

    def _compute_log_densities(self, distances: Array) -> Array:
        columns = [
            _evaluate_mixture(distances, self.constellation, self.variance * level, False)[0] for level in LEVELS
        ]
        return np.array(columns)

    def _smooth(self, log_densities: Array) -> tuple[Array, Array, float]:
        peaks = log_densities.max(axis=0)
        likelihoods = np.ascontiguousarray(np.exp(np.maximum(log_densities - peaks, math.log(_MIN_LIKELIHOOD))).T)
        posterior, counts = np.empty(likelihoods.shape), np.zeros_like(self.transitions)
        log_sum = smooth_states(likelihoods, self.transitions, np.empty((2, len(LEVELS))), posterior, counts)
        return posterior, counts, log_sum + float(peaks.sum(dtype=float))


def compute_distances(outputs: Array, constellation: Constellation) -> Array:
    """Return the squared distances of `outputs` from the points, with a row for each point."""
    points = constellation.points.astype(np.complex64 if constellation.is_complex else np.float32)
    return np.asarray(np.abs(outputs - points[:, None]) ** 2, np.float32)


def estimate_usual_variance(squared_errors: Array, is_complex: bool) -> float:
    """Return the power of the Gaussian noise in `squared_errors`, from their median, which disturbances hardly move."""
    return float(np.median(squared_errors)) / _GAUSSIAN_MEDIANS[is_complex] + 1e-12


def _evaluate_mixture(
    distances: Array, constellation: Constellation, variance: float, needs_errors: bool = True
) -> tuple[Array, Array]:
    """Return each output's log-density under noise of this `variance`; and, if needed, its expected squared error."""
    half_dimension, nearest = 1.0 if constellation.is_complex else 0.5, distances.min(axis=0)
    precision, priors = np.float32(half_dimension / variance), constellation.probabilities.astype(np.float32)
    masses = np.exp(np.maximum((nearest - distances) * precision, math.log(_MIN_LIKELIHOOD)))
    totals = priors @ masses
    log_densities = np.log(totals) - nearest * precision + half_dimension * math.log(precision / math.pi)
    return log_densities, priors @ (masses * distances) / totals if needs_errors else nearest


def _estimate_transitions(counts: Array) -> Array:
    counts, states = counts + _PRIOR_COUNT, _LASTING_STATES
    exit_counts = counts[states].sum(axis=1) - counts[states, states]
    counts[states, states] = np.maximum(counts[states, states], exit_counts * _MIN_PERSISTENCE / (1 - _MIN_PERSISTENCE))
    return np.asarray(counts / counts.sum(axis=1, keepdims=True))
