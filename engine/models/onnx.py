"""An exported file, opened as the model that it describes."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ganforge.base.errors import UserError, first_line
from ganforge.base.limits import core_count
from ganforge.config.data import FITTING, PAIRED, DataSettings
from ganforge.config.parsing import parse
from ganforge.export.description import OnnxError
from ganforge.export.session import Session
from ganforge.models.classifier import Classifier
from ganforge.models.generator import Model
from ganforge.models.translator import Translator


def from_onnx(path: Path, device: str | None) -> Model | Translator | Classifier:
    def forward(*inputs: np.ndarray) -> np.ndarray:
        with _blamed(path):
            return session(*inputs)

    with _blamed(path):
        session = Session(path, device, core_count())
        try:
            return _described(session, forward)
        except (LookupError, TypeError, ValueError, UserError) as error:
            raise OnnxError(
                f"its metadata does not describe it ({first_line(error)}); export the run again"
            ) from None


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except OnnxError as error:
        raise UserError(f"cannot run {path}: {error}") from None


def _described(session: Session, forward: Callable[..., np.ndarray]) -> Model | Translator | Classifier:
    """A file with no checksum may hold anything, so its metadata is checked against its graph."""
    metadata = session.metadata
    task, step, backend = metadata["task"], int(metadata["step"]), f"ONNX Runtime's {session.provider}"
    backend += f" (not CUDA: {session.passed_over})" * bool(session.passed_over)
    classes = tuple(map(str, json.loads(metadata["classes"])))
    fitting = parse(DataSettings, dict(json.loads(metadata.get("fitting", "{}"))))
    DataSettings(**fitting)  # it checks their ranges
    if task == "generate":
        if list(session.inputs) != (["latent", "label"] if classes else ["latent"]):
            raise ValueError("its classes do not match its inputs")
        latent, height, width, channels = map(int, session.inputs["latent"] + session.output_shape)
        return Model(forward, latent, (width, height), channels, step, backend, classes, fitting)
    if missing := {*FITTING, "white_level"} - fitting.keys():
        raise KeyError(min(missing))
    if task == "classify":
        if session.output_shape != [len(classes)]:
            raise ValueError("its classes do not match its output")
        height, width, channels = map(int, session.inputs["image"])
        return Classifier(forward, (width, height), channels, classes, step, backend, fitting)
    if task not in PAIRED:
        raise ValueError(f"there is no task {task!r}")
    (width, height), mean, identity = (json.loads(metadata[key]) for key in ("size", "mean", "identity"))
    size, mean = (int(width), int(height)), tuple(map(float, mean))
    inputs, channels = session.inputs["image"][2], session.output_shape[2]
    return Translator(forward, task, inputs, channels, step, backend, fitting, size, mean, identity)
