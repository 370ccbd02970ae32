"""Large-sample inference for the perceptron with no hidden layer: section 4.1 of Adalı, Sönmez and Patel."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri, softmax

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError


@dataclass(frozen=True)
class Inference:
    """`weights` θ gives ln P(a) / P(0) = θ[a - 1]·(y, 1). `score` and `information` index θ in row-major order."""

    weights: Array
    score: Array
    information: Array

    @classmethod
    def from_weights(cls, weights: Array, inputs: Array, symbol_indices: Array) -> Self:
        """Compute S = Σ (x - p) ⊗ y and I = Σ (diag p - p pᵀ) ⊗ y yᵀ. The rows y of `inputs` end with a 1."""
        p = softmax(np.pad(inputs @ weights.T, ((0, 0), (1, 0))), axis=1)[:, 1:]
        errors = (symbol_indices[:, None] == np.arange(1, len(weights) + 1)) - p
        outputs = range(len(weights))
        blocks = [[(inputs.T * (p[:, a] * ((a == b) - p[:, b]))) @ inputs for b in outputs] for a in outputs]
        return cls(weights, (errors.T @ inputs).ravel(), np.block(blocks))

    @property
    def standard_errors(self) -> Array:
        """The square roots of the diagonal of the inverse Fisher information, in the shape of `weights`."""
        try:
            errors: Array = np.linalg.norm(np.linalg.inv(np.linalg.cholesky(self.information)), axis=0)
        except np.linalg.LinAlgError as error:
            raise InputError("the information matrix is singular: the block has too few errors") from error
        return errors.reshape(self.weights.shape)

    def intervals(self, confidence: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper confidence limits of each weight, from √n (θ̂ - θ) → N(0, Λ⁻¹)."""
        half_width = ndtri((1 + validation.validate_float(confidence, "confidence", 0, 1)) / 2) * self.standard_errors
        return self.weights - half_width, self.weights + half_width
