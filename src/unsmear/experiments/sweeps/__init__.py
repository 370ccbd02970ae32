"""Monte Carlo BER sweeps over links, equalizers and SNRs. Each point runs to an error count or a bit budget."""

from unsmear.experiments.sweeps.accumulator import Row
from unsmear.experiments.sweeps.experiment import Experiment
from unsmear.experiments.sweeps.runner import run_sweep

__all__ = ["Experiment", "Row", "run_sweep"]
