"""The parametric bootstrap of a training set, for estimates that require more errors than the set contains."""

import math
from dataclasses import replace

import numpy as np
from scipy import fft

from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.channel_response import estimate_noise
from unsmear.models.replay import fit_noise_envelope
from unsmear.models.training_set import TrainingSet, cache_per_training_set
from unsmear.stream.buffer import StreamBuffer

_MAX_RUN_LENGTH = 8192  # Symbols in the repeated run. Bounds the FFT size.
_MIN_RUN_LENGTH = 128  # Symbols. A shorter run gives too coarse a noise spectrum.
_OUTPUT_SAMPLES = 2**18  # Trades run time against the number of errors observed.


@cache_per_training_set
def bootstrap_training_set(training: TrainingSet) -> TrainingSet | None:
    """Return repetitions of the estimated noiseless signal, plus new Gaussian noise with the residual's spectrum.

    Return None if `training` has no sufficiently long run of known symbols.
    """
    sps, noise = training.sps, estimate_noise(training)
    runs = np.flatnonzero(np.diff(noise.is_valid, prepend=False, append=False)).reshape(-1, 2)
    run_start, run_stop = max(runs, key=lambda run: run[1] - run[0], default=(0, 0))
    positions = np.arange(run_start, min(run_stop, run_start + _MAX_RUN_LENGTH))
    if len(positions) < _MIN_RUN_LENGTH:
        return None
    start = positions[0] * sps + training.period_start
    rx_samples, residuals = (
        StreamBuffer(values).read(start, start + len(positions) * sps) for values in (training.samples, noise.samples)
    )
    signal, residuals = rx_samples - residuals, residuals / math.sqrt(1 - noise.parameter_fraction)

    repeat_count, rng = -(-_OUTPUT_SAMPLES // residuals.size), np.random.default_rng(0)
    white_noise = rng.standard_normal(
        (repeat_count, residuals.size * (1 + np.iscomplexobj(residuals))), np.float32
    ).view(rx_samples.dtype)
    spectrum = np.abs(fft.fft(residuals, norm="ortho")).astype(np.float32)
    colored_noise = fft.ifft(fft.fft(white_noise) * spectrum)
    samples = signal + fit_noise_envelope(signal, residuals)(signal) * (
        colored_noise / math.sqrt(2) if np.iscomplexobj(residuals) else colored_noise.real
    )
    labels = training.labels[positions].copy()
    labels[:2] = labels[-2:] = UNKNOWN_SYMBOL  # The ISI is wrong at the boundaries between repetitions.
    labels = np.tile(labels, repeat_count)
    # Keep the cursor unchanged, so that a filter fitted to `training` also applies to the result.
    samples = StreamBuffer(samples.ravel().astype(rx_samples.dtype)).read(-training.period_start, samples.size)
    return replace(training, samples=samples, labels=labels, is_data_aided=labels != UNKNOWN_SYMBOL, posterior=None)
