"""A trained generator, from a run or an ONNX file, behind one torch-free interface."""

import itertools
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.files import create, expanded, folder_names, refuse_taken
from ganforge.base.limits import cpu_count
from ganforge.base.pixels import as_array, gif, png, sheet
from ganforge.config.parsing import nearest
from ganforge.export.latents import LIMIT, latents

BATCH_PIXELS = 64 * 64 * 64  # bounds the memory of one forward pass
GRID_PIXELS = 8192 * 8192
FILM_PIXELS = 2**28
MOST_FILES = 10_000_000
NO_CLASSES = "this model has no classes; train one that has with --set conditional=true"
STOPS, FRAMES_A_STOP = 6, 20  # of an interpolation


@dataclass(frozen=True)
class Model:
    _forward: Callable[..., np.ndarray]
    latent: int
    size: tuple[int, int]  # width, height
    channels: int
    step: int
    backend: str  # what computes the pictures
    classes: tuple[str, ...] = ()  # a label is a place in this; empty if the model is unconditional
    fitting: dict[str, Any] = field(default_factory=dict)  # the data settings that shaped its training images

    def draw(self, latents: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
        """Latents [N, latent], and labels [N] if the model has classes, to uint8 [N, H, W, C]."""
        latents = as_array(latents, "latents", np.float32)
        if latents.shape[1:] != (self.latent,) or not latents.size:
            raise UserError(f"this model takes latents of shape [N, {self.latent}], not {[*latents.shape]}")
        if not np.isfinite(latents).all():
            raise UserError("the latents must be finite numbers")
        if not self.classes:
            return self._forward(latents)
        given = as_array([] if labels is None else labels, "labels")
        if given.shape != (len(latents),) or not np.isin(given, range(len(self.classes))).all():
            raise UserError(f"this model needs a label from 0 to {len(self.classes) - 1} for each latent")
        return self._forward(latents, given.astype(np.int64))

    def sample(
        self, count: int = 16, *, seed: int = 0, class_name: str | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """Images 0 to `count - 1` of a seed, as uint8 [count, H, W, C]."""
        return np.concatenate(list(self._series(count, seed, class_name, truncation)))

    def save(
        self, out: str | Path, count: int = 16, *, seed: int = 0, grid: bool = False,
        class_name: str | None = None, truncation: float = 1.0, by_class: bool = False,
    ) -> list[Path]:  # fmt: skip
        """Write those images into the folder `out`, one PNG each or one sheet. Replaces no file.

        `by_class` writes `count` images of each class, into a subfolder of its name.
        """
        return list(self.saving(out, count, seed, grid, class_name, truncation, by_class))

    def saving(
        self, out: str | Path, count: int, seed: int, grid: bool, class_name: str | None, truncation: float,
        by_class: bool,
    ) -> Iterator[Path]:  # fmt: skip
        """`save`, as it goes. Its memory does not grow with the count."""
        check_draw(count, seed, truncation)
        if by_class and (grid or not self.classes):
            raise UserError("--by-class writes folders; drop it or --grid" if grid else NO_CLASSES)
        count *= len(self.classes) if by_class and class_name is None else 1
        if count > MOST_FILES:
            raise UserError(f"{count:,} files are over the limit of {MOST_FILES:,}; use several seeds")
        batches, out = self._series(count, seed, class_name, truncation), expanded(out)
        if grid:
            if count * self.size[0] * self.size[1] > GRID_PIXELS:
                raise UserError(f"{count:,} images are too many for one sheet; lower --count or drop --grid")
            refuse_taken(path := out if out.suffix.lower() == ".png" else out / f"seed{seed}-grid.png")
            yield from _write([path], sheet(np.concatenate(list(batches)))[None])
            return
        digits, labels = max(6, len(str(count - 1))), self._labels(class_name)
        folders = [out / name for name in folder_names(self.classes)] if by_class else [out]

        def paths(part: range) -> list[Path]:
            places = zip(part, labels(np.array(part)) * by_class, strict=True)
            return [folders[label] / f"seed{seed}-{index:0{digits}d}.png" for index, label in places]

        for part in self._parts(count):
            refuse_taken(*paths(part))
        workers = cpu_count()
        with ThreadPoolExecutor(workers) as pool:  # they encode while the next batch is drawn
            writing: deque[Future[list[Path]]] = deque()
            for part, images in zip(self._parts(count), batches, strict=True):
                writing.append(pool.submit(_write, paths(part), images))
                if len(writing) > workers:
                    yield from writing.popleft().result()
            for rest in writing:
                yield from rest.result()

    def interpolate(
        self, out: str | Path, count: int | None = None, *, seed: int = 0, class_name: str | None = None,
        truncation: float = 1.0,
    ) -> Path:  # fmt: skip
        """Write a looping GIF of `count` tiles. Tile i visits images i, i + count, ... of the seed."""
        count = min(4, max(1, 512 // max(self.size))) ** 2 if count is None else count
        check_draw(count, seed, truncation)
        if (out := expanded(out)).suffix.lower() != ".gif":
            raise UserError(f"interpolate writes a GIF, so --out must end in .gif, not {out.name!r}")
        if count * self.size[0] * self.size[1] * STOPS * FRAMES_A_STOP > FILM_PIXELS:
            cure = "lower --count" if count > 1 else "`sample` writes stills of any size"
            raise UserError(f"{count} x {self.size[0]}x{self.size[1]} are too many pixels for a GIF; {cure}")
        labels = self._labels(class_name)(np.arange(count))
        refuse_taken(out)
        stops = truncation * latents(seed, range(STOPS * count), self.latent).reshape(STOPS, count, -1)
        # A quarter circle between independent latents keeps their variance; a line would dull the middle.
        path = (
            np.cos(angle) * start + np.sin(angle) * end
            for start, end in zip(stops, np.roll(stops, -1, 0), strict=True)
            for angle in np.linspace(0, np.pi / 2, FRAMES_A_STOP, endpoint=False)
        )
        create(out, gif(sheet(np.concatenate(list(self.render(noise, labels)))) for noise in path))
        return out

    def render(self, noise: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
        """`draw` in batches that bound the memory."""
        return (self.draw(noise[part], labels[part]) for part in map(list, self._parts(len(noise))))

    def _parts(self, count: int) -> Iterator[range]:
        length = batch_length(*self.size)
        return (range(count)[start : start + length] for start in range(0, count, length))

    def _series(
        self, count: int, seed: int, class_name: str | None, truncation: float
    ) -> Iterator[np.ndarray]:
        """Checks its arguments at once, and draws lazily."""
        check_draw(count, seed, truncation)
        labels = self._labels(class_name)
        parts = self._parts(count)
        inputs = ((truncation * latents(seed, part, self.latent), labels(np.array(part))) for part in parts)
        return itertools.starmap(self.draw, inputs)

    def _labels(self, class_name: str | None) -> Callable[[np.ndarray], np.ndarray]:
        """From images' indices to their labels: the class named, or else each class in turn."""
        if class_name is None:
            return lambda indices: indices % max(len(self.classes), 1)
        if not self.classes:
            raise UserError(NO_CLASSES)
        if (name := unicodedata.normalize("NFC", str(class_name))) not in self.classes:
            raise UserError(
                f"the model has no class {name!r}; the nearest of its {len(self.classes):,} is "
                f"{nearest(name, self.classes)!r}"
            )
        return lambda indices: np.full_like(indices, self.classes.index(name))


def _write(paths: list[Path], images: np.ndarray) -> list[Path]:
    for path, image in zip(paths, images, strict=True):
        create(path, png(image), sync=False)
    return paths


def batch_length(width: int, height: int) -> int:
    return max(1, BATCH_PIXELS // max(64 * 64, width * height))


def check_draw(count: int, seed: int, truncation: float = 1.0) -> None:
    for name, value, low in (("count", count, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or not low <= value < LIMIT:
            raise UserError(f"{name} must be a whole number from {low} to {LIMIT - 1}, not {value!r}")
    if not isinstance(truncation, Real) or not 0 <= truncation <= 2:
        raise UserError(f"truncation must be a number from 0 to 2, where 1 is none, not {truncation!r}")
