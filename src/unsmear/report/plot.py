"""`us.plot`: the report's plots. Each takes a `Result` and a Matplotlib `ax` (by default a new one), and returns `ax`.

A plot that cannot be drawn, such as `bursts` without a reference, raises `InputError` with the reason.
"""

from unsmear.report.error_plots import bursts, calibration, errors
from unsmear.report.signal_plots import constellation, eye, nonlinearity, order_scores, pulse, responses, spectrum
from unsmear.report.sync_plots import synchronization

__all__ = [
    "bursts",
    "calibration",
    "constellation",
    "errors",
    "eye",
    "nonlinearity",
    "order_scores",
    "pulse",
    "responses",
    "spectrum",
    "synchronization",
]
