"""Smaller and faster variants of a float32 model, in standard operators."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from ganforge.export.editing import Editor, attributes
from ganforge.export.transposed import as_phases

NARROWEST = 16  # channels: the image layers are a small part of the work, and would be most of the error
SMALLEST = {"fp16": 256, "int8": 8192}  # values in a weight that is worth rounding


def _output_axis(node: onnx.NodeProto) -> int | None:
    """Of a node's second input, if that is a weight."""
    axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1, "Gemm": 1 - attributes(node).get("transB", 0)}
    return axes.get(node.op_type)


def round_weights(model: onnx.ModelProto, precision: str) -> None:
    """Stores the weights in `precision`. A runtime widens them once, as it opens the file."""
    editor = Editor(model, "stored")

    def store(node: onnx.NodeProto) -> None:
        if (axis := _output_axis(node)) is None or (weight := editor.weights.get(node.input[1])) is None:
            return
        if weight.size < SMALLEST[precision]:
            return
        widened = partial(editor.add, "Cast", to=onnx.TensorProto.FLOAT)
        if precision == "fp16":
            node.input[1] = widened(weight.astype(np.float16))
        else:  # not DequantizeLinear, which ONNX Runtime would repeat in every call
            others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
            scale = np.abs(weight).max(others, keepdims=True).clip(min=1e-30) / 127
            node.input[1] = editor.add("Mul", widened((weight / scale).round().astype(np.int8)), scale)

    editor.rewrite(store)


def in_integers(model: onnx.ModelProto, typical: Iterable[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Its wide convolutions computed in 8 bits, over the ranges that these batches of inputs reach."""
    from onnxruntime.quantization import QuantType, quantize_static

    editor = Editor(model, "phase")
    editor.rewrite(partial(as_phases, editor, narrowest=NARROWEST))
    editor, chosen = Editor(model, ""), list[onnx.NodeProto]()
    for node in model.graph.node:
        if node.op_type == "Conv":
            weight = editor.weights.get(node.input[1])
            wanted = weight is not None and min(weight.shape[:2]) >= NARROWEST
            wanted &= editor.shapes.get(node.input[0], [])[2:] != [
                1,
                1,
            ]  # a class's small vector would be lost
        else:
            follows = all(any(name in each.output for each in chosen) for name in node.input)
            wanted = follows and node.op_type in ("Relu", "Concat", "DepthToSpace")
        chosen += [node] * wanted
    if not chosen:
        return model
    model.metadata_props.add(key="onnx.quant.pre_process", value="onnxruntime.quant")  # the exporter has
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            model,
            path := Path(folder, "model.onnx"),
            SimpleNamespace(get_next=partial(next, iter(typical), None)),
            op_types_to_quantize=sorted({node.op_type for node in chosen}),
            nodes_to_quantize=[node.name for node in chosen],
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit filters: with 8, sums saturate on an x86 CPU that has no VNNI
        )
        return onnx.load(path)
