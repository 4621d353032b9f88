"""The full values of files with more than 8 bits, which Pillow reads only in part."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from ganforge.base.errors import UserError

OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def upright(image: Image.Image) -> Image.Image:
    """Load the image, turn it in place by its EXIF orientation, and return it."""
    image.load()
    with suppress(Exception):  # broken EXIF fails in many ways, and viewers show the picture anyway
        ImageOps.exif_transpose(image, in_place=True)
    return image


def is_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Return the arguments of the tile's decoder, of which the first is the layout of the bytes."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def is_colour(image: Image.Image) -> bool:
    """Tell whether the image is 16-bit colour, which Pillow forgets once it has loaded it."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("RGB") and tags.get(PLANAR_CONFIGURATION) == 2 and 16 in tags[BITSPERSAMPLE]:
        raise UserError("16-bit colour in separate planes is not read: save it with interleaved pixels")
    layouts = (str(_arguments(tile)[0]) for tile in getattr(image, "tile", ()))
    return any(layout.startswith("RGB") and ";16" in layout for layout in layouts)


def values(image: Image.Image, reopen: Callable[[], Any]) -> np.ndarray:
    """Return the full values, [H, W] or [H, W, C], of an `upright` image that is deep grey or colour."""
    found = np.asarray(image)
    if is_grey(image):
        negative = (
            found.dtype.kind == "u" and getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0
        )
        return ~found if negative else found
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one.
    other = reopen()
    tiles = ((tile, *_arguments(tile)) for tile in other.tile)
    other.tile = [
        t._replace(args=(layout[:-1] + OTHER_ORDER[layout[-1]], *rest)) for t, layout, *rest in tiles
    ]
    return found.astype(np.uint16) << 8 | np.asarray(upright(other))
