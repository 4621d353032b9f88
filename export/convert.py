"""Turns a module into a self-contained ONNX model, and measures how well the two agree."""

import logging
import timeit
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn

from ganforge.export import portable
from ganforge.export.description import Description, OnnxError, sealed
from ganforge.export.precision import quantized, round_weights
from ganforge.export.session import Session
from ganforge.export.transposed import as_products

Batch = Sequence[Tensor]  # one tensor for each input
# fp32 is held to these at its worst, and a rounded file on average.
LEVEL_LIMITS = {"fp32": 1, "fp16": 0.5, "int8": 4}
PROBABILITY_LIMITS = {"fp32": 1e-3, "fp16": 0.005, "int8": 0.05}
TIMING_SECONDS = 0.5


class Converted(NamedTuple):
    data: bytes
    mean_error: float  # against the module, in the units of its output
    worst_error: float
    rate: float  # items a second on this CPU, in the first of the batches that it was checked on
    exact_rate: float  # and that of the fp32 model


def convert(
    module: nn.Module, description: Description, cases: Sequence[Batch], *, any_size: bool = False,
    typical: Sequence[Batch] = (),
) -> Converted:  # fmt: skip
    """Return the ONNX form of an eval-mode CPU module, checked on `cases`.

    The first case must hold two or more items. With `any_size`, images [N, H, W, C] may have any size. int8
    computes in integers if it has `typical` inputs to calibrate on; otherwise it only stores the weights so.
    """
    model = _traced(module, description, cases[0], {0: "N", 1: "H", 2: "W"} if any_size else {0: "N"})
    as_products(model)
    precision = description.precision
    data = _serialised(model, description)
    errors = check(data, module, cases)
    models = [data]
    if precision != "fp32":
        if precision == "int8" and typical:
            feeds = (dict(zip(description.inputs, map(np.asarray, b), strict=True)) for b in typical)
            model = quantized(model, feeds)
        round_weights(model, precision)
        models.append(data := _serialised(model, description))
        errors = check(data, module, cases, precision)
    rates = _rates(models, cases[0])
    return Converted(data, *errors, rates[-1], rates[0])


def _traced(module: nn.Module, description: Description, example: Batch, free: dict[int, str]) -> ir.Model:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the exporter reports on libraries and operators that are not in use
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", "# The axis name: . will not be used")  # inputs share it
            program = torch.onnx.export(
                module,
                tuple(example),
                input_names=list(description.inputs),
                output_names=list(description.outputs),
                dynamic_shapes=tuple(dict(free) if each.dim() == 4 else {0: "N"} for each in example),
                opset_version=portable.TRACED_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OnnxError(f"PyTorch cannot trace it: {cause}") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    shape: Any = program.model.graph.outputs[0].shape.copy()  # type: ignore[union-attr]
    for axis, name in free.items():  # the exporter may know them only as formulas
        shape[axis] = name
    program.model.graph.outputs[0].shape = shape
    return program.model


def _serialised(model: ir.Model, description: Description) -> bytes:
    proto = ir.to_proto(model)
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # stack traces, which would ship the paths of this machine
    onnx.helper.set_model_props(proto, description.to_metadata())
    return sealed(portable.lowered(proto).SerializeToString())


def _rates(models: list[bytes], batch: Batch) -> list[float]:
    """Return each model's best rate, in items a second. The models take turns."""
    runs = [partial(Session(model, "cpu"), *map(np.asarray, batch)) for model in models]
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (len(rounds) < 20 and np.sum(rounds) < TIMING_SECONDS):
        rounds.append([timeit.timeit(run, number=1) for run in runs])
    return (len(batch[0]) / np.min(rounds, 0)).tolist()


@torch.no_grad()
def check(
    model: bytes, module: nn.Module, cases: Sequence[Batch], precision: str = "fp32"
) -> tuple[float, float]:
    """Return the mean and worst error, alone and in a batch: dropout or batch statistics would differ."""
    session = Session(model, "cpu")
    errors = []
    for batch in cases:
        expected = module(*batch).numpy()
        pixels = expected.dtype == np.uint8
        for count in sorted({1, len(expected)}):
            found = session(*(each[:count].numpy() for each in batch))
            if found.shape != expected[:count].shape:
                raise OnnxError(f"at batch {count} it gives the shape {found.shape}")
            off = np.abs(found.astype(np.float32) - expected[:count])
            errors.append(off.ravel() if pixels else off.max(1))  # many classes would dilute a mean
    every = np.concatenate(errors)
    mean, worst = float(every.mean()), float(every.max())
    error, how = (worst, "up to") if precision == "fp32" else (mean, f"a mean, in {precision}, of")
    if not error <= (LEVEL_LIMITS if pixels else PROBABILITY_LIMITS)[precision]:
        if not torch.equal(module(*cases[0]), module(*cases[0])):
            raise OnnxError(
                "the network draws random noise in eval mode, so one input gives several outputs; "
                "draw it only `if self.training`, and export with that module"
            )
        cure = "" if precision == "fp32" else "; try a higher --precision"
        unit = " grey levels" if pixels else ""
        raise OnnxError(f"it differs from the network by {how} {error:.3g}{unit}{cure}")
    return mean, worst
