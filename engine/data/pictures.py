"""One image, from its bytes to what training sees: as a viewer shows it, then fitted to the size."""

import io
import math
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps

from ganforge.data import ink
from ganforge.data.levels import WhiteLevel, file_range, to_uint8
from ganforge.errors import UserError

Raw = bytes | np.ndarray  # an image file, or uint8 [H, W] or [H, W, C]
Size = tuple[int, int]  # width, height

# Pillow's other readers are rare or, like EPS, start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "TGA")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
FILTERS = dict.fromkeys(("smooth", "soft"), Image.Resampling.BICUBIC) | {"nearest": Image.Resampling.NEAREST}
SOFTEN = ImageFilter.GaussianBlur(0.7)
CENTRE = (0.5, 0.5)


class Look(NamedTuple):
    """Every setting that decides pixels, with size and channels resolved."""

    size: Size
    channels: int
    fit: str
    resample: str
    background: int  # under fit = "ink", the paper of most of the set: 0 or 255
    white_level: WhiteLevel

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], self.channels

    @property
    def plain(self) -> bool:
        """The picture is no more than a smoothly resized part of the image."""
        return self.fit != "ink" and self.resample == "smooth"

    @property
    def fill(self) -> tuple[int, ...]:
        return (0,) * 4 if self.channels == 4 else (self.background,) * self.channels


def open_image(raw: Raw) -> Image.Image:
    """Reads the header alone."""
    if isinstance(raw, np.ndarray):
        return Image.fromarray(raw[..., 0] if raw.shape[2:] == (1,) else raw)
    return Image.open(io.BytesIO(raw), formats=FORMATS)


@lru_cache(16)
def to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do. Viewers ignore a broken profile, and so does this."""
    if profile and mode in ("RGB", "RGBA", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                target = "RGB" if mode == "CMYK" else mode
                return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, target)
    return None


def orientation(image: Image.Image) -> int:
    """EXIF's: 1 is upright, and 5 to 8 exchange width and height."""
    with suppress(Exception):  # as in `_viewed`
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _reduce(image: Image.Image, look: Look) -> tuple[float, ...] | None:
    """Have a JPEG decode at down to 1/8 scale, for much less work. Its last row and column may then be
    partial, so this returns the left, top, width and height of the true picture, once it is upright."""
    side, whole = math.ceil(1.4 * max(look.size)), image.size  # the margin leaves antialiasing to the filter
    if not (drafted := image.draft(None, (side, side))) or image.size == whole:
        return None
    turn, extent = orientation(image), drafted[1][2:]
    step = -1 if turn in (5, 6, 7, 8) else 1
    (width, height), (columns, rows) = extent[::step], image.size[::step]
    return (columns - width) * (turn in (2, 3, 6, 7)), (rows - height) * (turn in (3, 4, 7, 8)), width, height


def _viewed(image: Image.Image, look: Look, maybe_mask: bool) -> Image.Image:
    """Upright, 8-bit and sRGB, with the channels of `look`; ink is grey."""
    # Pillow keeps only the high byte of 16-bit colour.
    narrowed = image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", ""))
    image.load()
    with suppress(Exception):  # broken EXIF fails in many ways, and viewers show the picture anyway
        ImageOps.exif_transpose(image, in_place=True)
    if maybe_mask and (image.mode.startswith("I") or image.getcolors(256)):
        raise UserError("a mask, judging by its few colours and the photo of the same name")
    if narrowed and 0 < np.asarray(image)[..., :3].max() < 16:
        raise UserError("16-bit colour that uses 12 bits at most would be black: rescale it")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        image = Image.fromarray(to_uint8(values, *file_range(values, look.white_level)))
    if image.has_transparency_data or image.mode == "P":
        image = image.convert("RGBA")
    if transform := to_srgb(image.info.get("icc_profile"), image.mode):
        image = transform.apply(image)
    if look.fit == "ink":
        return ink.on_paper(image)
    if image.mode == "RGBA" and look.channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (look.background,) * 3), image)
    return image if image.mode == MODES[look.channels] else image.convert(MODES[look.channels])


def placement(
    size: tuple[float, float], look: Look, at: tuple[float, float] = CENTRE
) -> tuple[tuple[float, ...], Size]:
    """The box (left, top, right, bottom) of an image that is used, and the size that it is scaled to."""
    (w, h), (width, height) = size, look.size
    if look.fit == "stretch":
        return (0, 0, w, h), look.size
    if look.fit == "pad":
        scale = min(width / w, height / h)
        return (0, 0, w, h), (max(round(w * scale), 1), max(round(h * scale), 1))
    scale = min(w / width, h / height)
    if scale == 1 or (scale > 1 and look.fit == "patch"):  # whole pixels, so that nothing is resampled
        across, down = at if look.fit == "patch" else CENTRE
        left, top = int(across * (w - width + 1)), int(down * (h - height + 1))
        return (left, top, left + width, top + height), look.size
    x, y = max(w - width * scale, 0) / 2, max(h - height * scale, 0) / 2
    return (x, y, w - x, h - y), look.size


def window(picture: np.ndarray, look: Look, at: tuple[float, float] = CENTRE) -> np.ndarray:
    """The patch of a decoded picture that lies `at` these fractions across and down; else all of it."""
    left, top, right, bottom = placement((picture.shape[1], picture.shape[0]), look, at)[0]
    return picture[int(top) : int(bottom), int(left) : int(right)]


def viewed(raw: Raw, look: Look, maybe_mask: bool) -> tuple[Image.Image, Size, tuple[float, ...] | None]:
    """The image before it is fitted, its own size, and what `_reduce` returns.

    Raises `UserError` with the reason if the image cannot be used.
    """
    try:
        image = open_image(raw)
        native = image.size
        reduced = _reduce(image, look) if look.fit != "patch" and look.plain else None
        return _viewed(image, look, maybe_mask), native, reduced
    except (UserError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise UserError("not an image, or one in a format that must first be converted to JPEG") from None
    except Image.DecompressionBombError:
        raise UserError(f"over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
    except Exception as error:  # Pillow's readers raise a dozen types on damaged input
        raise UserError(f"damaged: {error}") from None


def decode(raw: Raw, look: Look, maybe_mask: bool = False) -> tuple[np.ndarray, Size]:
    """uint8 [H, W, C], and the image's own size. An image that patches are cut from keeps that size."""
    image, native, reduced = viewed(raw, look, maybe_mask)
    if look.fit == "ink":
        image = ink.fitted(image, look.size, look.background, FILTERS[look.resample])
        image = image.convert(MODES[look.channels])
    elif look.fit != "patch" or image.width < look.size[0] or image.height < look.size[1]:
        x, y, width, height = reduced or (0, 0, *image.size)
        (left, top, right, bottom), size = placement((width, height), look)
        box = (x + left, y + top, x + right, y + bottom)
        image = image.resize(size, FILTERS[look.resample], box, reducing_gap=3)
        if size != look.size:
            padded = Image.new(image.mode, look.size, look.fill)
            padded.paste(image, ((look.size[0] - size[0]) // 2, (look.size[1] - size[1]) // 2))
            image = padded
    picture = np.atleast_3d(np.asarray(image.filter(SOFTEN) if look.resample == "soft" else image))
    return picture * (picture[..., 3:] > 0) if look.channels == 4 else picture, native  # no junk under alpha
