"""`ganforge inspect`: what training will see."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ganforge.base.errors import UserError
from ganforge.base.files import create, write_atomic
from ganforge.base.pixels import alike, as_image, encoded, opaque, sheet
from ganforge.base.terminal import listed, printable
from ganforge.config.data import DataSettings, Say
from ganforge.data.images.decode import ImageSpec, Size, window
from ganforge.data.loaders.cache import load_pixels
from ganforge.data.loaders.decoding import decode_all, probe
from ganforge.data.loaders.subsets import held_out
from ganforge.data.sources import SHEET, Data, Source, open_source
from ganforge.data.sources.views import views

SHEET_IMAGES = 144
TILE = 128
EXAMPLES = 4  # of each remark, unless all are asked for


@dataclass(frozen=True)
class Report:
    count: int
    size: Size
    channels: int
    classes: dict[str, int]  # name: images
    own_sizes: Counter[Size]  # as stored, before rotation and fitting
    skipped: dict[str, str]  # name: why
    duplicates: list[list[str]]  # groups of images with the same pixels as training sees them
    remarks: list[str]
    out: Path | None
    source: Source
    labels: list[str]  # of each usable image

    def lines(self, all: bool = False) -> list[str]:
        """Return the report as plain text, which fits on a screen unless `all` is asked for."""
        most = None if all else EXAMPLES
        ordered = sorted(self.own_sizes.elements(), key=math.prod)
        small, middle, large = (f"{w}x{h}" for w, h in (ordered[0], ordered[len(ordered) // 2], ordered[-1]))
        classes = f" in {len(self.classes):,} classes" if len(self.classes) > 1 else ""
        lines = [
            f"Images: {self.count:,}{classes}, trained at {self.size[0]}x{self.size[1]}x{self.channels}",
            f"Sizes: all {small}"
            if len(self.own_sizes) == 1
            else f"Sizes: {small} to {large}, median {middle}",
            *self.source.reading(self.labels, self.skipped, None if all else 4 * EXAMPLES),
            *(
                f"  {listed(files)}: the mask of {photo}"
                for photo, files in islice(self.source.masks.items(), most and 1)
            ),
            *self.source.remarks(self.labels, self.skipped, most),
            f"Exact duplicates: {sum(len(group) - 1 for group in self.duplicates):,}",
            *(f"  {listed(group, most or len(group))}" for group in self.duplicates[:most]),
            f"Contact sheet: {self.out / SHEET}"
            if self.out
            else "Add --out DIR for each image and a contact sheet",
        ]
        return list(map(printable, lines))

    def as_json(self, all: bool = False) -> dict[str, Any]:
        """Return the report as data. Its lists of files hold a few examples, unless `all` is asked for."""
        most = None if all else EXAMPLES
        return {
            "count": self.count,
            "size": list(self.size),
            "channels": self.channels,
            "classes": self.classes,
            "left_out": {"masks": 0, "test": 0, **self.source.left_out, "unusable": len(self.skipped)},
            "duplicate_count": sum(len(group) - 1 for group in self.duplicates),
            "masks": dict(islice(self.source.masks.items(), most)),
            "skipped": dict(sorted(self.skipped.items())[:most]),
            "duplicates": [group[:most] for group in self.duplicates[:most]],
            "remarks": self.source.remarks(self.labels, self.skipped, most),
            "contact_sheet": self.out and str(self.out / SHEET),
        }


# Each usable image's name, label, picture and own size.
Pictures = Iterator[tuple[str, str, np.ndarray, Size]]


def _decoded(
    source: Source, spec: ImageSpec, image_bytes: int, workers: int, skipped: dict[str, str]
) -> Pictures:
    """Yield the pictures without caching them, so that a set of any size will do."""
    items = zip(source.names, source.labels, strict=True)
    for chunk in decode_all(source, spec, image_bytes, workers):
        skipped |= chunk.skipped
        offset = 0
        for (_, height, width, own_width, own_height), (name, label) in zip(chunk.rows, items, strict=False):
            if height:
                picture = np.ndarray((height, width, spec.shape[2]), np.uint8, chunk.pixels, offset)
                offset += picture.size
                yield name, label, picture, (own_width, own_height)


def _pictures(
    source: Source,
    spec: ImageSpec,
    image_bytes: int,
    settings: DataSettings,
    skipped: dict[str, str],
    say: Say,
) -> Pictures:
    """Yield the pictures through the cache entry that training will use, if there can be one."""
    if source.stamp and settings.loader != "dali":
        try:
            rest, held = held_out(source, spec, settings.validation) if settings.paired else (source, {})
            pixels = load_pixels(rest, spec, image_bytes, settings, say)
        except UserError as error:
            say(f"Warning: nothing is cached for training. {error}")
        else:
            skipped |= pixels.skipped
            with closing(pixels):
                yield from ((rest.names[at], rest.labels[at], *each) for at, *each in pixels.each())  # type: ignore[misc]
            source = replace(source, names=list(held), labels=[""] * len(held))
    if source.names:
        yield from _decoded(source, spec, image_bytes, settings.workers, skipped)


def _shown(picture: np.ndarray, spec: ImageSpec) -> Image.Image:
    """Return the picture as an image. A pair is put side by side, with its input on the left."""
    target, given = np.split(picture, [spec.channels], 2)
    return as_image(np.hstack(alike(given, target)) if spec.inputs else target)


def inspect(data: Data, settings: DataSettings, out: Path | None = None, say: Say = lambda _: None) -> Report:
    """Decode every image. With `out`, a new or empty folder, write each there and add a contact sheet."""
    source = open_source(data, settings, (), say)
    if settings.reads == "defects":
        source, settings, _ = views(source, settings)
    spec, image_bytes = probe(source, settings)
    skipped: dict[str, str] = {}
    labels: list[str] = []
    sizes = Counter[Size]()
    tiles = []
    same = defaultdict(list)
    stride = math.ceil(len(source.names) / SHEET_IMAGES)
    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
            if any(out.iterdir()):
                raise UserError(f"{out} is not empty. Give --out a new folder.")
            create(out / SHEET, b"")  # first, so that even half-written output is never taken for data
        for name, label, picture, own_size in _pictures(source, spec, image_bytes, settings, skipped, say):
            if out:
                image = _shown(window(picture, spec), spec)
                create(out / f"{name}.png", encoded(image, "PNG", compress_level=1), sync=False)
                if len(labels) % stride == 0:
                    image.thumbnail((TILE, TILE))
                    tiles.append(np.asarray(opaque(image)))
            labels.append(label)
            sizes[own_size] += 1
            same[picture.shape, hashlib.sha256(picture.data).digest()].append(name)
        if not labels:
            raise source.nothing_usable(skipped)
        if out:
            overview = as_image(sheet(np.stack(tiles)))
            write_atomic(out / SHEET, encoded(overview, "JPEG", quality=92, subsampling=0))
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or out}: {error.strerror}. Give --out another folder."
        ) from None
    classes = dict(sorted(Counter(filter(None, labels)).items()))
    duplicates = [group for group in same.values() if len(group) > 1]
    count = len(labels)
    if settings.reads == "labelled":
        labels = [*filter(None, labels)]
    remarks = source.remarks(labels, skipped)
    skipped = source.skipped | skipped
    return Report(
        count, spec.size, spec.channels, classes, sizes, skipped, duplicates, remarks, out, source, labels
    )
