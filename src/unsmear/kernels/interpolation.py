"""Polyphase fractional-delay interpolation, and derotation by a time-varying phase."""

import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel
from unsmear.kernels.vector import LANES, fma, load, reduce_sum, splat


@kernel
def interpolate_samples(samples: Array, positions: Array, filter_bank: Array, masks: Array, out: Array) -> None:
    """Compute out[n] = Σ over i of filter_bank[p, i] samples[⌊t⌋ + i], with t = positions[n] and p nearest t - ⌊t⌋.

    Complex samples are interleaved real and imaginary parts, with each tap duplicated. Row c of `masks` selects the
    lanes of component c, and `out` has a column for each component.
    """
    phase_count, width = filter_bank.shape
    component_count = out.shape[1]
    for n in range(len(positions)):
        base_index = int(positions[n])
        row_offset = int((positions[n] - base_index) * (phase_count - 1) + 0.5) * width
        sums = splat(0)
        for i in range(0, width, LANES):
            sums = fma(load(filter_bank, row_offset + i), load(samples, base_index * component_count + i), sums)
        for component in range(component_count):
            out[n, component] = reduce_sum(sums * load(masks, component * LANES))


@kernel
def derotate_samples(samples: Array, phases: Array, spacing: int, out: Array) -> None:
    """Compute out[n] = samples[n] exp(-j φ(n)), where φ is interpolated linearly between φ(k spacing) = phases[k]."""
    for k in range(len(phases) - 1):
        slope = (phases[k + 1] - phases[k]) / spacing
        phasor = complex(math.cos(phases[k]), -math.sin(phases[k]))
        phasor_step = complex(math.cos(slope), -math.sin(slope))
        for n in range(k * spacing, min((k + 1) * spacing, len(samples))):
            out[np.uintp(n)] = samples[np.uintp(n)] * phasor
            phasor *= phasor_step
