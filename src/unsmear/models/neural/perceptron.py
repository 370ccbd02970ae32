"""The multilayer perceptron's weights: their layout, initialization and batch training."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels import network
from unsmear.kernels.vector import LANES, allocate_aligned, allocate_aligned_zeros, round_up_size
from unsmear.models.neural.optimizer import minimize_lbfgs

_MAX_COVARIANCE_SYMBOLS = 8192  # Bounds the run time. The whitening need only be approximate.
_DIAGONAL_LOADING = 0.01  # Of the largest eigenvalue. Keeps whitening from amplifying noise-only directions.
_MIN_EIGENVALUE = 1e-12  # Prevents division by zero for constant inputs.
_OUTPUT_GAIN = 3  # Output weight per unit of the parameter vector. Empirical: the prior must allow large logits.
_INPUT_WEIGHT_STD = 0.3  # Initial, times 1 / √inputs. Breaks the units' symmetry, but stays near the linear equalizer.
_OUTPUT_WEIGHT_STD = 0.03  # Initial. Small, so that the initial posterior is nearly uniform.
_MAX_INITIAL_BIAS = 1.2  # In units of the constellation's RMS amplitude: spans the decision thresholds.
_MSE_PRECISION_FACTOR = 0.1  # Weakens the prior for the squared error, which is smaller than the relative entropy.
_TOLERANCE = 0.02  # Decrease of the total loss per iteration: far below the loss of one symbol error.
_CONVEX_TOLERANCE = 1e-5  # The same with no hidden layer, where `Inference` assumes the exact optimum.


@dataclass(frozen=True)
class Network:
    """`input_count` real inputs, `hidden_count` hidden units (or 0), and a posterior over `modulation_order` symbols.

    The weights are one flat array: w, with a row for each input and then the biases; then v, with a row for each
    hidden unit and then the biases. A binary constellation requires only one output.
    """

    input_count: int
    hidden_count: int
    activation: str
    modulation_order: int

    @property
    def output_count(self) -> int:
        return 1 if self.modulation_order == 2 else self.modulation_order

    @property
    def weight_count(self) -> int:
        return (self.input_count + 1) * (self.hidden_count or self.output_count) + (
            self.hidden_count and (self.hidden_count + 1) * self.output_count
        )

    @cached_property
    def shape(self) -> network.NetworkShape:
        return self.hidden_count, network.ACTIVATIONS.index(self.activation), self.modulation_order

    @cached_property
    def packed_indices(self) -> Array:
        """The index of each weight in the kernels' padded layout."""
        stride = round_up_size(self.hidden_count or self.modulation_order)
        outputs = np.arange(self.modulation_order - self.output_count, self.modulation_order)
        w_indices = np.add.outer(
            stride * np.arange(self.input_count + 1), np.arange(self.hidden_count) if self.hidden_count else outputs
        )
        v_indices = np.vstack(
            [np.add.outer(np.arange(self.hidden_count), stride * outputs), stride * self.modulation_order + outputs]
        )
        return np.concatenate(
            [w_indices.ravel(), (self.input_count + 1) * stride + v_indices.ravel()][: 2 if self.hidden_count else 1]
        )

    def split_layers(self, weights: Array) -> tuple[Array, Array]:
        """Return views of w and v. With no hidden units, v is empty."""
        w_size = (self.input_count + 1) * (self.hidden_count or self.output_count)
        return weights[:w_size].reshape(self.input_count + 1, -1), weights[w_size:].reshape(-1, self.output_count)

    def compute_logit_sensitivity(self, weights: Array, points: Array) -> float:
        """Return the largest squared gradient, with respect to w, of the log-odds between two adjacent `points`.

        It assumes inputs of unit power and activations of unit slope, and is 0 if there are no hidden units.
        """
        v = self.split_layers(weights)[1][:-1]
        if self.output_count > 1:
            distances = np.abs(points[:, None] - points) + np.diag(np.full(len(points), np.inf))
            v = v - v[:, distances.argmin(axis=1)]
        return float((self.input_count + 1) * (v**2).sum(axis=0).max())

    def draw_weights(self, seed: int) -> Array:
        """Return initial weights, uniform in ±1 / √fan-in; zeros if there are no hidden units."""
        weights = np.random.default_rng(seed).uniform(-1, 1, len(self.packed_indices))
        for layer in self.split_layers(weights):
            layer *= bool(self.hidden_count) / math.sqrt(max(len(layer), 1))
        return weights

    def pack_weights(self, weights: Array | float) -> Array:
        """Return `weights` in the kernels' padded layout."""
        packed = allocate_aligned_zeros(round_up_size(int(self.packed_indices.max()) + 1))
        packed[self.packed_indices] = weights
        return packed

    def allocate_scratch(self) -> tuple[Array, Array]:
        """Return scratch arrays for the symbol-by-symbol kernels, and for the kernel that is vectorized over time."""
        scratch = allocate_aligned(network.WORK_ROW_COUNT, round_up_size(max(self.hidden_count, self.modulation_order)))
        scratch[:] = np.arange(scratch.shape[1])
        return scratch, allocate_aligned(round_up_size(self.hidden_count) + round_up_size(self.modulation_order), LANES)

    def compute_posterior(self, weights: Array, inputs: Array) -> Array:
        """Return the (n, M) posterior for (`input_count`, n) `inputs`."""
        input_rows, count = np.pad(inputs.astype(np.float32), ((0, 0), (0, LANES))), inputs.shape[1]
        posterior_rows = allocate_aligned(self.modulation_order, count + LANES)
        offsets = np.arange(self.input_count) * input_rows.shape[1]
        packed, scratch = self.pack_weights(weights), self.allocate_scratch()[1]
        network.compute_posteriors(
            packed, self.shape, input_rows.ravel(), offsets, 0, count, scratch, posterior_rows, 0
        )
        return posterior_rows[:, :count].T


