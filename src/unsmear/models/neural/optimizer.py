"""L-BFGS minimization of a smooth function."""

import contextlib
import math
from collections.abc import Callable

from unsmear.core.arrays import Array

_CONVERGENCE_WINDOW = 10  # Iterations over which the decrease is averaged, so that one short step does not end the fit.
_HISTORY_LENGTH = 12  # Correction pairs. Trades the time per iteration against the accuracy of the Hessian estimate.
_MAX_LINE_SEARCH_STEPS = 12  # Evaluations per iteration. Bounds the time lost when rounding error stalls the search.


def minimize_lbfgs(
    objective: Callable[[Array], tuple[float, Array]], initial_point: Array, max_iterations: int, tolerance: float
) -> Array:
    """Minimize `objective`, which returns (value, gradient), until it falls by less than `tolerance` per iteration."""
    from scipy.optimize import minimize  # Slow to import, and only the neural equalizer requires it.

    best_value, best_point = math.inf, initial_point
    history: list[float] = []

    def evaluate_objective(point: Array) -> tuple[float, Array]:
        nonlocal best_value, best_point
        value, gradient = objective(point)
        if value < best_value:
            best_value, best_point = value, point.copy()
        return value, gradient

    def check_convergence(_: Array) -> None:
        history.append(best_value)
        if (
            len(history) > _CONVERGENCE_WINDOW
            and history[-_CONVERGENCE_WINDOW - 1] - best_value < _CONVERGENCE_WINDOW * tolerance
        ):
            raise StopIteration

    with contextlib.suppress(StopIteration):  # SciPy catches it only from version 1.11.
        options = {
            "maxiter": max_iterations,
            "ftol": 0,
            "gtol": 0,
            "maxcor": _HISTORY_LENGTH,
            "maxls": _MAX_LINE_SEARCH_STEPS,
        }
        minimize(
            evaluate_objective, initial_point, jac=True, method="L-BFGS-B", callback=check_convergence, options=options
        )
    return best_point
