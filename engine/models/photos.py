"""Runs a paired model on one image file, and keeps its transparency, resolution and 16-bit levels."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ganforge.base.pixels import as_image, luma, pixels_of
from ganforge.data.images import deep
from ganforge.data.images.decode import (
    SIDE_BY_SIDE,
    continuous,
    grey_curve,
    open_image,
    orientation,
    shown_levels,
    viewed,
)
from ganforge.data.images.levels import WhiteLevel, file_range, to_uint8
from ganforge.models.translator import Translator

MARK = "ganforge"  # the key of a PNG's text, and the start of a TIFF's description


def mark_of(path: Path) -> str | None:
    """Return the mark that `translate_file` stored in this file. Any other file has another, or None."""
    try:
        with Image.open(path, formats=("PNG", "TIFF")) as image:
            if image.format == "PNG":
                return image.info.get(MARK)
            return str(image.getexif().get(ExifTags.Base.ImageDescription)).removeprefix(f"{MARK} ")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def _dpi(image: Image.Image) -> tuple[float, float] | None:
    """Return the upright resolution, across and down. For none, Pillow reads 1 in a TIFF and 72 in a JPEG."""
    from_exif = image.format in ("JPEG", "MPO") and not image.info.get("jfif_unit")
    if from_exif and image.info.get("dpi") == (72, 72):  # Pillow has read what it can of the EXIF by now
        return (72, 72) if ExifTags.Base.XResolution in image.getexif() else None
    across, down = map(float, image.info.get("dpi", (0, 0)))
    if not (1 < across < 1e6 and 1 < down < 1e6):
        return None
    return (down, across) if across != down and orientation(image) > 4 else (across, down)


def _rounding_error(raw: bytes, white_level: WhiteLevel) -> np.ndarray | None:
    """Return what the luma of a deep file loses when read at 8 bits: [H, W], in levels, or else None."""
    image = open_image(raw)
    colour = deep.is_colour(image)
    if not (colour or deep.is_grey(image)):
        return None
    values = deep.values(deep.upright(image), lambda: open_image(raw))
    as_is = colour and white_level == "auto"  # it was read by its high bytes
    white = 65535 if as_is else file_range(values, white_level)[1]
    if grey_curve(profile := image.info.get("icc_profile")) is not None:
        exact = shown_levels(values * (255 / white), profile)
        return exact - np.rint(exact)
    coarse = np.asarray((image if as_is else as_image(to_uint8(values, 0, white))).convert("L"))
    return ((luma(values) if colour else values.astype(np.float32)) * (255 / white)).clip(0, 255) - coarse


def _as_16_bit(output: np.ndarray, exact_luma: np.ndarray) -> np.ndarray:
    """Return uint8 RGB or RGBA as uint16, moved by less than a level to `exact_luma`."""
    wide = output * np.uint16(257)
    change = 257 * (exact_luma - luma(output))
    for channel in range(3):
        wide[..., channel] = np.rint(wide[..., channel] + change).clip(0, 65535)
    return wide


def has_pages(raw: bytes) -> bool:
    """Return whether a file has several pages or frames. The depth map in a phone's JPEG does not count."""
    return (image := open_image(raw)).format != "MPO" and getattr(image, "is_animated", False)


def _input_columns(model: Translator, raw: bytes) -> slice:
    """Return the input half of a side-by-side pair, if the model learned from such, and else all columns."""
    if not (side := model.fitting.get("input_half")):
        return slice(None)
    image = viewed(raw, model.spec(3), False)[0]  # in grey, a colouriser's two halves are the same
    wide = image.width >= SIDE_BY_SIDE * image.height * min(model.size[0] / model.size[1], 1)
    if (half := image.width // 2) and wide and not continuous(image):
        return slice(half) if side == "left" else slice(-half, None)
    return slice(None)


def translate_file(model: Translator, raw: bytes, tiff: bool, mark: str) -> tuple[bytes, bool]:
    """Return the output for an image file, as a PNG or TIFF, and whether only half of it was the input.

    Raises `UserError` if the input is unusable.
    """
    colourises = model.task == "colorize"
    image = viewed(raw, model.spec(model.input_channels), False)[0]
    header = open_image(raw)
    columns = _input_columns(model, raw)
    alpha = None
    if colourises and header.has_transparency_data:
        image = viewed(raw, model.spec(4), False)[0]
        alpha = pixels_of(image.getchannel("A"))[:, columns]
        image = image.convert("L")
    pixels = pixels_of(image)[:, columns]
    output = model.translate(pixels)
    if alpha is not None and alpha.min() < 255:
        output = np.concatenate([output, alpha], 2)
    dpi = _dpi(header)
    buffer = io.BytesIO()
    if tiff:
        import tifffile

        if colourises and (lost := _rounding_error(raw, model.fitting["white_level"])) is not None:
            output = _as_16_bit(output, pixels[..., 0] + lost[:, columns])
        grey = output.shape[2] == 1
        tifffile.imwrite(
            buffer, output[..., 0] if grey else output, photometric="minisblack" if grey else "rgb",
            compression="zlib", compressionargs={"level": 1}, predictor=True, description=f"{MARK} {mark}",
            metadata=None, resolution=dpi, resolutionunit="inch" if dpi else None,
        )  # fmt: skip
    else:
        (text := PngImagePlugin.PngInfo()).add_text(MARK, mark)
        # The default level is several times slower on a large photo.
        as_image(output).save(buffer, "PNG", pnginfo=text, dpi=dpi, compress_level=1)
    return buffer.getvalue(), columns != slice(None)
