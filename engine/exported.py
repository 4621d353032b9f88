"""An exported file, opened as the model that it describes."""

import json
from pathlib import Path

from ganforge.classifier import Classifier
from ganforge.data.limits import core_count
from ganforge.errors import UserError
from ganforge.export.description import OnnxError
from ganforge.export.session import Session
from ganforge.model import Model
from ganforge.translator import Translator


def from_onnx(path: Path, device: str | None) -> Model | Translator | Classifier:
    try:
        session = Session(path, device, core_count())
    except OnnxError as error:
        raise UserError(f"cannot run {path}: {error}") from None
    metadata = session.metadata
    task, step, backend = metadata["task"], int(metadata["step"]), f"ONNX Runtime's {session.provider}"
    backend += f" (not CUDA: {session.passed_over})" * bool(session.passed_over)
    fitting, classes = json.loads(metadata.get("fitting", "{}")), tuple(json.loads(metadata["classes"]))
    height, width, channels = session.inputs["image"] if task == "classify" else session.output_shape
    if task == "classify":
        return Classifier(session, (width, height), channels, classes, step, backend, fitting)
    if task == "generate":
        latent = session.inputs["latent"][0]
        return Model(session, latent, (width, height), channels, step, backend, classes, fitting)
    size, mean, identity = (json.loads(metadata[key]) for key in ("size", "mean", "identity"))
    inputs = session.inputs["image"][2]
    return Translator(
        session, task, inputs, channels, step, backend, fitting, tuple(size), tuple(mean), identity
    )
