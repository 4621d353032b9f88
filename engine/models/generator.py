"""A trained generator, from a run or an ONNX file, behind one torch-free interface."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.files import create, expanded, folder_names, refuse_taken
from ganforge.base.limits import cpu_count
from ganforge.base.pixels import as_array, gif, png, sheet
from ganforge.base.pool import ordered_map
from ganforge.config.parsing import nearest
from ganforge.data.images.decode import ImageSpec, decode, window
from ganforge.export.latents import LIMIT, latents

BATCH_PIXELS = 64 * 64 * 64  # bounds the memory of one forward pass
GRID_PIXELS = 8192 * 8192
GIF_PIXELS = 2**28
MAX_FILES = 10_000_000
NO_CLASSES = "this model has no classes; train one that has with --set conditional=true"
KEYFRAMES = 6  # of an interpolation
FRAMES_PER_KEYFRAME = 20
VARIATION = 0.3  # the spread of codes around a photo's, where the whole set's is 1

Labels = Callable[[range], np.ndarray]  # from images' indices to their labels
Photo = str | Path | np.ndarray


class Codec(NamedTuple):
    """The way through a run's codes, which an ONNX file lacks."""

    encode: Callable[[np.ndarray], np.ndarray]  # uint8 [N, H, W, C] to codes [N, L]
    draw: Callable[..., np.ndarray]  # codes, latents and any labels to uint8 [N, H, W, C]


