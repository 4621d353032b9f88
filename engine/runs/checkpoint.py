"""A checkpoint: one safetensors file with all training state, the model to sample, and a header."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ganforge.base.errors import UserError
from ganforge.base.files import write_atomic
from ganforge.config.migrations import FORMAT, IDENTITY, migrated
from ganforge.config.settings import Config

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "model."  # the prefix of the network that is run and exported
GENERATOR = "generator."  # and of a classifier's generator


@dataclass(frozen=True)
class Header:
    """Where a run stands."""

    config: Config
    recipe: str
    data: str | None  # None: arrays, which must be given again to resume
    fingerprint: str
    count: int  # of training images
    cpu_only: bool  # the user asked for the CPU, so a resume keeps to it
    plan: str | None = None
    step: int = 0
    seconds: float = 0.0
    classes: tuple[str, ...] = ()  # of a conditional model or a classifier
    best: bool = True  # when it was written, no earlier checkpoint was better
    lowest: float | None = None  # the lowest score of any checkpoint so far
    held: tuple[str, ...] = ()  # names: a paired task's held-out images, or those that `labels` drew
    mean: tuple[float, ...] = ()  # of each channel of a paired task's targets, from 0 to 255
    ranks: int = 1
    sample: tuple[int, ...] = ()  # the checksums of a few images, which tell changed data from other data
    kept: tuple[int, ...] = ()  # checkpoints from before the data changed, which are never removed
    shapes: tuple[str, ...] = ()  # a painter's `Shape`s, as text

    def identity(self) -> str:
        """Returns a hash that tells this model from others, and is the same in its ONNX file."""
        facts = self.config.to_toml(IDENTITY), self.fingerprint, self.step, self.seconds
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]

    def left(self) -> tuple[int | None, float | None]:
        """Returns the steps and the seconds that remain of the budget. One of them is None."""
        total = self.config.total_steps(self.count)
        if total is not None:
            return total - self.step, None
        return None, 60 * (self.config.minutes or 0) - self.seconds

    def progress(self, pace: float) -> tuple[float, float]:
        """Returns the share of the budget that is spent, and the seconds left if a step takes `pace`."""
        steps_left, seconds_left = self.left()
        spent, left = (self.seconds, seconds_left or 0) if steps_left is None else (self.step, steps_left)
        return spent / (spent + left) if left > 0 else 1.0, left if steps_left is None else left * pace

    def finished(self) -> bool:
        return any(left is not None and left <= 0 for left in self.left())


def _checksum(tensor: "Tensor") -> int:
    import torch

    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def write(path: Path, header: Header, tensors: "dict[str, Tensor]") -> None:
    from safetensors.torch import save

    text = json.dumps(asdict(header), default=str)
    sums = {"": zlib.crc32(text.encode())} | {name: _checksum(tensor) for name, tensor in tensors.items()}
    metadata = {"format_version": str(FORMAT), "header": text, "checksums": json.dumps(sums)}
    write_atomic(path, save(tensors, metadata))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """safetensors takes only paths that are UTF-8, so another is reached by its file descriptor."""
    odd = re.search("[\ud800-\udfff]", str(path))  # as Python holds such bytes
    with path.open("rb") as file, safe_open(f"/dev/fd/{file.fileno()}" if odd else path, "pt") as stored:
        yield stored


def _damaged(path: Path, fault: object, samples: bool = False) -> UserError:
    earlier = any(other.name < path.name for other in path.parent.glob("step-*.safetensors"))
    cure = ", or remove it to use an earlier one" if earlier else ". Keep it: there is no earlier one"
    works = ". Its model is whole: all but resume and --from still work, such as sample and export" * samples
    return UserError(f"{path} is damaged ({fault}); restore it from a copy{cure}{works}")


def read(path: Path, prefix: str | None = "") -> "tuple[Header, dict[str, Tensor]]":
    """Returns the header, and the tensors whose names start with `prefix`, without it. None reads none."""
    try:
        with _opened(path) as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["format_version"])) > FORMAT:
                raise UserError(f"{path} was written by a newer ganforge; upgrade to open it")
            sums = json.loads(metadata["checksums"]) if version >= 5 else {}
            if sums and (
                sums.pop("") != zlib.crc32(metadata["header"].encode()) or {*sums} != {*file.keys()}
            ):
                raise ValueError("its header fails its checksum")
            values: Any = migrated(json.loads(metadata["header"]))
            lists = {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
            header = Header(**values | lists | {"config": Config().updated(values["config"])})
            if prefix is None:
                return header, {}
            names = (name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118
            # Copied out of the memory map, so that training can delete the file on any platform.
            tensors = {name: file.get_tensor(name).clone() for name in names}
            if sums and (wrong := [name for name, each in tensors.items() if _checksum(each) != sums[name]]):
                whole = not prefix and not any(name.startswith((MODEL, GENERATOR)) for name in wrong)
                raise _damaged(path, f"{wrong[0]} fails its checksum", whole)
            return header, {name.removeprefix(prefix): each for name, each in tensors.items()}
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None