class TrainingBatch:
    """(input count, n) `inputs` and their (n, M) target probabilities, in the kernels' layout."""

    def __init__(self, inputs: Array, targets: Array) -> None:
        self._inputs, self._offsets = inputs.astype(np.float32).ravel(), np.arange(len(inputs)) * len(targets)
        # Padded, because vector loads read past the last row.
        self._targets = np.pad(targets.astype(np.float32), ((0, LANES), (0, 0)))[: len(targets)]

    def compute_loss(self, net: Network, weights: Array, use_mse: bool) -> tuple[float, Array]:
        """Return the stochastic relative entropy (4), or half the squared error if `use_mse`, and its gradient."""
        packed, partial_sums = net.pack_weights(weights), net.pack_weights(0)
        negative_gradient, scratch = np.zeros(len(packed)), net.allocate_scratch()[0]
        loss = network.compute_loss_gradient(
            packed,
            net.shape,
            self._inputs,
            self._offsets,
            self._targets,
            use_mse,
            scratch,
            partial_sums,
            negative_gradient,
        )
        return loss, -negative_gradient[net.packed_indices]


class Reparameterization:
    """A linear map from a parameter vector to the weights, which preconditions the fit and makes the prior isotropic.

    Each unit's input weights are a multiple of the linear equalizer's `linear_weights`, plus `deviation_scale` times
    any whitened direction. So a small `deviation_scale` gives a memoryless nonlinearity after the linear equalizer, and
    a large one allows any decision boundary. `precision` is the inverse variance of the Gaussian prior.
    """

    def __init__(
        self, net: Network, inputs: Array, linear_weights: Array, gain: float, deviation_scale: float, precision: float
    ) -> None:
        # tanh a = 2 logistic(2a) - 1.
        activation_scale = 2.0 if net.hidden_count and net.activation == "logistic" else 1.0
        mean = inputs.mean(axis=1, dtype=float)
        centered = inputs[:, :_MAX_COVARIANCE_SYMBOLS] - mean[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(centered @ centered.T / centered.shape[1])
        deviations = np.sqrt(np.maximum(eigenvalues, 0) + _DIAGONAL_LOADING * eigenvalues[-1] + _MIN_EIGENVALUE)
        directions = np.hstack([gain * linear_weights.T, deviation_scale * eigenvectors / deviations])
        self._basis = np.block([[directions, np.zeros((net.input_count, 1))], [-mean @ directions, gain * np.ones(1)]])
        self._basis *= activation_scale
        self._net, self._linear_output_count = net, len(linear_weights)
        self._output_gain, self._precision = _OUTPUT_GAIN * activation_scale, precision
        self._first_layer_size = self._basis.shape[1] * (net.hidden_count or net.output_count)

    def draw_initial_point(self, seed: int) -> Array:
        """Return parameters whose hidden units threshold the linear equalizer's output at evenly spaced levels."""
        net, rng = self._net, np.random.default_rng(seed)
        if not net.hidden_count:
            return np.zeros(self._first_layer_size)
        layer = rng.normal(0, _INPUT_WEIGHT_STD / math.sqrt(net.input_count), (self._basis.shape[1], net.hidden_count))
        layer[np.arange(net.hidden_count) % self._linear_output_count, np.arange(net.hidden_count)] = 1
        layer[-1] = (
            np.linspace(-_MAX_INITIAL_BIAS, _MAX_INITIAL_BIAS, net.hidden_count)
            / math.sqrt(self._linear_output_count)
            * (net.hidden_count > 1)
        )
        return np.concatenate(
            [layer.ravel(), rng.normal(0, _OUTPUT_WEIGHT_STD, (net.hidden_count + 1) * net.output_count)]
        )

    def to_weights(self, point: Array) -> Array:
        """Return the network's weights for the parameter vector `point`."""
        first_layer = self._basis @ point[: self._first_layer_size].reshape(self._basis.shape[1], -1)
        return np.concatenate([first_layer.ravel(), self._output_gain * point[self._first_layer_size :]])

    def fit_point(self, initial_point: Array, batch: TrainingBatch, use_mse: bool, max_iterations: int) -> Array:
        """Return the MAP parameter vector for `batch`, by L-BFGS from `initial_point`."""
        precision = self._precision * (_MSE_PRECISION_FACTOR if use_mse else 1.0)

        def compute_objective(point: Array) -> tuple[float, Array]:
            loss, weight_gradient = batch.compute_loss(self._net, self.to_weights(point), use_mse)
            w_gradient, v_gradient = self._net.split_layers(weight_gradient)
            gradient = np.concatenate([(self._basis.T @ w_gradient).ravel(), self._output_gain * v_gradient.ravel()])
            return loss + precision * float(point @ point) / 2, gradient + precision * point

        return minimize_lbfgs(
            compute_objective,
            initial_point,
            max_iterations,
            tolerance=_TOLERANCE if self._net.hidden_count else _CONVEX_TOLERANCE,
        )
