"""Default step sizes and forgetting factors of the adaptive filters."""

from typing import NamedTuple

import numpy as np

from unsmear.core.arrays import Array
from unsmear.models.gram import compute_regressor_gram
from unsmear.models.regressors import Regressors
from unsmear.models.training_set import TrainingSet

# Step sizes, times the regressors' energy.
_STEADY_STEP = 0.02  # A misadjustment of 1%, which is half the step.
_INITIAL_STEP = 0.5  # Half the step at which NLMS converges fastest.
_BLIND_STEP = 0.04  # For CMA and RDE. Empirical: trades acquisition time against misadjustment.
_REGULARIZATION_FRACTION = 0.25  # Of the expected |x|², added to NLMS's denominator against large steps in fades.
_TEXTBOOK_REGULARIZATION = 1e-30  # Only prevents division by zero.
# By degree n: a product of n unit-variance Gaussian samples has a mean square of up to (2n - 1)!!.
_MEAN_SQUARE = np.array([0, 1, 3, 15])
RLS_INITIAL_INVERSE = 100.0  # The diagonal of RLS's initial P: a weak prior for unit-power regressors.
_MIN_RLS_WEIGHTS = 20  # Weight count below which the default λ stays at 0.999, a memory of 1,000 symbols.
_FORGETTING_EPSILON = 1e-12  # Prevents division by zero at λ = 1.


class StepSchedule(NamedTuple):
    """The step decays from `initial_step_ratio` × `steady_step` to `steady_step`. CMA and RDE use `blind_step`.

    A positive `regularization` selects NLMS, which divides the step by `regularization` + |x|².
    """

    regularization: float
    steady_step: float
    initial_step_ratio: float = 1.0
    blind_step: float = 0.0


def compute_nlms_steps(step: float | None, regressor_scales: Array, is_textbook: bool) -> StepSchedule:
    """Return the NLMS schedule: constant if `step` is given or `is_textbook`, else decaying."""
    if is_textbook:
        return StepSchedule(_TEXTBOOK_REGULARIZATION, _STEADY_STEP if step is None else step)
    regularization = float(regressor_scales @ regressor_scales) * _REGULARIZATION_FRACTION
    if step is not None:
        return StepSchedule(regularization, step)
    # The default step compensates for the regularization.
    return StepSchedule(regularization, (1 + _REGULARIZATION_FRACTION) * _STEADY_STEP, _INITIAL_STEP / _STEADY_STEP)


def compute_lms_steps(
    step: float | None, regressor_scales: Array, degrees: Array, weight_count: int, is_textbook: bool
) -> StepSchedule:
    """Return the schedule for LMS, CMA and RDE. Being unnormalized, LMS starts at half of NLMS's initial step."""
    if step is not None:
        return StepSchedule(0.0, step, blind_step=step)
    energy = float(_MEAN_SQUARE[degrees] @ regressor_scales**2 + weight_count - len(degrees))
    initial_step_ratio = 1.0 if is_textbook else _INITIAL_STEP / _STEADY_STEP / 2
    return StepSchedule(0.0, _STEADY_STEP / energy, initial_step_ratio, _BLIND_STEP / energy)


def compute_rls_forgetting(forgetting: float | None, weight_count: int) -> float:
    """Return `forgetting`, or the λ whose misadjustment, about `weight_count` × (1 - λ) / 2, equals NLMS's."""
    return 1 - _STEADY_STEP / max(weight_count, _MIN_RLS_WEIGHTS) if forgetting is None else forgetting


def compute_rls_inverse(training: TrainingSet, features: Regressors, feedback: int, forgetting: float) -> Array:
    """Return the inverse correlation matrix P that RLS would have after running over `training`."""
    delayed_symbols = [(training.tx_symbols, lag) for lag in range(feedback, -1, -1)]
    is_usable = training.compute_usable_mask(feedback, 0, 0, 0)
    gram = compute_regressor_gram(features, training.samples, delayed_symbols, is_usable)[:-1, :-1]
    gram *= min(1 / (1 - forgetting + _FORGETTING_EPSILON) / training.symbol_count, 1)
    return np.asarray(np.linalg.inv(gram + np.eye(len(gram)) / RLS_INITIAL_INVERSE))
