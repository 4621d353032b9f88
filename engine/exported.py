"""An exported file, opened as the model that it describes."""

import json
from pathlib import Path

from ganforge.errors import UserError
from ganforge.export.description import OnnxError
from ganforge.export.session import Session
from ganforge.model import Model
from ganforge.translator import Translator


def from_onnx(path: Path, device: str | None) -> Model | Translator:
    try:
        session = Session(path, device)
    except OnnxError as error:
        raise UserError(f"cannot run {path}: {error}") from None
    metadata, (height, width, channels) = session.metadata, session.output_shape
    task, step, backend = metadata["task"], int(metadata["step"]), f"ONNX Runtime's {session.provider}"
    fitting = json.loads(metadata.get("fitting", "{}"))
    if task == "generate":
        latent, classes = session.inputs["latent"][0], tuple(json.loads(metadata["classes"]))
        return Model(session, latent, (width, height), channels, step, backend, classes, fitting)
    size, mean, identity = (json.loads(metadata[key]) for key in ("size", "mean", "identity"))
    inputs = session.inputs["image"][2]
    return Translator(
        session, task, inputs, channels, step, backend, fitting, tuple(size), tuple(mean), identity
    )