@dataclass(frozen=True)
class Model:
    _forward: Callable[..., np.ndarray]
    latent: int
    size: tuple[int, int]  # width, height
    channels: int
    step: int
    backend: str  # what computes the pictures
    classes: tuple[str, ...] = ()  # a label is an index into this; empty if the model is unconditional
    fitting: dict[str, Any] = field(default_factory=dict)  # the data settings that shaped its training images
    _codec: Codec | None = None

    def like(self, photo: Photo) -> "Model":
        """Return a model whose images are all variations of this photo: a file or a uint8 array."""
        return self._drawing_near(self._code(photo), VARIATION)

    def _code(self, photo: Photo) -> np.ndarray:
        if self._codec is None:
            raise UserError(
                "drawing from a photo needs a run folder that was trained with codes=true, not an ONNX file"
            )
        keys = self.fitting["fit"], self.fitting["resample"], self.fitting["background"]
        spec = ImageSpec(self.size, self.channels, *keys, "auto")
        name = "the photo" if isinstance(photo, np.ndarray) else photo
        try:
            picture, _ = decode(
                photo if isinstance(photo, np.ndarray) else expanded(photo).read_bytes(), spec
            )
        except (UserError, OSError) as error:
            raise UserError(f"cannot use {name}: {error}") from None
        return self._codec.encode(window(picture, spec)[None])

    def _drawing_near(self, code: np.ndarray, spread: float) -> "Model":
        def forward(noise: np.ndarray, *labels: np.ndarray) -> np.ndarray:
            assert self._codec
            return self._codec.draw(
                (code + spread * noise[:, : code.shape[1]]).astype(np.float32), noise, *labels
            )

        return replace(self, _forward=forward)

    def draw(self, latents: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
        """Return uint8 [N, H, W, C] for latents [N, latent], and labels [N] if the model has classes."""
        latents = as_array(latents, "latents", np.float32)
        if latents.shape[1:] != (self.latent,) or not latents.size:
            raise UserError(f"this model takes latents of shape [N, {self.latent}], not {[*latents.shape]}")
        if not np.isfinite(latents).all():
            raise UserError("the latents must be finite numbers")
        if not self.classes:
            return self._forward(latents)
        labels = as_array([] if labels is None else labels, "labels")
        if labels.shape != (len(latents),) or not np.isin(labels, range(len(self.classes))).all():
            raise UserError(f"this model needs a label from 0 to {len(self.classes) - 1} for each latent")
        return self._forward(latents, labels.astype(np.int64))

    def sample(
        self, count: int = 16, *, seed: int = 0, class_name: str | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """Return images 0 to `count - 1` of a seed, as uint8 [count, H, W, C]."""
        check_draw(count, seed, truncation)
        labels = self._labels(class_name)
        return np.concatenate(list(self._series(count, seed, labels, truncation)))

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
        """Do what `save` does, and yield each path once it is written. Memory does not grow with `count`."""
        check_draw(count, seed, truncation)
        if by_class and (grid or not self.classes):
            raise UserError("--by-class writes folders; drop it or --grid" if grid else NO_CLASSES)
        if by_class and class_name is None:
            count *= len(self.classes)
        if count > MAX_FILES:
            raise UserError(f"{count:,} files are over the limit of {MAX_FILES:,}; use several seeds")
        out = expanded(out)
        labels = self._labels(class_name)
        batches = self._series(count, seed, labels, truncation)
        if grid:
            if count * self.size[0] * self.size[1] > GRID_PIXELS:
                raise UserError(f"{count:,} images are too many for one sheet; lower --count or drop --grid")
            refuse_taken(path := out if out.suffix.lower() == ".png" else out / f"seed{seed}-grid.png")
            create(path, png(sheet(np.concatenate(list(batches)))), sync=False)
            yield path
            return
        digits = max(6, len(str(count - 1)))
        subfolders = [out / name for name in folder_names(self.classes)]

        def paths(part: range) -> list[Path]:
            return [
                (subfolders[label] if by_class else out) / f"seed{seed}-{index:0{digits}d}.png"
                for index, label in zip(part, labels(part), strict=True)
            ]

        for part in self._parts(count):
            refuse_taken(*paths(part))
        jobs = zip(map(paths, self._parts(count)), batches, strict=True)
        with ordered_map(lambda job: _write(*job), jobs, cpu_count()) as results:  # encodes as the model runs
            for written in results:
                yield from written

    def interpolate(
        self, out: str | Path, count: int | None = None, *, seed: int = 0, class_name: str | None = None,
        truncation: float = 1.0, photos: Sequence[Photo] = (),
    ) -> Path:  # fmt: skip
        """Write a looping GIF of `count` tiles. Tile i visits images i, i + count, ... of the seed.

        With `photos`, every tile visits its own likeness of each of them in turn.
        """
        if len(photos) == 1:
            return self.like(photos[0]).interpolate(
                out, count, seed=seed, class_name=class_name, truncation=truncation
            )
        keyframes = len(photos) or KEYFRAMES
        count = min(4, max(1, 512 // max(self.size))) ** 2 if count is None else count
        check_draw(count, seed, truncation)
        if (out := expanded(out)).suffix.lower() != ".gif":
            raise UserError(f"interpolate writes a GIF, so --out must end in .gif, not {out.name!r}")
        if count * self.size[0] * self.size[1] * keyframes * FRAMES_PER_KEYFRAME > GIF_PIXELS:
            cure = "lower --count" if count > 1 else "`sample` writes stills of any size"
            raise UserError(f"{count} x {self.size[0]}x{self.size[1]} are too many pixels for a GIF; {cure}")
        labels = self._labels(class_name)(range(count))
        refuse_taken(out)
        codes = [self._code(photo) for photo in photos]
        keys = truncation * latents(seed, range(keyframes * count), self.latent).reshape(keyframes, count, -1)

        def frame(start: int, angle: float) -> np.ndarray:
            end = (start + 1) % keyframes
            # A quarter circle between independent latents keeps their variance; a line would dull the middle.
            noise = np.cos(angle) * keys[start] + np.sin(angle) * keys[end]
            model = self
            if codes:
                model = self._drawing_near(
                    np.cos(angle) ** 2 * codes[start] + np.sin(angle) ** 2 * codes[end], 0
                )
            return sheet(np.concatenate(list(model.render(noise, labels))))

        angles = np.linspace(0, np.pi / 2, FRAMES_PER_KEYFRAME, endpoint=False)
        create(out, gif(frame(start, angle) for start in range(keyframes) for angle in angles))
        return out

    def render(self, noise: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the images of `draw` in batches that bound the memory."""
        return (self.draw(noise[part], labels[part]) for part in map(list, self._parts(len(noise))))

    def _parts(self, count: int) -> Iterator[range]:
        length = batch_length(*self.size)
        return (range(count)[start : start + length] for start in range(0, count, length))

    def _series(self, count: int, seed: int, labels: Labels, truncation: float) -> Iterator[np.ndarray]:
        for part in self._parts(count):
            yield self.draw(truncation * latents(seed, part, self.latent), labels(part))

    def _labels(self, class_name: str | None) -> Labels:
        """Return what labels each image: with the class named, or else with each class in turn."""
        if class_name is None:
            return lambda indices: np.array(indices) % max(len(self.classes), 1)
        if not self.classes:
            raise UserError(NO_CLASSES)
        if (name := unicodedata.normalize("NFC", str(class_name))) not in self.classes:
            raise UserError(
                f"the model has no class {name!r}; the nearest of its {len(self.classes):,} is "
                f"{nearest(name, self.classes)!r}"
            )
        return lambda indices: np.full(len(indices), self.classes.index(name))


def _write(paths: list[Path], images: np.ndarray) -> list[Path]:
    for path, image in zip(paths, images, strict=True):
        create(path, png(image), sync=False)
    return paths


def batch_length(width: int, height: int) -> int:
    """Return how many images of this size go through a network at once."""
    return max(1, BATCH_PIXELS // max(64 * 64, width * height))


def check_draw(count: int, seed: int, truncation: float = 1.0) -> None:
    for name, value, low in (("count", count, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or not low <= value < LIMIT:
            raise UserError(f"{name} must be a whole number from {low} to {LIMIT - 1}, not {value!r}")
    if not isinstance(truncation, Real) or not 0 <= truncation <= 2:
        raise UserError(f"truncation must be a number from 0 to 2, where 1 is none, not {truncation!r}")
