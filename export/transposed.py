"""Exact rewrites of ConvTranspose, as operators that runtimes do better."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnxscript import ir
from onnxscript.rewriter import rewrite
from onnxscript.rewriter.pattern import RewriteRule


class Layer(NamedTuple):
    """A 2D ConvTranspose with constant weights, and no groups or dilation."""

    weight: np.ndarray  # [inputs, outputs, H, W]
    bias: np.ndarray
    strides: list[int]
    pads: list[int]
    output_padding: list[int]


def _layer(output: Any) -> Layer | None:
    """Return the layer that computes `output`, or None if it is not of that kind."""
    node = output.producer()
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    tensors = [value.const_value for value in node.inputs[1:]]
    if None in tensors or given["group"] != 1 or list(given["dilations"]) != [1, 1]:
        return None
    weight = tensors[0].numpy()
    bias = tensors[1].numpy() if len(tensors) > 1 else np.zeros(weight.shape[1], weight.dtype)
    return Layer(weight, bias, given["strides"], given["pads"], given["output_padding"])


def is_one_pixel(value: Any) -> bool:
    return value.shape is not None and value.shape[2:] == (1, 1)


def _transposed(op: Any, x: Any) -> Any:
    return op.ConvTranspose(x, _allow_other_inputs=True, _outputs=["y"])


def _product(op: Any, x: Any, y: Any) -> Any:
    layer = _layer(y)
    if not layer or not is_one_pixel(x) or any(layer.pads) or any(layer.output_padding):
        return None
    weight = layer.weight
    matrix = op.initializer(ir.tensor(weight.reshape(len(weight), -1)), f"{y.name}_matrix")
    bias = op.initializer(ir.tensor(layer.bias.repeat(weight[0, 0].size)), f"{y.name}_bias")
    shape = op.initializer(ir.tensor(np.array([-1, *weight.shape[1:]], np.int64)), f"{y.name}_shape")
    return op.Reshape(op.Gemm(op.Flatten(x), matrix, bias), shape)


def _phases(op: Any, x: Any, y: Any, min_channels: int, relu: bool) -> Any:
    if not (layer := _layer(y)) or min(layer.weight.shape[:2]) < min_channels:
        return None
    geometry = (layer.weight.shape[2:], layer.strides, layer.pads, layer.output_padding)
    k, stride, pad, extra = (sides[0] for sides in geometry)
    if any(len(set(sides)) > 1 for sides in geometry) or k - 2 * pad + extra != stride:
        return None
    taps = [range((place + pad) % stride, k, stride)[::-1] for place in range(stride)]
    if not all(each and each[-1] <= place + pad <= each[0] for place, each in enumerate(taps)):
        return None
    phases = []
    for (i, rows), (j, columns) in itertools.product(enumerate(taps), repeat=2):
        pads = [rows[0] - i - pad, columns[0] - j - pad, i + pad - rows[-1], j + pad - columns[-1]]
        filters = layer.weight[:, :, rows][:, :, :, columns].swapaxes(0, 1)
        weight = op.initializer(ir.tensor(filters), f"{y.name}_weight_{i}_{j}")
        bias = op.initializer(ir.tensor(layer.bias), f"{y.name}_bias_{i}_{j}")
        phase = op.Conv(x, weight, bias, pads=[each // stride for each in pads])
        phases.append(op.Relu(phase) if relu else phase)
    return op.DepthToSpace(op.Concat(*phases, axis=1), blocksize=stride)


def as_products(model: ir.Model) -> None:
    """Rewrite those on a single pixel as matrix products, whose weights a runtime lays out only once."""
    rewrite(model, [RewriteRule(_transposed, _product)])


def as_phases(model: ir.Model, min_channels: int) -> None:
    """Rewrite each as a convolution for each place in a stride x stride cell, which has a fast integer form.

    A ReLU moves up beside each convolution, so that no level is spent on values that it would drop.
    """
    phases = partial(_phases, min_channels=min_channels)
    rewrite(model, [RewriteRule(lambda op, x: op.Relu(_transposed(op, x)), partial(phases, relu=True))])
    rewrite(model, [RewriteRule(_transposed, partial(phases, relu=False))])
