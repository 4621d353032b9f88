"""A trained painter, from a run or an ONNX file, behind one torch-free interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_array, as_image, pixels_of
from ganforge.base.terminal import listed
from ganforge.data.images.decode import MODES
from ganforge.data.images.defects import Defect, union
from ganforge.data.images.regions import regions
from ganforge.data.images.shapes import Shape
from ganforge.export.latents import LIMIT, latents
from ganforge.models.generator import check_draw
from ganforge.models.placing import Site
from ganforge.models.translator import one_image

MOST_DEFECTS = 8  # that are painted on one photo
MARGIN = 24  # pixels of surface that the network sees around a defect
TILE, OVERLAP = 512, 128  # a larger window is painted in tiles, which fade into each other


def _tiles(length: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield overlapping spans of an axis, each with its weights. At every place those add up to 1."""
    for start in range(0, max(length - OVERLAP, 1), TILE - OVERLAP):
        places = np.arange(start, min(start + TILE, length), dtype=np.float32) + 0.5
        # The fade keeps a margin from both ends, where the network sees only one side.
        rising, falling = (
            ((places - edge - MARGIN) / (OVERLAP - 2 * MARGIN)).clip(0, 1)
            for edge in (start, start + TILE - OVERLAP)
        )
        first, last = start == 0, start + TILE >= length
        yield slice(start, start + TILE), np.maximum(rising, first) - falling * (not last)


class Painting(NamedTuple):
    image: np.ndarray  # uint8 [H, W, C]
    defects: list[Defect]  # those that the photo had, and then the new ones

    @property
    def mask(self) -> np.ndarray:
        """All of its defects, as uint8 [H, W] of 0 and 255."""
        return union(self.defects, *self.image.shape[:2])


@dataclass(frozen=True)
class Painter:
    # uint8 images [N, H, W, channels] and masks [N, H, W, 1], latents and labels -> images
    forward: Callable[..., np.ndarray] = field(repr=False)
    latent: int
    size: tuple[int, int]  # of its training crops: width, height
    channels: int
    step: int
    backend: str
    classes: tuple[str, ...]
    fitting: dict[str, Any]  # the data settings that shaped its training images
    shapes: tuple[Shape, ...] = field(repr=False)

    def paint(
        self, image: np.ndarray, seed: int = 0, index: int = 0, *, class_name: str | None = None,
        mask: np.ndarray | None = None, defects: Sequence[Defect] = (),
    ) -> Painting:  # fmt: skip
        """Return a uint8 photo, [H, W] or [H, W, C] of any size, with new defects. Each `index` gives others.

        They lie under a `mask` [H, W] where it is not 0, or else where such defects occur, away from the
        `defects` that the photo already has.
        """
        self.check(index + 1, seed, class_name)
        image = one_image(image).copy()
        label = class_name or self.classes[index % len(self.classes)]
        if mask is None:
            new = self._placed(image, label, defects, np.random.default_rng([seed, index]))
        elif (mask := as_array(mask, "mask")).shape != image.shape[:2]:
            given, own = ("x".join(map(str, shape[::-1])) for shape in (mask.shape, image.shape[:2]))
            raise UserError(f"the mask is {given}, but the photo is {own}")
        elif not (new := [each._replace(label=label) for each in regions(as_image(mask != 0))]):
            raise UserError("the mask is empty")
        for number, defect in enumerate(new, index * MOST_DEFECTS):
            self._draw(image, defect, latents(seed, range(number % LIMIT, number % LIMIT + 1), self.latent))
        return Painting(image, [*defects, *new])

    def check(self, count: int, seed: int, class_name: str | None) -> None:
        check_draw(count, seed)
        if class_name is not None and class_name not in self.classes:
            raise UserError(f"there is no class {class_name!r}; the model has {listed(self.classes)}")

    def _placed(
        self, image: np.ndarray, label: str, defects: Sequence[Defect], rng: np.random.Generator
    ) -> list[Defect]:
        """Return as many defects as a training photo had, each with a new outline and place."""
        shapes = [each for each in self.shapes if each.label == label]
        counts = np.array([each.siblings for each in shapes])
        site, new = Site(image, defects), list[Defect]()
        for _ in range(min(int(rng.choice(counts, p=1 / counts / (1 / counts).sum())), MOST_DEFECTS)):
            new += site.place(shapes, rng)
        return new

    def _draw(self, image: np.ndarray, defect: Defect, latent: np.ndarray) -> None:
        """Paint one defect into the image. The network runs only on the tiles that it crosses."""
        left, top = max(defect.left - MARGIN, 0), max(defect.top - MARGIN, 0)
        bottom, right = np.add((defect.top, defect.left), defect.mask.shape) + MARGIN
        window, label = image[top:bottom, left:right, :3], np.array([self.classes.index(defect.label)])
        mask = union([defect._replace(left=defect.left - left, top=defect.top - top)], *window.shape[:2])
        # As a change, it also suits a colour photo under a grey model, and the reverse.
        changes = np.zeros(window.shape, np.int16)
        for (rows, down), (columns, across) in product(*map(_tiles, mask.shape)):
            if mask[rows, columns].any():
                given = pixels_of(as_image(window[rows, columns]).convert(MODES[self.channels]))
                drawn = self.forward(given[None], mask[None, rows, columns, None], latent, label)[0]
                change = (drawn - given.astype(np.float32)) * np.outer(down, across)[..., None]
                change = change.mean(2, keepdims=True) if window.shape[2] == 1 else change
                changes[rows, columns] += change.round().astype(np.int16)
        window[...] = (changes + window).clip(0, 255)
