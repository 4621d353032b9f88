"""Smaller and faster variants of a float32 model, in standard operators."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxscript import ir
from onnxscript.optimizer import remove_unused_nodes

from ganforge.export.transposed import as_phases, is_one_pixel

MIN_CHANNELS = 16  # the image layers are a small part of the work, and would be most of the error
MIN_VALUES = {"fp16": 256, "int8": 8192}  # in a weight that is worth rounding
FOLLOWERS = ("Relu", "Concat", "DepthToSpace")  # they stay in integers if all their inputs are


def _weight(node: Any) -> np.ndarray | None:
    """Return the constant weight of a convolution or a matrix product."""
    if node.op_type not in ("Conv", "ConvTranspose", "MatMul", "Gemm") or node.inputs[1].const_value is None:
        return None
    return node.inputs[1].const_value.numpy()


def round_weights(model: ir.Model, precision: str) -> None:
    """Store the weights in `precision`. A runtime widens them once, as it opens the file."""
    for node in list(model.graph):
        if (weight := _weight(node)) is None or weight.size < MIN_VALUES[precision]:
            continue
        if precision == "fp16":
            stored, scale = weight.astype(np.float16), None
        else:
            outputs_first = node.op_type == "Conv" or node.attributes.get_int("transB")
            output_axis = 0 if outputs_first else 1 if node.op_type == "ConvTranspose" else weight.ndim - 1
            others = tuple(axis for axis in range(weight.ndim) if axis != output_axis)
            scale = np.abs(weight).max(others, keepdims=True).clip(min=1e-30) / 127
            stored = (weight / scale).round().astype(np.int8)
        tape, name = ir.tape.Tape(), node.outputs[0].name
        value = tape.initializer(ir.tensor(stored), f"{name}_{precision}")
        value = tape.op("Cast", [value], {"to": ir.DataType.FLOAT})
        if scale is not None:  # not DequantizeLinear, which ONNX Runtime would repeat in every call
            value = tape.op("Mul", [value, tape.initializer(ir.tensor(scale), f"{name}_weight_scale")])
        for initializer in tape.initializers:
            model.graph.register_initializer(initializer)
        model.graph.insert_before(node, tape.nodes)
        node.replace_input_with(1, value)
    remove_unused_nodes(model)


def quantized(model: ir.Model, calibration: Iterable[dict[str, np.ndarray]]) -> ir.Model:
    """Return the model with its wide convolutions in 8 bits, over the ranges that `calibration` reaches."""
    from onnxruntime.quantization import QuantType, quantize_static

    as_phases(model, MIN_CHANNELS)
    chosen: list[ir.Node] = []
    for node in model.graph:
        if node.op_type == "Conv":
            weight = _weight(node)
            wide = weight is not None and min(weight.shape[:2]) >= MIN_CHANNELS
            if wide and not is_one_pixel(node.inputs[0]):  # there, a class's small vector would be lost
                chosen.append(node)
        elif node.op_type in FOLLOWERS and all(x and x.producer() in chosen for x in node.inputs):
            chosen.append(node)
    if not chosen:
        return model
    model.metadata_props["onnx.quant.pre_process"] = "onnxruntime.quant"  # the exporter has optimised it
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            ir.to_proto(model),
            path := Path(folder, "model.onnx"),
            SimpleNamespace(get_next=partial(next, iter(calibration), None)),
            op_types_to_quantize=sorted({node.op_type for node in chosen}),
            nodes_to_quantize=[node.name for node in chosen],
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit filters: with 8, sums saturate on an x86 CPU that has no VNNI
        )
        return ir.from_proto(onnx.load(path))
