"""Reproductions of the experiments in the two papers, and experiments on unsmear's extensions."""

from unsmear.experiments.papers.suite import reproduce_papers

__all__ = ["reproduce_papers"]
