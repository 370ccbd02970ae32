"""Each capture's genie-aided BER floor: the BER of a detector that knows every symbol except the one it decides.

The channel response is fitted to all transmitted symbols, tones and baseline wander are removed, and the residual is
whitened. A symbol is in error if moving it one level lowers the squared residual. No real receiver has this knowledge.
"""

import numpy as np
from timing import load_captures, print_table

import unsmear as us
from unsmear.detectors.disturbances import fit_disturbances
from unsmear.models.channel_response import apply_channel_response, fit_channel_response, get_response_span
from unsmear.models.shortening import fit_shortening_filter
from unsmear.models.training_set import TrainingSet
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

TEST_SPACING = 160  # Symbols. Responses this far apart do not overlap, so one pass tests them all.
WHITENER_ORDER = 12  # Taps of the linear predictor that whitens the noise; empirical.


def estimate_ber_floor(samples, tx_symbols, sps, constellation):
    symbol_count, points = len(tx_symbols), constellation.points
    training = TrainingSet.from_samples(
        constellation,
        sps,
        samples[: symbol_count * sps],
        tx_symbols.astype(np.int32),
        Normalization.from_samples(samples),
    )
    observed = training.samples[:, None]
    if sps > 1:
        shortening_filter = fit_shortening_filter(training.truncate_labels(2**16), range(32), max_degree=1).filter
        observed = shortening_filter.read_outputs(StreamBuffer(training.samples), Normalization(), 0, symbol_count)
    is_usable = training.compute_usable_mask(*get_response_span(training), 2 * TEST_SPACING, 2 * TEST_SPACING)
    response = fit_channel_response(training, observed, is_usable)
    signal = apply_channel_response(response, points[tx_symbols], symbol_count)
    residuals = (observed - signal) * is_usable[:, None]
    residuals = (residuals - fit_disturbances(residuals, signal, is_usable).estimate_waveform(residuals, signal))[:, 0]
    lagged = np.column_stack([np.roll(residuals, lag) for lag in range(1, WHITENER_ORDER + 1)])
    whitener = np.append(1, -np.linalg.lstsq(lagged, residuals, rcond=None)[0])
    whitened, is_error = np.convolve(residuals, whitener)[:symbol_count], np.zeros(symbol_count, bool)
    for phase in range(TEST_SPACING):
        test_indices = np.arange(TEST_SPACING + phase, symbol_count - TEST_SPACING, TEST_SPACING)
        for step in (-1, 1):
            perturbed = tx_symbols.copy()
            perturbed[test_indices] = np.clip(tx_symbols[test_indices] + step, 0, len(points) - 1)
            difference = apply_channel_response(response, points[perturbed], symbol_count) - signal
            change = np.convolve(difference[:, 0], whitener)[:symbol_count]
            is_error[test_indices] |= (
                np.add.reduceat(change * (2 * whitened - change), test_indices - TEST_SPACING // 4) > 1e-6
            )
    return is_error[is_usable].mean() / constellation.bits_per_symbol


def measure_captures():
    for file, samples, options in load_captures():
        if file.startswith(("uwoc", "imdd")) and options["train"] >= 10_000:
            result = us.equalize(samples, **options)
            tx_symbols = np.unique(options["reference"], return_inverse=True)[1][result.start :][: result.scored.stop]
            delay, ber = result.sync["delay"], result.summary()["ber"]
            ber_floor = estimate_ber_floor(
                samples[delay:].astype(float),
                tx_symbols[: (len(samples) - delay) // options["sps"]],
                options["sps"],
                result.constellation,
            )
            yield f"`{file}`", f"{ber:.2e}", f"{ber_floor:.2e}", f"{ber / ber_floor:.2f}"


if __name__ == "__main__":
    print_table(["Capture", "BER", "Floor", "Ratio"], measure_captures())
