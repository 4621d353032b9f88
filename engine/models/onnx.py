"""An exported file, opened as the model that it describes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from ganforge.base.errors import UserError, first_line
from ganforge.base.limits import core_count
from ganforge.config.data import FITTING, DataSettings
from ganforge.config.parsing import parse
from ganforge.config.tasks import TASKS
from ganforge.data.images.shapes import Shape
from ganforge.export.description import OnnxError
from ganforge.export.session import Session
from ganforge.models.info import AnyModel, ModelInfo


def from_onnx(path: Path, device: str | None) -> tuple[AnyModel, str]:
    """Returns the model in a file, and the name of its task."""

    def forward(*inputs: np.ndarray) -> np.ndarray:
        with _blamed(path):
            return session(*inputs)

    with _blamed(path):
        session = Session(path, device, core_count())
        try:
            info = _info(session)
        except (LookupError, OSError, TypeError, ValueError, UserError) as error:
            raise OnnxError(
                f"its metadata does not describe it ({first_line(error)}); export the run again"
            ) from None
    return info.model(forward), info.task


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except OnnxError as error:
        raise UserError(f"cannot run {path}: {error}") from None


def _info(session: Session) -> ModelInfo:
    """Reads a file's metadata, and checks it against the graph: one with no checksum may hold anything."""
    metadata, backend = session.metadata, f"ONNX Runtime's {session.provider}"
    if session.passed_over:
        backend += f" (not CUDA: {session.passed_over})"
    if (task := metadata["task"]) not in TASKS:
        raise ValueError(f"there is no task {task!r}")
    classes = tuple(map(str, json.loads(metadata["classes"])))
    fitting = parse(DataSettings, dict(json.loads(metadata.get("fitting", "{}"))))
    DataSettings(**fitting)  # it checks their ranges
    info = partial(ModelInfo, task, int(metadata["step"]), backend, classes=classes, fitting=fitting)
    if TASKS[task].model == "generator":
        if list(session.inputs) != (["latent", "label"] if classes else ["latent"]):
            raise ValueError("its classes do not match its inputs")
        latent, height, width, channels = map(int, session.inputs["latent"] + session.output_shape)
        return info((width, height), channels, latent=latent)
    if missing := {*FITTING, "white_level"} - fitting.keys():
        raise KeyError(min(missing))
    if TASKS[task].model == "classifier":
        if session.output_shape != [len(classes)]:
            raise ValueError("its classes do not match its output")
        height, width, channels = map(int, session.inputs["image"])
        return info((width, height), channels)
    if TASKS[task].model == "painter":
        (width, height), texts = (json.loads(metadata[key]) for key in ("size", "shapes"))
        shapes = tuple(map(Shape.from_text, texts))
        if not classes or {*classes} != {each.label for each in shapes}:
            raise ValueError("its classes do not match its shapes")
        (latent,) = session.inputs["latent"]
        return info((int(width), int(height)), session.output_shape[2], latent=latent, shapes=shapes)
    (width, height), mean, identity = (json.loads(metadata[key]) for key in ("size", "mean", "identity"))
    return info(
        (int(width), int(height)), session.output_shape[2], input_channels=session.inputs["image"][2],
        mean=tuple(map(float, mean)), identity=identity,
    )  # fmt: skip
