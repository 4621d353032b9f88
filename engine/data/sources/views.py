"""A painter's training images: crops around each defect, at the photos' own resolution."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, zip_longest

import numpy as np
from PIL import Image

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_image, pixels_of
from ganforge.config.data import DataSettings
from ganforge.data.images.decode import ImageSpec, Pair, Size, has_colour, viewed
from ganforge.data.images.defects import Defect, union
from ganforge.data.images.shapes import Shape, random_map
from ganforge.data.sources.selection import spread
from ganforge.data.sources.source import Source, checksum, digest

VIEWS, FEWEST_VIEWS = 2048, 4  # in all, and of each defect
MOST_SHAPES = 256
SMALLEST_SIDE = 64  # that size = "auto" takes


def photo_of(source: Source, name: str, settings: DataSettings, channels: int) -> np.ndarray:
    """Return a photo at its own size, as uint8 [H, W, channels]."""
    spec = ImageSpec((1, 1), channels, "patch", "smooth", settings.background, settings.white_level)
    return pixels_of(viewed(source.read(name), spec, False)[0])


def near(defect: Defect, reach: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a point within `reach` of the defect's edge, so that a crop there also holds sound surface."""
    down = rng.choice(np.flatnonzero(defect.mask.any(1)))
    across = rng.choice(np.flatnonzero(np.diff(defect.mask[down], prepend=False, append=False)))
    return np.array([defect.left + across, defect.top + down]) + rng.uniform(-reach, reach)


def crop(
    photo: Image.Image, mask: Image.Image, centre: np.ndarray, size: Size, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a view of a photo and its mask. Half of them move by whole pixels, and so stay sharp."""
    matrix = random_map(rng) if rng.random() < 0.5 else np.eye(2)
    reach = np.abs(matrix) @ size / 2
    if (shrink := min(photo.size / (2 * reach))) < 1:  # the photo is smaller than the view
        matrix, reach = matrix * shrink, reach * shrink
    origin = np.clip(centre, reach, photo.size - reach) - matrix @ size / 2
    origin = origin.round() if matrix[0, 1] == 0 and shrink >= 1 else origin
    affine = np.c_[matrix, origin].ravel().tolist()
    pixels = photo.transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BICUBIC)
    marked = mask.transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    return pixels_of(pixels), (pixels_of(marked) > 112) * np.uint8(255)


def crop_size(defects: Iterable[Defect], settings: DataSettings) -> Size:
    """Return the size that was asked for, or else one that shows a typical defect from side to side."""
    if settings.size != "auto":
        return settings.size
    thickness = statistics.median(each.mask.sum() / max(each.mask.shape) for each in defects)
    side = min(max(32 * round(2 * thickness / 32), SMALLEST_SIDE), settings.auto_side)
    return side, side


def no_defects(source: Source, split: str) -> UserError:
    held = "" if split != "train" else " If only the test split has defects, set split=all."
    return UserError("\n".join([
        f"The {split} images of {source.title} have no marked defect. Give masks, LabelMe or COCO polygons, "
        f"or YOLO or VOC boxes.{held}", *source.remarks([], {}, 5),
    ]))  # fmt: skip


def views(source: Source, settings: DataSettings) -> tuple[Source, DataSettings, tuple[str, ...]]:
    """Return the crops as pairs of photo and mask, the settings that read those, and each `Shape` as text.

    A crop depends only on its photo and its number, so they are cached and streamed as any images are.
    """
    marked = [name for name in source.names if source.defects[name]]
    if not (found := [(name, each) for name in marked for each in source.defects[name]]):
        raise no_defects(source, settings.split)
    size, channels = crop_size((each for _, each in found), settings), settings.channels
    if channels == "auto":
        sample = replace(source, read=lambda name: photo_of(source, name, settings, 3))
        channels = 3 if any(sample.usable(spread(marked, 8), has_colour).values()) else 1  # type: ignore[arg-type]

    @lru_cache(2)
    def opened(name: str) -> tuple[Image.Image, Image.Image, int]:
        photo = photo_of(source, name, settings, channels)
        mask = union(source.defects[name], *photo.shape[:2])
        return as_image(photo), as_image(mask), checksum(source.read(name))

    def read(view: str) -> Pair:
        name, number, take = view.rsplit("#", 2)
        photo, mask, seed = opened(name)
        rng = np.random.default_rng([seed, int(number), int(take)])
        return Pair(
            *crop(photo, mask, near(source.defects[name][int(number)], np.divide(size, 4), rng), size, rng)
        )

    takes = range(max(math.ceil(VIEWS / len(found)), FEWEST_VIEWS))
    names = [
        f"{name}#{n}#{take}" for name in marked for n in range(len(source.defects[name])) for take in takes
    ]
    by_class = defaultdict(list)
    for at in np.random.default_rng(0).permutation(len(found)):
        by_class[found[at][1].label].append(int(at))
    turns = (at for at in chain.from_iterable(zip_longest(*by_class.values())) if at is not None)
    shapes = []
    for name, defect in (found[at] for at in sorted(islice(turns, max(MOST_SHAPES, len(by_class))))):
        try:
            photo, _, seed = opened(name)
        except UserError as error:
            raise UserError(f"{name} has a marked defect, but is {error}. Mend or remove it.") from None
        shapes.append(Shape.of(defect, pixels_of(photo), len(source.defects[name]), seed).to_text())
    good = len(source.names) - len(marked)
    note = f"The images are crops of {len(found):,} defects on {len(marked):,} photos. Good photos: {good:,}"
    crops = replace(
        source, names=names, labels=[each.label for _, each in found for _ in takes], read=read, whole=False,
        notes=[note, *source.notes], class_folders=set(), file_sizes=[],
        stamp=source.stamp and digest([source.stamp, source.marks, "views"], names),
    )  # fmt: skip
    return (
        crops,
        replace(settings, size=size, channels=channels, fit="crop", resample="smooth"),
        tuple(shapes),
    )
