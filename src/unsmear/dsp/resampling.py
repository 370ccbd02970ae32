"""A polyphase resampler: band-limited interpolation at an arbitrary, time-varying rate."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import i0

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal, Stage
from unsmear.kernels import interpolation
from unsmear.kernels.vector import LANES, allocate_aligned

_KAISER_BETA = 7.0  # For 70 dB of stopband rejection.
_PHASE_COUNT = 512  # Polyphase branches per zero crossing. Rounding to the nearest adds error at -60 dB.
_CHUNK_LENGTH = 2**17  # Source samples per kernel call, so that they stay in the CPU cache.
_MIN_DECIMATION_STEP = 1.05  # Source samples per output. A smaller step keeps the source's full bandwidth.
# Zero crossings on each side of the sinc. A signal may extend to the edge of a requested band, or of the source's
# own, so those need a narrower transition than decimation does.
_REQUESTED_BAND_CROSSINGS, _FULL_BAND_CROSSINGS, _DECIMATION_CROSSINGS = 24, 16, 8
_LENGTH_TOLERANCE = 0.25  # Of half a SIMD vector: the filter is shortened by up to this much instead of padded.
_KNOT_DISTANCE = 2.0**20  # Outputs between the knots of a constant rate. A power of two keeps the step exact.
_MAX_EXTRAPOLATION = 2.0**52  # Outputs after the last knot: as many as float64 can index.


class ResamplerStage(Stage):
    """A normalized `source`, read at positions that are piecewise linear through (`output_indices`, `positions`).

    Beyond the knots, the mean rate applies. `bandwidth` is the two-sided passband in cycles per source sample; the
    default is the output's Nyquist band.
    """

    def __init__(self, source: Signal, output_indices: Array, positions: Array, bandwidth: float | None = None) -> None:
        super().__init__(source)
        step = (positions[-1] - positions[0]) / (output_indices[-1] - output_indices[0])
        before, after = abs(output_indices[0]) + 1.0, _MAX_EXTRAPOLATION
        self._knots = np.concatenate([[output_indices[0] - before], output_indices, [output_indices[-1] + after]])
        self._positions = np.concatenate([[positions[0] - before * step], positions, [positions[-1] + after * step]])
        self._step, self._stop_offset = float(step), float(output_indices[-1] - (0.5 + positions[-1]) / step)
        is_full_band = step < _MIN_DECIMATION_STEP
        default_crossings = _FULL_BAND_CROSSINGS if is_full_band else _DECIMATION_CROSSINGS
        crossings = _REQUESTED_BAND_CROSSINGS if bandwidth else default_crossings
        passband = min(bandwidth or (1.0 if is_full_band else 1 / float(f"{step:.3g}")), 1.0)
        self._table, self._masks, self._delay = _design_polyphase_filter(passband, crossings, 1 + self.is_complex)
        self._chunk_length = max(int(_CHUNK_LENGTH / max(step, 1)), 1)

    @classmethod
    def from_step(
        cls, source: Signal, step: float, start: float = 0.0, bandwidth: float | None = None
    ) -> ResamplerStage:
        """Return the stage whose output n is `source` at position `start` + n `step`."""
        return cls(source, np.array([0.0, _KNOT_DISTANCE]), start + np.array([0.0, step * _KNOT_DISTANCE]), bandwidth)

    def __len__(self) -> int:
        return max(math.floor(len(self.source) / self._step + self._stop_offset) + 1, 0)

    def to_capture_position(self, position: float) -> float:
        return self.source.to_capture_position(float(np.interp(position, self._knots, self._positions)))

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        component_count = len(self._masks)
        outputs = np.empty(stop - start, np.complex64 if self.is_complex else np.float32)
        for chunk_start in range(start, stop, self._chunk_length):
            chunk_stop = min(chunk_start + self._chunk_length, stop)
            low, high = np.searchsorted(self._knots, [chunk_start, chunk_stop])
            used = slice(max(low - 1, 0), high + 1)
            indices = np.arange(chunk_start, chunk_stop, dtype=float)
            positions = np.interp(indices, self._knots[used], self._positions[used])
            base = math.floor(positions.min())
            positions -= base
            sample_count = int(positions.max()) + self._table.shape[1] // component_count
            samples = self.source.read(base - self._delay, base - self._delay + sample_count)
            samples = np.require(samples, outputs.dtype, ["C", "W"])
            target = outputs[chunk_start - start : chunk_stop - start].view(np.float32).reshape(-1, component_count)
            interpolation.interpolate_samples(samples.view(np.float32), positions, self._table, self._masks, target)
        return outputs


@lru_cache(maxsize=8)
def _design_polyphase_filter(bandwidth: float, crossings: int, component_count: int) -> tuple[Array, Array, int]:
    """Return a Kaiser-windowed sinc for each phase, the kernel's lane masks, and the tap count before the position."""
    half_length = LANES // 2 * math.ceil(crossings / bandwidth / (LANES // 2) - _LENGTH_TOLERANCE)
    phases = np.linspace(0, 1, math.ceil(_PHASE_COUNT * bandwidth) + 1)
    distance = np.arange(1 - half_length, half_length + 1) - phases[:, None]
    taps = np.sinc(bandwidth * distance) * i0(_KAISER_BETA * np.sqrt(np.maximum(1 - (distance / half_length) ** 2, 0)))
    table = allocate_aligned(len(taps), 2 * half_length * component_count)
    masks = allocate_aligned(component_count, LANES)
    table[:] = (taps / taps.sum(axis=1, keepdims=True)).repeat(component_count, axis=1)
    masks[:] = np.arange(LANES) % component_count == np.arange(component_count)[:, None]
    return table, masks, half_length - 1
