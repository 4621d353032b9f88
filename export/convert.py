"""Turns a module into a self-contained ONNX model, and proves that the two agree."""

import logging
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ganforge.export.description import Description, OnnxError
from ganforge.export.session import Session

OPSET = 18


def convert(
    module: nn.Module,
    description: Description,
    examples: Sequence[Tensor],
    other_sizes: Sequence[Tensor] = (),
) -> bytes:
    """The ONNX form of an eval-mode CPU module, checked on `examples` (one batch of two or more an input).

    With `other_sizes`, its one input is images [N, H, W, C] of any size, and those are checked too.
    """
    free = {0: "N", 1: "H", 2: "W"} if other_sizes else {0: "N"}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the exporter reports on libraries and operators that are not in use
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", "# The axis name: N will not be used")  # every input shares it
            program = torch.onnx.export(
                module,
                tuple(examples),
                input_names=list(description.inputs),
                output_names=list(description.outputs),
                dynamic_shapes=tuple(dict(free) for _ in examples),
                opset_version=OPSET,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # stack traces, which would ship the paths of this machine
    for axis, name in free.items():  # the exporter may know them only as formulas
        graph.output[0].type.tensor_type.shape.dim[axis].dim_param = name
    onnx.helper.set_model_props(model, description.to_metadata())
    data = model.SerializeToString()
    check(data, module, examples, *([images] for images in other_sizes))
    return data


@torch.no_grad()
def check(model: bytes, module: nn.Module, *cases: Sequence[Tensor]) -> None:
    """Compare outputs, alone and in a batch: dropout or batch statistics left on would differ in one."""
    session = Session(model)
    for examples in cases:
        expected = module(*examples)
        tolerance, unit = (1, " grey levels") if expected.dtype == torch.uint8 else (1e-3, "")
        expected = expected.numpy().astype(np.float64)
        for count in sorted({1, len(expected)}):
            error = np.abs(session(*(x[:count].numpy() for x in examples)) - expected[:count]).max()
            if not error <= tolerance:
                raise OnnxError(f"at batch {count} it differs from the network by {error:g}{unit}")
