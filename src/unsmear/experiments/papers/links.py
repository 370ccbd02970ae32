"""The channels used in the two papers."""

from dataclasses import dataclass

import numpy as np

from unsmear.channels import NMP, FIRChannel
from unsmear.core.arrays import Array

SAMPLES_PER_BIT = 8  # The oversampling factor in the LRE paper.
SQUARE_LAW = (1.0, -0.2)  # Coefficients of v - 0.2v², the nonlinearity in the order selection paper.


@dataclass(frozen=True)
class OrderChannel:
    """A BPSK test channel. `paper_sample_count` is the sample count that the order selection paper reports for it."""

    name: str
    paper_sample_count: int
    taps: tuple[float, ...]
    polynomial: tuple[float, ...] = (1.0,)

    @property
    def order(self) -> int:
        return len(self.taps) - 1

    def build_link(self, snr_db: float) -> FIRChannel:
        return FIRChannel("bpsk", self.taps, polynomial=self.polynomial, snr_db=snr_db)


ORDER_2_CHANNEL = OrderChannel("1 + 0.5z⁻¹ + 0.3z⁻²", 300, (1, 0.5, 0.3))
ORDER_5_CHANNEL = OrderChannel("1 + 0.5z⁻¹ + 0.4z⁻² + 0.3z⁻³ + 0.2z⁻⁴ + 0.1z⁻⁵", 3100, (1, 0.5, 0.4, 0.3, 0.2, 0.1))
ORDER_CHANNELS = (
    OrderChannel("1 + 0.5z⁻¹", 100, (1, 0.5)),
    ORDER_2_CHANNEL,  # The paper reports no sample count for it, so it uses that of the other order-2 channels.
    OrderChannel(f"{ORDER_2_CHANNEL.name}, then v - 0.2v²", 300, ORDER_2_CHANNEL.taps, SQUARE_LAW),
    OrderChannel("NMP: 0.3482 + 0.8704z⁻¹ + 0.3482z⁻², then v - 0.2v²", 300, **NMP.keywords),
    ORDER_5_CHANNEL,
)
# Not in the paper. Uses the paper's sample count for the nearest lower order.
SPARSE_CHANNELS = (OrderChannel("1 + 0.5z⁻³", 300, (1, 0, 0, 0.5)),)


def build_lre_link(snr_db: float) -> FIRChannel:
    """Return the link of the LRE paper: Nyquist pulses at 8 sps, 1 + 0.5z⁻⁶ + 0.25z⁻¹⁶, then v + 0.5v³."""
    taps = np.zeros(17)
    taps[[0, 6, 16]] = 1, 0.5, 0.25
    return FIRChannel("bpsk", taps, polynomial=(1, 0, 0.5), sps=SAMPLES_PER_BIT, pulse="rc", snr_db=snr_db)


def simulate_train_test(
    link: FIRChannel, training_count: int, test_count: int, seed: int
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Return independent training and test blocks, each as (rx_samples, tx_symbols)."""
    return link.simulate(training_count, seed=seed), link.simulate(test_count, seed=seed + 1)
