"""The channel model of the mixture equalizers: a filter, and a Gaussian mixture for the filter's output."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.cost import count_filter_multiplications
from unsmear.models.mixture.shrinkage import Mixture, fit_mixture
from unsmear.models.patterns import PatternTable, compute_max_memory
from unsmear.models.regressors import Filter
from unsmear.modulation.constellation import Constellation


@dataclass(frozen=True)
class ChannelModel:
    """Output k of `filter` is drawn from the component of `mixture` for the pattern x[k], ..., x[k + L].

    `filter` is a channel-shortening filter, or selects raw samples. `table` holds the mixture's sufficient statistics.
    """

    filter: Filter
    table: PatternTable
    mixture: Mixture
    modulation_order: int

    @cached_property
    def memory(self) -> int:
        """L, in symbols."""
        return compute_max_memory(self.modulation_order, self.pattern_count)

    @property
    def pattern_count(self) -> int:
        """M^(L + 1): the number of mixture components, and of trellis branches."""
        return len(self.table.counts)

    @property
    def is_shortened(self) -> bool:
        """Whether `filter` does more than select samples."""
        weights = self.filter.weights
        return not np.array_equal(weights, np.eye(len(weights)))

    @property
    def parameter_count(self) -> float:
        """The effective number of fitted values."""
        return self.mixture.parameter_count + 1 + (self.filter.weights.size if self.is_shortened else 0)

    @property
    def filter_multiplication_count(self) -> int:
        """Real multiplications in `filter`, per symbol."""
        return count_filter_multiplications(self.filter) if self.is_shortened else 0

    def compute_branch_means(self, patterns: Array) -> Array:
        """Return the (n, d) noiseless filter outputs for n pattern indices."""
        means: Array = self.mixture.means[patterns]
        return means

    def compute_squared_errors(self, outputs: Array, patterns: Array) -> Array:
        """Return each output's mean squared distance from its branch mean; zero where the pattern is unknown."""
        errors = (np.abs(outputs - self.compute_branch_means(patterns)) ** 2).mean(axis=1)
        return np.asarray(errors * (patterns != UNKNOWN_SYMBOL))

    def refit_mixture(self, table: PatternTable, constellation: Constellation) -> ChannelModel:
        """Return the model with the same filter, and the mixture estimated from `table`."""
        return replace(self, table=table, mixture=fit_mixture(table, constellation))

    def update_mixture(
        self, outputs: Array, patterns: Array, max_prior_count: float, constellation: Constellation
    ) -> ChannelModel:
        """Return the model after these observations. Earlier ones get a total weight of at most `max_prior_count`."""
        forgetting_factor = min(max_prior_count / self.table.total_count, 1.0)
        return self.refit_mixture(self.table.add_observations(outputs, patterns, forgetting_factor), constellation)
