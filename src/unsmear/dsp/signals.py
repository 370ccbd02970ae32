"""Lazy processing stages between a capture and an equalizer. Each is a `Signal` that computes only the range read.

A chain of them therefore processes a capture of any length in blocks, and can be searched without a copy.
"""

import math
import sys
from abc import ABC, abstractmethod
from functools import lru_cache

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.dsp.sources import ArraySource, SampleSource, Sliceable
from unsmear.kernels import interpolation
from unsmear.stream.normalization import Normalization

_MIXER_KNOT_SPACING = 256  # Samples between exactly computed oscillator phases, which bounds rounding error.
_GLITCH_THRESHOLD = 12  # Times the local mean magnitude: beyond the peaks of a signal or of Gaussian noise.
_GLITCH_BLOCK_LENGTH = 64  # Samples in that mean: few, so that it follows the edges of bursts.
_CACHE_BLOCK_LENGTH = 2**15  # Samples. Trades the overhead per block against unused samples in a short read.
_MAX_CACHED_BLOCKS = 64  # 16 MiB of complex64 samples.
_INVERSION_ITERATIONS = 4  # A clock's wander is slight, so each fixed-point iteration gains several digits.
_MIN_FLOAT32_GAIN, _MAX_FLOAT32_GAIN = 1e-15, 1e15  # Between these, squared samples stay within float32's range.
_MAX_FLOAT32_OFFSET = 16  # Times the gain. A larger offset would take over 4 bits of float32's precision.


class Signal(ABC):
    """Samples that are zero-padded on both sides. Its `len` counts those that have arrived, and reading awaits more."""

    is_complex: bool

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def receive_samples(self) -> bool:
        """Wait for more input. Return False if there is none."""

    def count_samples(self, limit: int) -> int:
        """Return the final length, or `limit` if that is less."""
        while (length := len(self)) < limit and self.receive_samples():
            pass
        return min(length, limit)

    def read(self, start: int, stop: int) -> Array:
        """Return the samples from `start` to `stop`. The caller must not modify them."""
        low, high = max(start, 0), self.count_samples(stop)
        if low >= high:
            return np.zeros(max(stop - start, 0), np.complex64 if self.is_complex else np.float32)
        samples = self._read_in_bounds(low, high)
        return samples if (low, high) == (start, stop) else np.pad(samples, (low - start, stop - high))

    def __getitem__(self, index: slice) -> Array:
        """Return a slice without padding, as an array does."""
        self.count_samples(index.stop or 0)
        start, stop, step = index.indices(len(self))
        return self.read(start, stop)[::step]

    def from_capture_position(self, capture_position: float) -> float:
        """Return the inverse of `to_capture_position`."""
        length = max(len(self), 1)
        position, step = 0.0, (self.to_capture_position(length) - self.to_capture_position(0)) / length
        for _ in range(_INVERSION_ITERATIONS):
            position += (capture_position - self.to_capture_position(position)) / step
        return position

    @abstractmethod
    def to_capture_position(self, position: float) -> float:
        """Return the fractional sample index in the capture that corresponds to `position` in this signal."""

    @abstractmethod
    def _read_in_bounds(self, start: int, stop: int) -> Array: ...


class CaptureSignal(Signal):
    """One `channel` of a capture, whose samples are validated as they are read."""

    def __init__(self, source: SampleSource | Sliceable, channel: int = 0) -> None:
        self._source, self._channel = source if isinstance(source, SampleSource) else ArraySource(source), channel
        self.is_complex = np.iscomplexobj(self._source.read_samples(0, min(len(self), 1)))

    def __len__(self) -> int:
        return self._source.length

    def receive_samples(self) -> bool:
        return self._source.receive_samples()

    def to_capture_position(self, position: float) -> float:
        return position

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        chunk = self._source.read_samples(start, stop)[:, self._channel]
        try:
            return validation.validate_samples(chunk)
        except InputError:
            raise InputError(f"samples: NaN or infinity at index {start + np.argmin(np.isfinite(chunk))}") from None


class Stage(Signal):
    """A signal computed from `source`, by default with the same sample positions."""

    def __init__(self, source: Signal) -> None:
        self.source, self.is_complex = source, source.is_complex

    def __len__(self) -> int:
        return len(self.source)

    def receive_samples(self) -> bool:
        return self.source.receive_samples()

    def to_capture_position(self, position: float) -> float:
        return self.source.to_capture_position(position)


class WindowStage(Stage):
    """The samples of `source` from `start` to `stop`, or to its end."""

    def __init__(self, source: Signal, start: int, stop: int | None = None) -> None:
        super().__init__(source)
        self._start, self._stop = start, sys.maxsize if stop is None else stop

    def __len__(self) -> int:
        return max(min(len(self.source), self._stop) - self._start, 0)

    def receive_samples(self) -> bool:
        return len(self.source) < self._stop and self.source.receive_samples()

    def to_capture_position(self, position: float) -> float:
        return self.source.to_capture_position(position + self._start)

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        return self.source.read(start + self._start, stop + self._start)


