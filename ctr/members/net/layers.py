"""The network's dense layers (linear, gated residual blocks, output), with backpropagation and Adam.

    h = x W + b;  for each block, h += relu(h A + a) * (1 + h B + c);  logit = h . u

The product of two maps of `h` is what lets embeddings interact, as in DCN's cross layers. The matrix product
is a kernel of our own, because BLAS rounds a row differently for each batch size and number of threads.

A name such as `by_hidden` means the gradient with respect to `hidden`.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ctr._core.jit import fast_kernel
from ctr._core.simd import WIDE, load16, load_wide, splat16, splat_wide, store, total
from ctr.dataset.rows import NUMBER, Array

UNIT = 32
"""The width of every layer is a multiple of this."""
# Adam's beta 1, beta 2 and epsilon.
_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.999
_EPSILON = 1e-6


def shapes(inputs: int, hidden: int, blocks: int) -> list[tuple[int, int]]:
    """Return the shape of each layer's matrix. Its last row is the bias, except that the output has none."""
    return [(inputs + 1, hidden), *[(hidden + 1, 2 * hidden)] * blocks, (1, hidden)]


def views(flat: Array, of: list[tuple[int, int]]) -> list[Array]:
    """Return views of a flat array of weights or gradients: one matrix for each of the shapes in `of`."""
    ends = list(accumulate(map(math.prod, of)))
    return [flat[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(of, ends, strict=True)]


def initialise(layers: list[Array], seed: int) -> None:
    """Draw random weights, with a variance of 1 / inputs so that each layer keeps the scale of its inputs."""
    random = np.random.default_rng(seed)
    for layer in layers[:-1]:
        layer[:-1] = random.normal(0, (len(layer) - 1) ** -0.5, layer[:-1].shape)
    layers[-1][:] = random.normal(0, layers[-1].size ** -0.5, layers[-1].shape)


@dataclass(slots=True)
class Activations:
    """The values from a forward pass that the backward pass needs."""

    inputs: Array  # (rows, inputs)
    hidden: list[Array]  # (rows, hidden): before each block, and after the last
    gates: list[Array]  # (rows, 2 * hidden): each block's two maps, side by side
    logits: Array


def forward(layers: list[Array], inputs: Array) -> Activations:
    """Run the network on `inputs`, of shape (rows, inputs)."""
    return _from_hidden(layers, inputs, _linear(inputs, layers[0]))


def path_gradient(layers: list[Array], start: Array, inputs: Array, steps: int) -> Array:
    """Return the logit's mean gradient with respect to the inputs along a line, for integrated gradients.

    Each row's line runs from the single row `start` to its inputs, and is sampled at `steps` midpoints.
    """
    origin = _linear(start, layers[0])
    end = _linear(inputs, layers[0])
    mean = np.zeros((len(inputs), layers[-1].size), NUMBER)
    for step in range(steps):  # the first layer is linear, so its outputs follow a line too
        activations = _from_hidden(layers, inputs, origin + NUMBER((step + 0.5) / steps) * (end - origin))
        by_hidden = layers[-1].repeat(len(inputs), axis=0) / NUMBER(steps)
        for gates, block in reversed(list(zip(activations.gates, layers[1:], strict=False))):
            by_gates = np.empty_like(gates)
            _gate_gradient(gates, by_hidden, by_gates)
            _add_product(by_gates, block[:-1].T.copy(), by_hidden)
        mean += by_hidden
    by_inputs = np.zeros_like(inputs)
    _add_product(mean, layers[0][:-1].T.copy(), by_inputs)
    return by_inputs


def _from_hidden(layers: list[Array], inputs: Array, first_hidden: Array) -> Activations:
    """Finish a forward pass, given the output of the first layer."""
    _, *blocks, output = layers
    hidden = [first_hidden]
    gates = []
    logits = np.empty(len(inputs))
    for block in blocks:
        gates.append(_linear(hidden[-1], block))
        hidden.append(np.empty_like(hidden[-1]))
        _gate(hidden[-2], gates[-1], hidden[-1])
    _dot(hidden[-1], output, logits)
    return Activations(inputs, hidden, gates, logits)


def backward(layers: list[Array], activations: Activations, error: Array, gradients: list[Array]) -> Array:
    """Backpropagate `error`, the loss's gradient with respect to each logit.

    Add each layer's gradient to `gradients`, and return the gradient with respect to the inputs.
    """
    _add_product(error[None], activations.hidden[-1], gradients[-1])
    by_hidden = error[:, None] * layers[-1]
    for block in reversed(range(len(activations.gates))):
        by_gates = np.empty_like(activations.gates[block])
        _gate_gradient(activations.gates[block], by_hidden, by_gates)
        block_input = activations.hidden[block]
        _linear_gradient(block_input, layers[1 + block], by_gates, gradients[1 + block], by_hidden)
    by_inputs = np.zeros_like(activations.inputs)
    _linear_gradient(activations.inputs, layers[0], by_hidden, gradients[0], by_inputs)
    return by_inputs


def adam(weights: Array, moments: Array, gradient: Array, rate: float, steps: int) -> None:
    """Apply one Adam update in place. `steps` counts the updates so far, this one included.

    `moments` has two rows: the running means of the gradient and of its square.
    """
    _adam(weights, moments[0], moments[1], gradient, rate, 1 / (1 - _SQUARES_MOMENTUM**steps))


def _linear(inputs: Array, layer: Array) -> Array:
    outputs = layer[-1:].repeat(len(inputs), axis=0)
    _add_product(inputs, layer[:-1], outputs)
    return outputs


def _linear_gradient(
    inputs: Array, layer: Array, by_outputs: Array, by_layer: Array, by_inputs: Array
) -> None:
    """Backpropagate through a linear layer, adding to `by_layer` and `by_inputs`."""
    _add_product(inputs.T, by_outputs, by_layer[:-1])
    by_layer[-1] += by_outputs.sum(axis=0)
    _add_product(by_outputs, layer[:-1].T.copy(), by_inputs)


@fast_kernel
def _add_product(left: Array, right: Array, out: Array) -> None:
    """Compute `out += left @ right`, six rows at a time. A last tile with fewer rows repeats the last row."""
    width = np.uint64(out.shape[1])
    last = len(out) - 1
    for column in range(np.uint64(0), width, np.uint64(WIDE)):
        for row in range(0, len(out), 6):
            r0, r1, r2 = np.uint64(row), np.uint64(min(row + 1, last)), np.uint64(min(row + 2, last))
            r3, r4 = np.uint64(min(row + 3, last)), np.uint64(min(row + 4, last))
            r5 = np.uint64(min(row + 5, last))
            s0, s1 = load_wide(out, r0 * width + column), load_wide(out, r1 * width + column)
            s2, s3 = load_wide(out, r2 * width + column), load_wide(out, r3 * width + column)
            s4, s5 = load_wide(out, r4 * width + column), load_wide(out, r5 * width + column)
            for inner in range(np.uint64(len(right))):
                weights = load_wide(right, inner * width + column)
                s0 += splat_wide(left[r0, inner]) * weights
                s1 += splat_wide(left[r1, inner]) * weights
                s2 += splat_wide(left[r2, inner]) * weights
                s3 += splat_wide(left[r3, inner]) * weights
                s4 += splat_wide(left[r4, inner]) * weights
                s5 += splat_wide(left[r5, inner]) * weights
            store(out, r0 * width + column, s0)
            store(out, r1 * width + column, s1)
            store(out, r2 * width + column, s2)
            store(out, r3 * width + column, s3)
            store(out, r4 * width + column, s4)
            store(out, r5 * width + column, s5)


@fast_kernel
def _gate(before: Array, gates: Array, after: Array) -> None:
    width = np.uint64(before.shape[1])
    for row in range(len(before)):
        for unit in range(width):
            opened = max(gates[row, unit], NUMBER(0))
            after[row, unit] = before[row, unit] + opened * (NUMBER(1) + gates[row, width + unit])


@fast_kernel
def _gate_gradient(gates: Array, by_after: Array, by_gates: Array) -> None:
    width = np.uint64(by_after.shape[1])
    for row in range(len(gates)):
        for unit in range(width):
            through = by_after[row, unit] if gates[row, unit] > 0 else NUMBER(0)
            by_gates[row, unit] = through * (NUMBER(1) + gates[row, width + unit])
            by_gates[row, width + unit] = through * gates[row, unit]


@fast_kernel
def _dot(hidden: Array, output: Array, logits: Array) -> None:
    width = hidden.shape[1]
    for row in range(len(hidden)):
        sums = splat16(0)
        for lane in range(0, width, 16):
            sums += load16(hidden, row * width + lane) * load16(output, lane)
        logits[row] = total(sums)


@fast_kernel
def _adam(weights: Array, mean: Array, square: Array, gradient: Array, rate: float, unbias: float) -> None:
    for i in range(len(weights)):
        # The floor keeps the moments of a unit with no gradient from decaying into slow denormal numbers.
        floored = gradient[i] + NUMBER(1e-15)
        mean[i] += NUMBER(1 - _MOMENTUM) * (floored - mean[i])
        square[i] += NUMBER(1 - _SQUARES_MOMENTUM) * (floored * floored - square[i])
        weights[i] -= NUMBER(rate) * mean[i] / (np.sqrt(square[i] * NUMBER(unbias)) + NUMBER(_EPSILON))
