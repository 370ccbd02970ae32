"""OptiCommPy's equalizers, called as its documentation specifies."""

import numpy as np
from optic.dsp import equalization
from optic.utils import parameters


def run_equalizer(
    family, sizes, samples, tx_symbols, constellation, *, step, training_length, pass_count=1, adapt=True
):
    """Return the outputs of `ffe`, `dfe` or `volterra`. `samples[k]` must hold the main cursor of symbol k."""
    settings = parameters()
    size_names = {"ffe": ["nTaps"], "dfe": ["nTapsFF", "nTapsFB"], "volterra": ["n1Taps", "n2Taps", "n3Taps"]}[family]
    vars(settings).update(
        zip(size_names, sizes, strict=True), order=3, mu=step, nTrain=training_length, preconvIters=pass_count
    )
    settings.M, settings.constType = len(constellation), "qam" if constellation.is_complex else "pam"
    settings.prec = np.complex64 if constellation.is_complex else np.float32
    settings.trainingMode = "fulltime" if adapt else "data-aided"
    return getattr(equalization, family)(samples - samples.mean(), constellation.points[tx_symbols], settings)[0]