class CacheStage(Stage):
    """An LRU cache of blocks of a `source` that is expensive to compute."""

    def __init__(self, source: Signal) -> None:
        super().__init__(source)
        self._read_block = lru_cache(_MAX_CACHED_BLOCKS)(
            lambda index: source[index * _CACHE_BLOCK_LENGTH : (index + 1) * _CACHE_BLOCK_LENGTH]
        )

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        indices = range(start // _CACHE_BLOCK_LENGTH, (stop - 1) // _CACHE_BLOCK_LENGTH + 1)
        parts = [
            self._read_block(index)[max(start - index * _CACHE_BLOCK_LENGTH, 0) : stop - index * _CACHE_BLOCK_LENGTH]
            for index in indices
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class NormalizationStage(Stage):
    """`source` after `normalization`, in single precision, which is safe only without the DC offset and the units."""

    def __init__(self, source: Signal, normalization: Normalization) -> None:
        super().__init__(source)
        self._normalization = normalization

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        return self._normalization.apply(self.source.read(start, stop))


class GlitchBlankerStage(Stage):
    """An impulse noise blanker: it zeroes each isolated sample that far exceeds the local mean magnitude."""

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        low = (start // _GLITCH_BLOCK_LENGTH - 1) * _GLITCH_BLOCK_LENGTH
        high = (stop // _GLITCH_BLOCK_LENGTH + 2) * _GLITCH_BLOCK_LENGTH
        blocks = self.source.read(low, high).reshape(-1, _GLITCH_BLOCK_LENGTH)
        magnitudes = np.abs(blocks)
        levels = (magnitudes.sum(axis=1) - magnitudes.max(axis=1)) / _GLITCH_BLOCK_LENGTH
        envelope = np.maximum(np.maximum(np.roll(levels, 1), np.roll(levels, -1)), levels)
        return np.where(magnitudes > _GLITCH_THRESHOLD * envelope[:, None], 0, blocks).ravel()[start - low : stop - low]


class GainStage(Stage):
    """`gain` × `source` + `offset`, with `source` conjugated first if `is_conjugated`."""

    def __init__(self, source: Signal, gain: complex = 1, offset: complex = 0, *, is_conjugated: bool = False) -> None:
        super().__init__(source)
        self._gain, self._offset = (
            complex(value) if self.is_complex else float(value.real) for value in (gain, offset)
        )
        self._is_conjugated = is_conjugated
        is_safe = _MIN_FLOAT32_GAIN < abs(gain) < _MAX_FLOAT32_GAIN and abs(offset) < _MAX_FLOAT32_OFFSET * abs(gain)
        self._min_dtype = np.float32 if is_safe else np.float64

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        samples = self.source.read(start, stop)
        samples = samples.conj() if self._is_conjugated else samples
        outputs: Array = samples.astype(np.promote_types(samples.dtype, self._min_dtype), copy=False) * self._gain
        outputs += self._offset
        return outputs


class MixerStage(Stage):
    """A numerically controlled oscillator (NCO) and mixer that shift `frequency`, in cycles per sample, to zero."""

    def __init__(self, source: Signal, frequency: float) -> None:
        super().__init__(source)
        self._frequency, self.is_complex = frequency, True

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        knots = start + _MIXER_KNOT_SPACING * np.arange((stop - start) // _MIXER_KNOT_SPACING + 2)
        cycles = self._frequency * (knots - start) + self._frequency * start % 1
        return rotate_samples(self.source.read(start, stop), 2 * math.pi * cycles, _MIXER_KNOT_SPACING)


class ReversalStage(Stage):
    """The first `length` samples of `source`, with time reversed."""

    def __init__(self, source: Signal, length: int) -> None:
        super().__init__(source)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def receive_samples(self) -> bool:
        return False

    def to_capture_position(self, position: float) -> float:
        return self.source.to_capture_position(self._length - 1 - position)

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        return self.source.read(self._length - stop, self._length - start)[::-1].copy()


class ToneCancellerStage(Stage):
    """`source` without its tone at `frequency` cycles per sample, whose amplitude is a mean over `block_length`."""

    def __init__(self, source: Signal, frequency: float, block_length: int) -> None:
        super().__init__(source)
        self._frequency, self._block_length = frequency, block_length

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        size = self._block_length
        low, high = max(start // size - 2, 0) * size, self.count_samples((stop // size + 3) * size)
        samples, starts = self.source.read(low, high), np.arange(0, high - low, size)
        tone = np.exp(2j * np.pi * (self._frequency * np.arange(low, high) % 1)).astype(np.complex64)
        counts = np.diff(starts, append=high - low)
        sums, weights = (
            np.convolve(values, [1, 2, 1])[1:-1] for values in (np.add.reduceat(samples * tone.conj(), starts), counts)
        )
        tone *= np.interp(np.arange(high - low), starts + counts / 2, sums / weights)
        return np.asarray(samples - (tone if self.is_complex else 2 * tone.real))[start - low : stop - low]


class DifferentialStage(Stage):
    """y[n] conj(y[n - lag]), in which a carrier frequency offset (CFO) is only a constant phase."""

    def __init__(self, source: Signal, lag: int) -> None:
        super().__init__(source)
        self._lag = lag

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        return compute_lag_products(self.source.read(start - self._lag, stop), self._lag)[self._lag :]


def compute_lag_products(values: Array, lag: int) -> Array:
    """Return values[n] conj(values[n - lag]), and zero for n < lag."""
    return np.concatenate([np.zeros(min(lag, len(values)), values.dtype), values[lag:] * values[:-lag].conj()])


def rotate_samples(samples: Array, phases: Array, spacing: int) -> Array:
    """Return samples[n] exp(-j φ(n)), where φ(k spacing) = phases[k]. `phases` must extend past the last sample."""
    outputs = np.zeros(len(samples), np.complex64)
    interpolation.derotate_samples(
        np.require(samples, np.complex64, ["C", "W"]), np.ascontiguousarray(phases, float), spacing, outputs
    )
    return outputs
