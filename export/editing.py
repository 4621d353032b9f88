"""Rebuilds an ONNX graph node by node."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Editor:
    """Nodes that are added go, in order, before the one that `rewrite` is visiting."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.graph = graph = model.graph
        self.weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        values = (*graph.input, *graph.value_info, *graph.output)
        # A dimension that is only known when the graph runs is 0.
        self.shapes = {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input:
                self.readers.setdefault(name, []).append(node)
        self._names = (f"{prefix}_{number}" for number in itertools.count())
        self._nodes: list[onnx.NodeProto] = []
        self._made: set[str] = set()

    def constant(self, values: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(values, name := next(self._names)))
        return name

    def add(self, operator: str, *inputs: str | np.ndarray, output: str = "", **attributes: Any) -> str:
        name, given = next(self._names), [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self._nodes.append(helper.make_node(operator, given, [output or name], name, **attributes))
        self._made.add(output or name)
        return output or name

    def rewrite(self, replace: Callable[[onnx.NodeProto], object]) -> None:
        """A node is dropped once an added one makes its output, and a weight once nothing reads it."""
        for node in self.graph.node:
            replace(node)
            if node.output[0] not in self._made:
                self._nodes.append(node)
        needed, kept = {output.name for output in self.graph.output}, list[onnx.NodeProto]()
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        made = {name for node in kept for name in node.output}
        parts: tuple[tuple[Any, list[Any]], ...] = (
            (self.graph.node, kept[::-1]),
            (self.graph.initializer, [w for w in self.graph.initializer if w.name in needed - made]),
            (self.graph.value_info, [value for value in self.graph.value_info if value.name in made]),
        )
        for field, items in parts:
            del field[:]
            field.extend(items)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
