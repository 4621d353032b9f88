"""Decoding a whole source: a quick look to choose size and channels, then every image, in parallel."""

import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.limits import cpu_count
from ganforge.base.pool import ordered_map
from ganforge.base.terminal import bar
from ganforge.config.data import DataSettings
from ganforge.data.images.decode import (
    ImageSpec,
    Raw,
    Size,
    damage_refused,
    decode,
    has_colour,
    open_image,
    viewed,
)
from ganforge.data.images.ink import paper_of
from ganforge.data.sources import Source, checksum
from ganforge.data.sources.selection import spread

PAPER_SAMPLE = 64
SAMPLE = 256
CHUNK_BYTES = 1 << 20  # the allocator reuses buffers this small, and faults larger ones in anew

# Pillow warns of odd metadata and of images that are merely large. Neither is the user's problem.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


class Chunk(NamedTuple):
    """Consecutive images of a source."""

    pixels: bytes  # of the usable ones, end to end
    rows: list[tuple[int, ...]]  # each image's checksum, height and width (0 if unusable), and own size
    skipped: dict[str, str]  # name: why


def _paper(source: Source, spec: ImageSpec, names: Sequence[str]) -> int:
    """Return black if most of these images are light ink on dark, and otherwise white."""

    def paper(raw: Raw) -> int:
        levels = np.asarray(viewed(raw, spec, False)[0])
        usual = 255 if np.median(levels) > 64 else 0  # decides for a tight crop, which shows neither
        return paper_of(levels, usual)

    papers = [*source.usable(names, paper).values()]
    return 0 if 2 * papers.count(0) > len(papers) else 255


def probe(source: Source, settings: DataSettings) -> tuple[ImageSpec, int]:
    """Return the spec, resolved from an even sample, and an estimate of one decoded image's bytes."""
    spec = ImageSpec((16, 16), 3, "stretch", "smooth", settings.background, settings.white_level)
    given = [settings.channels, {"pairs": settings.input_channels, "defects": 1}.get(settings.reads, 0)]
    if given[0] == "auto" and (settings.fit == "ink" or settings.reads == "colours"):
        given[0] = 1 if settings.fit == "ink" else 3
    grey = [each == "auto" for each in given]  # as far as has been seen, of the targets and the inputs
    count = len(source.names)
    sample = [source.names[at] for at in np.linspace(0, count - 1, min(count, SAMPLE), dtype=int)]
    needs_sizes = settings.size == "auto" or settings.fit == "patch"
    sizes: list[Size] = []
    skipped = {}
    for tried, name in enumerate(chain(sample, source.names)):  # past the sample only to find one image
        if sizes and (tried >= len(sample) or not (any(grey) or needs_sizes)):
            break
        try:
            if any(grey) or not sizes:
                picture, size = source.decode(name, spec)
                grey = [was and not has_colour(picture[..., 3 * i :][..., :3]) for i, was in enumerate(grey)]
            else:
                with damage_refused():
                    size = open_image(source.read(name)).size
            sizes.append(size)
        except (UserError, OSError) as error:
            skipped[name] = str(error)
    if not sizes:
        raise source.nothing_usable(skipped)
    side = min(max(round(statistics.median_low(map(min, sizes)) / 8), 1) * 8, settings.auto_side)
    as_they_are = len(set(sizes)) == 1 and all(4 <= each <= settings.auto_side for each in sizes[0])
    suited = sizes[0] if as_they_are else (side, side)
    channels, inputs = (
        each if isinstance(each, int) else 1 if plain else 3 for each, plain in zip(given, grey, strict=True)
    )
    spec = spec._replace(
        size=suited if settings.size == "auto" else settings.size,
        channels=channels,
        inputs=inputs,
        colourful=settings.reads == "colours",
        fit=settings.fit,
        resample=settings.resample,
    )
    if spec.fit == "ink":
        spec = spec._replace(background=_paper(source, spec, spread(sample, PAPER_SAMPLE)))
    own_pixels = int(statistics.mean(map(math.prod, sizes))) if spec.fit == "patch" else 0
    return spec, max(math.prod(spec.size), own_pixels) * spec.shape[2]


def _decode_chunk(source: Source, spec: ImageSpec, indices: range) -> Chunk:
    pixels, rows, skipped = [], list[tuple[int, ...]](), {}
    for name in source.names[indices.start : indices.stop]:
        crc = 0
        try:
            raw = source.read(name)
            crc = checksum(raw)
            picture, size = decode(raw, spec, name in source.maybe_masks)
            pixels.append(picture.tobytes())
            rows.append((crc, *picture.shape[:2], *size))
        except (UserError, PermissionError) as error:
            rows.append((crc, 0, 0, 0, 0))
            skipped[name] = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        except OSError as error:  # a disk that went away must not be cached as a run of bad files
            raise UserError(f"Cannot read {name!r} in {source.title}: {error.strerror}. Try again.") from None
    return Chunk(b"".join(pixels), rows, skipped)


def decode_all(
    source: Source, spec: ImageSpec, image_bytes: int, workers: int, start: int = 0
) -> Iterator[Chunk]:
    """Yield the images from `start` on, in order, with a few chunks in memory at a time."""
    count = len(source.names)
    length = min(max(CHUNK_BYTES // max(image_bytes, sum(source.file_sizes) // count), 1), 256)
    starts = range(start, count, length)
    workers = max(min(workers or cpu_count(), len(starts)), 1)
    parts = (range(first, first + length) for first in starts)
    # Small images spend most of their time holding the GIL, so processes win.
    decoding = ordered_map(partial(_decode_chunk, source, spec), parts, workers, fork=True)
    try:
        with decoding as chunks, bar(transient=True) as show:
            for first, chunk in zip(starts, chunks, strict=True):
                show((first + len(chunk.rows)) / count, f"Decoding {count:,} images")
                yield chunk
    except BrokenExecutor:
        raise UserError("A decoding process died, most likely out of memory. Set workers lower.") from None
