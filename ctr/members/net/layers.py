"""The dense layers: a linear one, gated residual blocks, and the output. Forward, backward and Adam.

    h = x W + b;  for each block, h += relu(h A + a) * (1 + h B + c);  logit = h . u

The product of two maps of `h` is what lets embeddings interact, as in DCN's cross layers. The matrix product
is a kernel of our own, because BLAS rounds a row differently in each size of batch and number of threads.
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
_MOMENTUM, _SQUARES_MOMENTUM, _EPSILON = 0.9, 0.999, 1e-6


def shapes(inputs: int, hidden: int, blocks: int) -> list[tuple[int, int]]:
    """Of each layer's weights, whose last row is its bias; then of the output's, which has none."""
    return [(inputs + 1, hidden), *[(hidden + 1, 2 * hidden)] * blocks, (1, hidden)]


def views(flat: Array, of: list[tuple[int, int]]) -> list[Array]:
    """One array of all the weights, or of their gradients, as a matrix for each layer."""
    ends = list(accumulate(map(math.prod, of)))
    return [flat[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(of, ends, strict=True)]


def initialise(layers: list[Array], seed: int) -> None:
    """Weights that keep the scale of their inputs."""
    random = np.random.default_rng(seed)
    for layer in layers[:-1]:
        layer[:-1] = random.normal(0, (len(layer) - 1) ** -0.5, layer[:-1].shape)
    layers[-1][:] = random.normal(0, layers[-1].size ** -0.5, layers[-1].shape)


@dataclass(slots=True)
class Activations:
    """What a forward pass leaves for the backward one."""

    inputs: Array  # (rows, inputs)
    hidden: list[Array]  # (rows, hidden): before each block, and after the last
    gates: list[Array]  # (rows, 2 * hidden): each block's two maps, side by side
    logits: Array


def forward(layers: list[Array], inputs: Array) -> Activations:
    return _from_hidden(layers, inputs, _linear(inputs, layers[0]))


def path_gradient(layers: list[Array], start: Array, inputs: Array, steps: int) -> Array:
    """The logit's mean gradient by the inputs, along the line from the one row `start` to each of them."""
    origin, end, mean = (
        _linear(start, layers[0]),
        _linear(inputs, layers[0]),
        np.zeros((len(inputs), layers[-1].size), NUMBER),
    )
    for step in range(steps):  # the first layer is linear, so its outputs follow a line too
        seen = _from_hidden(layers, inputs, origin + NUMBER((step + 0.5) / steps) * (end - origin))
        by_hidden = layers[-1].repeat(len(inputs), axis=0) / NUMBER(steps)
        for gates, block in reversed(list(zip(seen.gates, layers[1:], strict=False))):
            by_gates = np.empty_like(gates)
            _gate_gradient(gates, by_hidden, by_gates)
            _add_product(by_gates, block[:-1].T.copy(), by_hidden)
        mean += by_hidden
    by_inputs = np.zeros_like(inputs)
    _add_product(mean, layers[0][:-1].T.copy(), by_inputs)
    return by_inputs


def _from_hidden(layers: list[Array], inputs: Array, first: Array) -> Activations:
    _, *blocks, output = layers
    hidden, gates, logits = [first], [], np.empty(len(inputs))
    for block in blocks:
        gates.append(_linear(hidden[-1], block))
        hidden.append(np.empty_like(hidden[-1]))
        _gate(hidden[-2], gates[-1], hidden[-1])
    _dot(hidden[-1], output, logits)
    return Activations(inputs, hidden, gates, logits)


def backward(layers: list[Array], seen: Activations, error: Array, gradients: list[Array]) -> Array:
    """Add to the `gradients`, and return those of the inputs. `error` is the gradient of each logit."""
    _add_product(error[None], seen.hidden[-1], gradients[-1])
    by_hidden = error[:, None] * layers[-1]
    for block in reversed(range(len(seen.gates))):
        by_gates = np.empty_like(seen.gates[block])
        _gate_gradient(seen.gates[block], by_hidden, by_gates)
        _linear_gradient(seen.hidden[block], layers[1 + block], by_gates, gradients[1 + block], by_hidden)
    by_inputs = np.zeros_like(seen.inputs)
    _linear_gradient(seen.inputs, layers[0], by_hidden, gradients[0], by_inputs)
    return by_inputs


def adam(weights: Array, moments: Array, gradient: Array, rate: float, steps: int) -> None:
    """Adam's update number `steps`. `moments` has a row for the gradient's mean, and one for its square's."""
    _adam(weights, moments[0], moments[1], gradient, rate, 1 / (1 - _SQUARES_MOMENTUM**steps))


def _linear(inputs: Array, layer: Array) -> Array:
    outputs = layer[-1:].repeat(len(inputs), axis=0)
    _add_product(inputs, layer[:-1], outputs)
    return outputs


def _linear_gradient(
    inputs: Array, layer: Array, by_outputs: Array, by_layer: Array, by_inputs: Array
) -> None:
    _add_product(inputs.T, by_outputs, by_layer[:-1])
    by_layer[-1] += by_outputs.sum(axis=0)
    _add_product(by_outputs, layer[:-1].T.copy(), by_inputs)


@fast_kernel
def _add_product(left: Array, right: Array, out: Array) -> None:
    """`out += left @ right`, six rows at a time. A last tile with fewer repeats the last row."""
    width, last = np.uint64(out.shape[1]), len(out) - 1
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
    for at in range(len(weights)):
        # The floor keeps the moments of a unit with no gradient from decaying into slow denormal numbers.
        own = gradient[at] + NUMBER(1e-15)
        mean[at] += NUMBER(1 - _MOMENTUM) * (own - mean[at])
        square[at] += NUMBER(1 - _SQUARES_MOMENTUM) * (own * own - square[at])
        weights[at] -= NUMBER(rate) * mean[at] / (np.sqrt(square[at] * NUMBER(unbias)) + NUMBER(_EPSILON))
