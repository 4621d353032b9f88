"""One file through a paired model: what it holds besides 8-bit pixels comes out the other side."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ganforge.base.pixels import LUMA, as_image, pixels_of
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
    """What `converted` was given, if it made this file."""
    with suppress(Exception), Image.open(path, formats=("PNG", "TIFF")) as image:  # anything may be there
        return image.info.get(MARK) or image.getexif()[ExifTags.Base.ImageDescription].removeprefix(
            f"{MARK} "
        )
    return None


def _dpi(image: Image.Image) -> tuple[float, float] | None:
    """Across and down, once upright. Where a file has none, Pillow reads 1 in a TIFF and 72 in a JPEG."""
    if (
        image.info.get("dpi") == (72, 72)
        and image.format in ("JPEG", "MPO")
        and not image.info.get("jfif_unit")
    ):
        with suppress(Exception):  # broken EXIF
            return (72, 72) if ExifTags.Base.XResolution in image.getexif() else None
        return None
    across, down = map(float, image.info.get("dpi", (0, 0)))
    if not (1 < across < 1e6 and 1 < down < 1e6):
        return None
    return (down, across) if across != down and orientation(image) > 4 else (across, down)


def _fine(raw: bytes, white_level: WhiteLevel) -> np.ndarray | None:
    """[H, W]: what reading a deeper file at 8 bits takes from its luma, in levels."""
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
    coarse = (image if as_is else as_image(to_uint8(values, 0, white))).convert("L")
    return ((_luma(values) if colour else values.astype(np.float32)) * (255 / white)).clip(0, 255) - coarse


def _luma(rgb: np.ndarray) -> np.ndarray:
    return sum(rgb[..., channel] * np.float32(weight) for channel, weight in enumerate(LUMA))  # type: ignore[return-value]


def _deepened(output: np.ndarray, luma: np.ndarray) -> np.ndarray:
    """uint8 RGB or RGBA as uint16, moved by less than a level to this exact luma."""
    wide, change = output * np.uint16(257), 257 * (luma - _luma(output))
    for channel in range(3):
        wide[..., channel] = np.rint(wide[..., channel] + change).clip(0, 65535)
    return wide


def has_pages(raw: bytes) -> bool:
    """A phone's JPEG may hold a depth map, which is no page."""
    return (image := open_image(raw)).format != "MPO" and getattr(image, "is_animated", False)


def _input_columns(model: Translator, raw: bytes) -> slice:
    """A model that learned from side-by-side pairs takes the input half of a file that is such a pair."""
    if not (side := model.fitting.get("input_half")):
        return slice(None)
    image = viewed(raw, model.spec(3), False)[0]  # in grey, a colouriser's two halves are the same
    wide = image.width >= SIDE_BY_SIDE * image.height * min(model.size[0] / model.size[1], 1)
    if (half := image.width // 2) and wide and not continuous(image):
        return slice(half) if side == "left" else slice(-half, None)
    return slice(None)


def converted(model: Translator, raw: bytes, tiff: bool, mark: str) -> tuple[bytes, bool]:
    """The output for an image file, as a PNG or TIFF file, and whether only half of the file was its input.

    Raises `UserError` if the input is unusable.
    """
    alpha, colours = None, model.task == "colorize"
    image = viewed(raw, model.spec(model.input_channels), False)[0]
    header, columns = open_image(raw), _input_columns(model, raw)
    if colours and header.has_transparency_data:
        image = viewed(raw, model.spec(4), False)[0]
        image, alpha = image.convert("L"), pixels_of(image.getchannel("A"))[:, columns]
    given = pixels_of(image)[:, columns]
    output = model.translate(given)
    output = output if alpha is None or alpha.min() == 255 else np.concatenate([output, alpha], 2)
    dpi, buffer = _dpi(header), io.BytesIO()
    if tiff:
        import tifffile

        if colours and (fine := _fine(raw, model.fitting["white_level"])) is not None:
            output = _deepened(output, given[..., 0] + fine[:, columns])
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
