"""An equalizer's linear filter as FIR taps in the input's units, and their frequency response."""

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.models.regressors import Filter
from unsmear.stream.normalization import Normalization

NOT_TRAINED_MESSAGE = "this equalizer is not trained: call fit, or pass `sent` to process"
_DEFAULT_FREQUENCY_COUNT = 512  # As in scipy.signal.freqz.


class FilterExportMixin:
    """A subclass that has a linear filter overrides `_filter`. Without one, these attributes do not exist."""

    sps: int
    _scale: Normalization | None

    @property
    def taps(self) -> Array:
        """The linear filter, in the input's units: output k is `np.convolve(samples, taps)[k * sps + lead] + offset`.

        For a real constellation, take the real part of that. A trellis's filter leaves `memory` symbols of ISI.
        """
        return self._export_filter()[0]

    @property
    def lead(self) -> int:
        """The offset, in samples, from a symbol's first sample to the newest tap."""
        return self._export_filter()[1]

    @property
    def offset(self) -> complex:
        """The constant that is added to the output of the `taps`."""
        return self._export_filter()[2]

    def frequency_response(self, frequencies: ArrayLike | None = None) -> tuple[Array, Array]:
        """Return `frequencies`, in cycles per symbol (by default, 512 across the band), and the gain of the `taps`."""
        taps, lead, _ = self._export_filter()
        if frequencies is None:
            frequencies = np.linspace(-0.5 * np.iscomplexobj(taps), 0.5, _DEFAULT_FREQUENCY_COUNT) * self.sps
        grid = validation.validate_array(frequencies, "frequencies").astype(float)
        return grid, np.exp(2j * np.pi * np.multiply.outer(grid, lead - np.arange(len(taps))) / self.sps) @ taps

    @property
    def _filter(self) -> Filter | None:
        """The filter whose output k estimates symbol k, or None until there is a model."""
        raise AttributeError(f"{type(self).__name__} has no linear filter")

    @property
    def _trained_filter(self) -> Filter:
        if (trained_filter := self._filter) is None:
            raise InputError(NOT_TRAINED_MESSAGE)
        return trained_filter

    def _export_filter(self) -> tuple[Array, int, complex]:
        return self._trained_filter.compute_unnormalized_taps(self._scale or Normalization())
