"""Section 4.2 of Adalı, Sönmez and Patel: the gradient at an output that has saturated at the wrong extreme."""

import numpy as np

from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, get_paper_verdict
from unsmear.models.neural.perceptron import Network, TrainingBatch
from unsmear.report.line_charts import Chart, Curve, Panel

_MAX_LOGIT, _LOGIT_COUNT = 12, 49  # Steps of 0.25, up to an output within 1e-5 of saturation.
_MIN_LRE_GRADIENT = 0.49  # Just below the theoretical minimum of 0.5, at a logit of 0.
_MAX_VANISHED_GRADIENT = 1e-3  # An MSE gradient below this at `_MAX_LOGIT` counts as vanished.


def compute_output_gradient(logit: float, use_mse: bool) -> float:
    """Return |∂ loss / ∂ bias| for a perceptron that outputs `logit` for symbol 1 when symbol 0 was transmitted."""
    perceptron, batch = Network(1, 0, "tanh", 2), TrainingBatch(np.ones((1, 1)), np.array([[1.0, 0.0]]))
    return abs(float(batch.compute_loss(perceptron, np.array([logit, 0.0]), use_mse)[1][-1]))


def run_experiment(config: TrialConfig) -> ExperimentResult:
    logits = np.linspace(0, _MAX_LOGIT, _LOGIT_COUNT)
    lre_gradients, mse_gradients = (
        [compute_output_gradient(logit, use_mse) for logit in logits] for use_mse in (False, True)
    )
    claim = Claim(
        "Well-formedness",
        "At a wrong output LRE's gradient stays bounded away from zero, and MSE's vanishes",
        f"LRE's is never below {min(lre_gradients):.2f}; "
        f"MSE's falls to {mse_gradients[-1]:.0e} at a logit of {logits[-1]:g}",
        f"{len(logits)} logits, no randomness",
        get_paper_verdict(min(lre_gradients) > _MIN_LRE_GRADIENT and mse_gradients[-1] < _MAX_VANISHED_GRADIENT),
    )
    curves = [Curve("LRE", logits, lre_gradients), Curve("MSE", logits, mse_gradients)]
    panel = Panel("A perceptron with no hidden layer", "Logit of the wrong symbol", "Size of the gradient", curves, "y")
    method = "The gradient that training uses, with respect to the output's bias."
    charts = {"lre-well-formedness": Chart("Saturation at the wrong extreme", [panel])}
    return ExperimentResult("Adalı, Sönmez and Patel: dynamics", method, [claim], charts)
