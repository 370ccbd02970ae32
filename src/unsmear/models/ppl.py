"""Order selection by penalized partial likelihood (PPL), a criterion of the MDL or BIC form."""

from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.models.least_squares import NestedFit

MIN_ROWS_PER_PARAMETER = 3  # PPL is asymptotic, and is unreliable for a model with fewer observations per parameter.
_INITIAL_ORDER = 4  # Columns. Starting with some linear terms prevents other groups from substituting for them.
_ROWS_PER_INITIAL_COLUMN = 24  # Lowers the initial order for a short training set.
_MAX_PASSES = 4  # Over all groups. Bounds the run time if the orders do not converge.


def compute_ppl(log_likelihood: Any, parameter_count: Any, observation_count: Any) -> Any:
    """Return PPL = ln L - K ln(N) / 2: equation (4) of Ni and Adalı."""
    return log_likelihood - parameter_count * np.log(observation_count) / 2


def compute_residual_ppl(rss: Any, parameter_count: Any, observation_count: float, is_complex: bool = False) -> Any:
    """Return the PPL of least-squares fits to unit-variance data, from their residual sums of squares `rss`.

    It uses N - K degrees of freedom instead of N, which keeps small samples from favoring large models.
    A complex observation or parameter counts as two.
    """
    part_count = 2 if is_complex else 1
    dof = np.maximum(observation_count - parameter_count, 1)
    return compute_ppl(-part_count * dof / 2 * np.log(rss / dof), part_count * parameter_count, observation_count)


def select_orders(
    gram: Array, fixed_columns: list[int], groups: list[Array], row_count: int, target: int = -1
) -> list[int]:
    """Return how many leading columns of each of `groups` best predict column `target`, by coordinate ascent on PPL.

    `fixed_columns` are always included. The first two groups start from a nonzero order.
    """
    orders = [
        min(len(group), _INITIAL_ORDER, row_count // _ROWS_PER_INITIAL_COLUMN) if index < 2 else 0
        for index, group in enumerate(groups)
    ]
    for _ in range(_MAX_PASSES):
        previous_orders = list(orders)
        for index, group in enumerate(groups):
            if not len(group):
                continue
            selected = [columns[:order] for columns, order in zip(groups, orders, strict=True)]
            base_columns = np.concatenate([fixed_columns, *selected[:index], *selected[index + 1 :]])
            fit = NestedFit(gram, np.concatenate([base_columns, group]), target % len(gram))
            sizes = np.arange(len(base_columns), len(fit.rss))
            scores = compute_residual_ppl(fit.rss[sizes], sizes, row_count, np.iscomplexobj(gram))
            orders[index] = max(
                [0, *np.flatnonzero(sizes <= row_count / MIN_ROWS_PER_PARAMETER)], key=scores.__getitem__
            )
        if orders == previous_orders:
            break
    return [int(order) for order in orders]
