"""A custom equalizer: a sparse FFE that keeps only its `kept` largest taps, like a SerDes with floating taps.

A subclass inherits streaming, adaptation, LLRs and serialization. In a checkout, run the conformance suite on it with

    pytest tests/test_conformance.py --equalizer custom_equalizer:SparseEqualizer
"""

import numpy as np

import unsmear as us
from unsmear.models.shortening import fit_features


class SparseEqualizer(us.LinearEqualizer):
    kind = "sparse"  # Identifies the class in saved files: us.load(path, SparseEqualizer).

    def __init__(self, constellation, *, kept=12, **options):
        super().__init__(constellation, **options)
        self.kept = kept

    @property
    def _settings(self):
        return {"kept": self.kept, **super()._settings}

    def _least_squares(self, training, memories):
        (dense_fit,) = super()._least_squares(training, memories)
        tap_indices = np.sort(np.argsort(-np.abs(dense_fit.filter.weights[0]))[: self.kept])
        return [fit_features(training, dense_fit.filter.features.subset(tap_indices), dense_fit.memory)]


if __name__ == "__main__":
    link = us.channels.FIRChannel("pam4", [1, 0.15, *[0] * 30, 0.25], snr_db=20)  # A late reflection.
    samples, tx_symbols = link.simulate(100_000)
    for equalizer in (us.LinearEqualizer("pam4", taps=8), SparseEqualizer("pam4", taps=None, kept=8)):
        result = us.equalize(samples, reference=tx_symbols, equalizer=equalizer)
        print(f"{equalizer.kind}: {equalizer.cost.multiplications} multiplications, BER {result.summary()['ber']:.1e}")
