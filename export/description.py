"""What an ONNX file says about itself. Shapes and types are in its graph; the rest is metadata."""

import json
from dataclasses import dataclass, field

FORMAT = 1
PRECISIONS = ("fp32", "fp16", "int8")


class OnnxError(Exception):
    """A file cannot be run as asked, or does not reproduce its module."""


@dataclass(frozen=True)
class Description:
    task: str
    inputs: dict[str, str]  # name -> the values it takes, in the order of the module's arguments
    outputs: dict[str, str]
    classes: tuple[str, ...] = ()
    step: int = 0
    fitting: dict[str, str | float] = field(default_factory=dict)  # how the training images were prepared
    precision: str = "fp32"
    more: dict[str, object] = field(default_factory=dict)  # what only this task has; each is stored as JSON

    def to_metadata(self) -> dict[str, str]:
        return {
            "ganforge_format": str(FORMAT),
            "task": self.task,
            "classes": json.dumps(self.classes),
            "ranges": json.dumps(self.inputs | self.outputs),
            "fitting": json.dumps(self.fitting),
            "step": str(self.step),
            "precision": self.precision,
        } | {key: json.dumps(value) for key, value in self.more.items()}
