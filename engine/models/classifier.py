"""A trained classifier, from a run or an ONNX file, behind one torch-free interface."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_array
from ganforge.data.images.decode import MODES, ImageSpec, decode

if TYPE_CHECKING:  # the data layer is imported only to read files: every `sample` would wait for it
    from ganforge.data.sources import Source

BATCH_PIXELS = 256 * 32 * 32


class Verdict(NamedTuple):
    path: Path
    label: str
    confidence: float

    def cells(self) -> tuple[str, str, str]:
        """Return the CSV row, as text that a spreadsheet will not run. The path still names the file."""
        path = f"./{self.path}" if _is_formula(str(self.path)) else str(self.path)
        label = f"'{self.label}" if _is_formula(self.label) else self.label
        return path, label, f"{self.confidence:.4f}"


def _is_formula(text: str) -> bool:
    return bool(re.match(r"\s*[=+\-@]|[\t\r]", text)) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)


@dataclass(frozen=True)
class Classifier:
    forward: Callable[[np.ndarray], np.ndarray]  # uint8 [N, H, W, channels] at `size` -> [N, len(classes)]
    size: tuple[int, int]  # width, height
    channels: int
    classes: tuple[str, ...]
    step: int
    backend: str
    fitting: dict[str, Any]  # the data settings that shaped its training images

    @property
    def spec(self) -> ImageSpec:
        keys = "fit", "resample", "background", "white_level"
        return ImageSpec(self.size, self.channels, *(self.fitting[key] for key in keys))

    def classify(self, images: np.ndarray) -> np.ndarray:
        """Return probabilities [N, classes] for uint8 [N, H, W] or [N, H, W, C], fitted as in training."""
        images = as_array(images, "images")
        if images.ndim == 3:
            if images.shape[2] in MODES and (*images.shape[1:], 1) != self.spec.shape:
                raise UserError(
                    f"{images.shape} looks like one image, [H, W, C]; give a batch, such as image[None]"
                )
            images = images[..., None]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in MODES or not images.size:
            raise UserError(
                f"expected uint8 images, [N, H, W] or [N, H, W, C], not {images.dtype} {images.shape}"
            )
        if images.shape[1:] != self.spec.shape or not self.spec.plain:
            images = np.array([decode(image, self.spec)[0] for image in images])
        return self.fitted(images)

    def fitted(self, pictures: np.ndarray) -> np.ndarray:
        """Return the probabilities of pictures that already have the model's size and channels."""
        length = max(1, BATCH_PIXELS // (self.size[0] * self.size[1]))
        parts = (pictures[first : first + length] for first in range(0, len(pictures), length))
        return np.concatenate([self.forward(np.ascontiguousarray(part)) for part in parts])

    def of_source(self, source: "Source") -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each usable image's index, pixels and probabilities. The rest join `source.skipped`."""
        from ganforge.data.loaders.decoding import decode_all

        first = 0
        for chunk in decode_all(source, self.spec, int(np.prod(self.spec.shape)), workers=0):
            source.skipped |= chunk.skipped
            indices = [first + number for number, row in enumerate(chunk.rows) if row[1]]
            pictures = np.frombuffer(chunk.pixels, np.uint8).reshape(-1, *self.spec.shape)
            yield from zip(indices, pictures, self.fitted(pictures) if indices else (), strict=True)
            first += len(chunk.rows)

    def of_files(self, paths: list[Path]) -> Iterator[Verdict]:
        """Yield a prediction for each image file, and then report the files that cannot be used."""
        from ganforge.data.sources import Source, inputs

        skipped: dict[Path, str] = {}
        files = list(inputs.found(paths, skipped))
        source = Source("the inputs", list(map(str, files)), [], lambda name: inputs.read(Path(name)))
        done = 0
        for index, _, probabilities in self.of_source(source) if files else ():
            done += 1
            yield Verdict(files[index], self.classes[probabilities.argmax()], float(probabilities.max()))
        inputs.report(paths, done, skipped | {Path(name): why for name, why in source.skipped.items()})
