"""uint8 images, [H, W, C], as sheets, PNG files and animations."""

import io
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from PIL import Image

from ganforge.base.errors import UserError

GAP = 2
LUMA = (0.299, 0.587, 0.114)  # BT.601's, as Pillow makes grey
FRAME_MILLISECONDS = 50


def as_array(values: ArrayLike, what: str, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return a caller's array or nested lists as an array. `what` names them in a refusal."""
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise UserError(f"the {what} must be numbers, all of one shape: {error}") from None


def luma(rgb: np.ndarray) -> np.ndarray:
    """Return the float32 brightness [...] of colours [..., 3 or 4], in their own units."""
    red, green, blue = (rgb[..., channel] * np.float32(weight) for channel, weight in enumerate(LUMA))
    return red + green + blue


def sheet(images: np.ndarray, together: int = 1) -> np.ndarray:
    """Return [N, H, W, C] as a contact sheet on white, with about as many images across as down.

    No row ends within a run of `together`.
    """
    count, height, width, channels = images.shape
    across = together * math.ceil(math.sqrt(count) / together)
    down = math.ceil(count / across)
    cells = np.full((down * across, height + GAP, width + GAP, channels), 255, np.uint8)
    cells[:count, :height, :width] = images
    rows = cells.reshape(down, across, *cells.shape[1:]).swapaxes(1, 2)
    return rows.reshape(down * (height + GAP), across * (width + GAP), channels)[:-GAP, :-GAP]


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def pixels_of(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def opaque(image: Image.Image) -> Image.Image:
    """Return the image in RGB, with white behind its transparency."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def alike(*images: np.ndarray) -> list[np.ndarray]:
    """Return images [H, W, C] in the channels of the one that has most, so that they can share a picture."""
    mode = as_image(max(images, key=lambda image: image.shape[2])).mode
    return [pixels_of(as_image(image).convert(mode)) for image in images]


def encoded(image: Image.Image, format: str, **options: Any) -> bytes:
    """Return the image as a file, with Pillow's options for that format."""
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(image: np.ndarray) -> bytes:
    # On photos and samples, coding only runs is half as fast again as the full search, and as small.
    return encoded(as_image(image), "PNG", compress_type=zlib.Z_RLE)


def _paletted(frame: np.ndarray) -> Image.Image:
    """Quantise a frame. A palette chosen from every pixel would take twenty times as long as drawing them."""
    if frame.shape[-1] == 1:
        return as_image(frame)
    image = opaque(as_image(frame))
    palette = image.resize((64, 64), Image.Resampling.NEAREST).quantize(method=Image.Quantize.MEDIANCUT)
    return image.quantize(palette=palette, dither=Image.Dither.NONE)


def gif(frames: Iterable[np.ndarray]) -> bytes:
    """Return an endlessly looping GIF, in which each frame has a palette of its own."""
    images = map(_paletted, frames)
    return encoded(
        next(images), "GIF", save_all=True, append_images=images, duration=FRAME_MILLISECONDS, loop=0
    )
