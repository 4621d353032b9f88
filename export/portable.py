"""Rewrites of a traced graph, so that runtimes other than ONNX Runtime take it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

TRACED_OPSET, OPSET = 18, 15  # the lowest that PyTorch writes, and the highest that Unity reads
AXES_AS_ATTRIBUTE = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"}
# Attributes from after `OPSET`, which can go if they have these values.
DEFAULTS = {"antialias": 0, "keep_aspect_ratio_policy": b"stretch", "noop_with_empty_axes": 0}


def _with_opset(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    del model.opset_import[:]  # the quantiser lists domains that it has not used
    model.opset_import.add(domain="", version=version)
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    return model


def _for_opencv(graph: onnx.GraphProto, constants: dict[str, onnx.TensorProto]) -> None:
    """Rewrite three things that OpenCV 4 gets wrong.

    It adds only one axis at a time. It has no vectors either, so labels come as a column, and what they look
    up has an axis too many. And it reads a free batch as 0, which a broadcast makes 1, so that the two no
    longer join unless both are broadcast.
    """
    labels = {each.name for each in graph.input if len(each.type.tensor_type.shape.dim) == 1}
    lookups = (node for node in graph.node if node.op_type == "Gather" and node.input[1] in labels)
    tables = {node.output[0]: constants[node.input[0]] for node in lookups if node.input[0] in constants}
    looked_up = {name for name, table in tables.items() if len(table.dims) == 2}

    def follow(at: int, op: str, operand: list[int]) -> None:
        """Put an operator after a node, in the place of its output."""
        result = graph.node[at].output[0]
        graph.node[at].output[0] = before = f"{result}_before"
        graph.initializer.append(numpy_helper.from_array(np.array(operand, np.int64), f"{before}_operand"))
        graph.node.insert(at + 1, helper.make_node(op, [before, f"{before}_operand"], [result]))

    for at, node in reversed(list(enumerate(graph.node))):
        if node.output[0] in looked_up:
            follow(at, "Reshape", [-1, tables[node.output[0]].dims[1]])
        elif node.op_type == "Concat" and looked_up & {*node.input}:
            graph.initializer.append(numpy_helper.from_array(np.ones((1, 1), np.float32), f"{node.name}_one"))
            for number, value in enumerate(node.input):
                node.input[number] = name = f"{node.name}_part{number}"
                graph.node.insert(at, helper.make_node("Mul", [value, f"{node.name}_one"], [name]))
        elif node.op_type == "Unsqueeze" and node.input[1] in constants:
            first, *others = sorted(numpy_helper.to_array(constants[node.input[1]]).ravel().tolist())
            if others and first >= 0:
                for axis in reversed(others):
                    follow(at, "Unsqueeze", [axis])
                node.input[1] = f"{node.output[0]}_axis"
                graph.initializer.append(numpy_helper.from_array(np.array([first], np.int64), node.input[1]))


def lowered(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model at `OPSET`, or as it was traced if a user's own layer needs a later one."""
    (low := onnx.ModelProto()).CopyFrom(model)
    constants = {each.name: each for each in low.graph.initializer}
    for node in low.graph.node:
        kept = [  # without `num_outputs`, a split is into equal parts all the same
            each
            for each in node.attribute
            if each.name != "num_outputs" and DEFAULTS.get(each.name, ...) != helper.get_attribute_value(each)
        ]
        if node.op_type in AXES_AS_ATTRIBUTE and node.input[1:] and node.input[1] in constants:
            axes = numpy_helper.to_array(constants[node.input.pop()]).tolist()
            kept += [helper.make_attribute("axes", axes)] if axes else []
        del node.attribute[:]
        node.attribute.extend(kept)
    _for_opencv(low.graph, constants)
    used = {name for node in low.graph.node for name in node.input}
    for at in reversed(range(len(low.graph.initializer))):
        if low.graph.initializer[at].name not in used:
            del low.graph.initializer[at]
    try:
        onnx.checker.check_model(_with_opset(low, OPSET), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return _with_opset(model, TRACED_OPSET)
    return low
