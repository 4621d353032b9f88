"""What an ONNX file says about itself. Shapes and types are in its graph; the rest is metadata."""

import json
import zlib
from dataclasses import dataclass, field

FORMAT = 1
PRECISIONS = ("fp32", "fp16", "int8")
CHECKSUM = "ganforge_crc32"  # the metadata key of the whole file's CRC-32, taken with its own digits as zeros
UNSEALED = "0" * 8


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
            CHECKSUM: UNSEALED,
        } | {key: json.dumps(value) for key, value in self.more.items()}


def _entry(digits: str) -> bytes:
    """Return the checksum's entry as protobuf stores it. JSON escapes these control bytes in users' text."""
    return f"{CHECKSUM}\x12\x08{digits}".encode()


def sealed(model: bytes) -> bytes:
    """Fill in the checksum of a serialised model."""
    return model.replace(_entry(UNSEALED), _entry(f"{zlib.crc32(model):08x}"))


def is_intact(model: bytes, checksum: str) -> bool:
    return f"{zlib.crc32(model.replace(_entry(checksum), _entry(UNSEALED))):08x}" == checksum
