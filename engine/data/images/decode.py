"""One image, from its bytes to what training sees: as a viewer shows it, then fitted to the size."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_image, pixels_of
from ganforge.data.images import deep, ink, marks
from ganforge.data.images.levels import WhiteLevel, file_range, to_uint8

Size = tuple[int, int]  # width, height

# Pillow's other readers are rare or, like EPS, start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "TGA")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
FILTERS = dict.fromkeys(("smooth", "soft"), Image.Resampling.BICUBIC) | {"nearest": Image.Resampling.NEAREST}
SOFTEN = ImageFilter.GaussianBlur(0.7)
RAMP = bytes(range(256))
CENTRE = (0.5, 0.5)
SIDE_BY_SIDE = 1.8  # times its height is the least width of an image that is taken for two; over 16:9


class Half(NamedTuple):
    """The left or right half of an image that holds an input and its target."""

    whole: "Raw"
    right: bool
    sure: bool  # that it does, whatever its shape


class Pair(NamedTuple):
    target: "Raw"
    input: "Raw"


class Marked(NamedTuple):
    """A photo whose crop must hold what its masks or LabelMe files mark."""

    photo: bytes
    files: dict[str, bytes]  # by name


# Bytes are an image file; an array is uint8 [H, W] or [H, W, C].
Raw = bytes | np.ndarray | Half | Pair | Marked


class ImageSpec(NamedTuple):
    """Every setting that decides pixels, with size and channels resolved."""

    size: Size
    channels: int
    fit: str
    resample: str
    background: int  # under fit = "ink", the paper of most of the set: 0 or 255
    white_level: WhiteLevel
    inputs: int = 0  # channels of a `Pair`'s input, which follow its target's
    colourful: bool = False  # an image with no colour is of no use

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], self.channels + self.inputs

    @property
    def plain(self) -> bool:
        """Tell whether the picture is no more than a smoothly resized part of the image."""
        return self.fit != "ink" and self.resample == "smooth"

    @property
    def fill(self) -> tuple[int, ...]:
        return (0,) * 4 if self.channels == 4 else (self.background,) * self.channels


@contextmanager
def damage_refused() -> Iterator[None]:
    """Turn whatever Pillow raises on a user's bytes into a `UserError` that gives the cause."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise UserError("not an image, or one in a format that must first be converted to JPEG") from None
    except Image.DecompressionBombError:
        raise UserError(f"over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
    except Exception as error:  # Pillow's readers raise a dozen types on damaged input
        raise UserError(f"damaged: {error}") from None


def open_image(raw: Raw) -> Image.Image:
    """Open an image by its header alone: for a half, the whole image, and for a pair, the target."""
    if isinstance(raw, Half | Pair | Marked):
        return open_image(raw[0])
    if isinstance(raw, np.ndarray):
        return as_image(raw)
    return Image.open(io.BytesIO(raw), formats=FORMATS)


def has_colour(picture: np.ndarray) -> bool:
    """Tell whether uint8 [H, W, 3] has more colour than the trace that grey keeps when saved as colour."""
    red, green, blue = picture.astype(np.int16).transpose(2, 0, 1)
    return max(np.abs(red - green).max(), np.abs(blue - green).max()) > 3


def continuous(image: Image.Image) -> bool:
    """Tell whether the picture runs on across its middle, where two pictures side by side have a seam."""
    middle = image.width // 2
    if middle < 4:
        return False
    columns = np.asarray(image.crop((middle - 4, 0, middle + 4, image.height)), np.float32).swapaxes(0, 1)
    steps = np.abs(np.diff(columns, axis=0)).reshape(7, -1).mean(1)
    near, far = np.delete(steps, 3).mean(), np.abs(columns[0] - columns[-1]).mean()
    # A blank margin shows nothing either way, and neither does noise.
    return bool(steps[3] < 2 * near and near > 0.1 and far > 1.25 * near)


@lru_cache(16)
def grey_curve(profile: bytes | None) -> np.ndarray | None:
    """Return the sRGB level of each of a grey ICC profile's 256 levels, or None for any other profile."""
    if profile and profile[16:20] == b"GRAY":
        with suppress(OSError, ImageCms.PyCMSError):
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            exact = ImageCms.Flags.NOOPTIMIZE  # its shortcut is many levels out in the shadows
            transform = ImageCms.buildTransform(source, srgb, "L", "RGB", flags=exact)
            return np.asarray(transform.apply(Image.frombytes("L", (256, 1), RAMP)))[0, :, 1]
    return None


@lru_cache(16)
def to_srgb(profile: bytes | None, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """Return the conversion to sRGB, or None if none is needed. Like viewers, it ignores a broken profile."""
    if (curve := grey_curve(profile)) is not None and mode in ("L", "RGBA"):
        table = curve.tolist() if mode == "L" else [*curve.tolist() * 3, *RAMP]
        return lambda image: image.point(table)
    if profile and mode in ("RGB", "RGBA", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                target = "RGB" if mode == "CMYK" else mode
                return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, target).apply
    return None


def shown_levels(levels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Return float levels from 0 to 255 through a grey profile. Rounding first would band the shadows."""
    curve = grey_curve(profile)
    return levels if curve is None else np.interp(levels, np.arange(256), curve).astype(np.float32)


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation: 1 is upright, and 5 to 8 exchange width and height."""
    with suppress(Exception):  # as in `deep.upright`
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _reduce(image: Image.Image, spec: ImageSpec) -> tuple[float, ...] | None:
    """Have a JPEG decode at down to 1/8 scale, and return the left, top, width and height of its picture.

    The last row and column may then be partial, which the box leaves out once the image is upright.
    """
    whole = image.size
    side = math.ceil(1.4 * max(spec.size))  # the margin leaves antialiasing to the filter
    if not (drafted := image.draft(None, (side, side))) or image.size == whole:
        return None
    turn = orientation(image)
    step = -1 if turn in (5, 6, 7, 8) else 1
    (width, height), (columns, rows) = drafted[1][2:][::step], image.size[::step]
    return (columns - width) * (turn in (2, 3, 6, 7)), (rows - height) * (turn in (3, 4, 7, 8)), width, height


def _as_displayed(raw: Raw, image: Image.Image, spec: ImageSpec, maybe_mask: bool) -> Image.Image:
    """Return the image upright, 8-bit and sRGB, with the channels of `spec`. Ink is always grey."""
    narrowed = deep.is_colour(image)
    profile = image.info.get("icc_profile")
    deep.upright(image)
    if maybe_mask and (image.mode.startswith("I") or image.getcolors(256)):
        raise UserError("a mask, judging by its few colours and the photo of the same name")
    if deep.is_grey(image) or (narrowed and spec.white_level != "auto"):
        values = deep.values(image, lambda: open_image(raw))
        low, high = file_range(values, spec.white_level)
        if grey_curve(profile) is not None:
            values, high = shown_levels(values * (255 / high), profile), 255
            profile = None  # it has now been applied
        image = Image.fromarray(to_uint8(values, low, high))
    elif narrowed and 0 < np.asarray(image)[..., :3].max() < 16:
        raise UserError("16-bit colour that uses 12 bits at most would be black: set white_level")
    if image.has_transparency_data or image.mode == "P":
        image = image.convert("RGBA")
    if transform := to_srgb(profile, image.mode):
        image = transform(image)
    if spec.fit == "ink":
        return ink.on_paper(image)
    if image.mode == "RGBA" and spec.channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (spec.background,) * 3), image)
    return image if image.mode == MODES[spec.channels] else image.convert(MODES[spec.channels])


def placement(
    size: tuple[float, float], spec: ImageSpec, at: tuple[float, float] = CENTRE
) -> tuple[tuple[float, ...], Size]:
    """Return the box (left, top, right, bottom) of an image that is used, and the size that it becomes."""
    (w, h), (width, height) = size, spec.size
    if spec.fit == "stretch":
        return (0, 0, w, h), spec.size
    if spec.fit == "pad":
        scale = min(width / w, height / h)
        return (0, 0, w, h), (max(round(w * scale), 1), max(round(h * scale), 1))
    scale = min(w / width, h / height)
    if scale == 1 or (scale > 1 and spec.fit == "patch"):  # whole pixels, so that nothing is resampled
        across, down = at if spec.fit == "patch" else CENTRE
        left, top = int(across * (w - width + 1)), int(down * (h - height + 1))
        return (left, top, left + width, top + height), spec.size
    x, y = max(w - width * scale, 0) / 2, max(h - height * scale, 0) / 2
    return (x, y, w - x, h - y), spec.size


def window(picture: np.ndarray, spec: ImageSpec, at: tuple[float, float] = CENTRE) -> np.ndarray:
    """Return the patch of a decoded picture `at` these fractions across and down. Other fits give it all."""
    left, top, right, bottom = placement((picture.shape[1], picture.shape[0]), spec, at)[0]
    return picture[int(top) : int(bottom), int(left) : int(right)]


def _half(image: Image.Image, which: Half, spec: ImageSpec) -> Image.Image:
    def check(width: int, height: int) -> None:
        if not which.sure and width < SIDE_BY_SIDE * height:
            raise UserError(
                "too narrow for an input and a target side by side. If it is one, set pairs=left-right; "
                "or put the images in input/ and target/"
            )

    check(max(image.size), min(image.size))  # most are refused before they are decoded and turned
    check(*(image := _as_displayed(which, image, spec, False)).size)
    left = (image.width - image.width // 2) * which.right
    return image.crop((left, 0, left + image.width // 2, image.height))


def viewed(raw: Raw, spec: ImageSpec, maybe_mask: bool) -> tuple[Image.Image, Size, tuple[float, ...] | None]:
    """Return the image before it is fitted, its own size, and the box that `_reduce` returns.

    Raises `UserError` with the reason if the image cannot be used.
    """
    with damage_refused():
        image = open_image(raw)
        native = image.size
        if isinstance(raw, Half):
            return (half := _half(image, raw, spec)), half.size, None
        reduced = _reduce(image, spec) if spec.fit != "patch" and spec.plain else None
        return _as_displayed(raw, image, spec, maybe_mask), native, reduced


def decode(raw: Raw, spec: ImageSpec, maybe_mask: bool = False) -> tuple[np.ndarray, Size]:
    """Return uint8 [H, W, C] and the image's own size. An image that patches are cut from keeps that size."""
    if not isinstance(raw, Pair):
        picture, native, _ = _fitted(raw, spec, maybe_mask)
        if spec.colourful and not has_colour(picture):
            raise UserError("it has no colour to learn")
        return picture, native
    target, native, aspect = _fitted(raw.target, spec, False)
    try:
        given, size, its_aspect = _fitted(raw.input, spec._replace(channels=spec.inputs or 3), False)
    except UserError as error:
        raise UserError(f"its input is unusable ({error})") from None
    slack = 1 + 1 / min(*native, *size) + 0.01  # for rounding, when one was scaled from the other
    if given.shape[:2] != target.shape[:2] or (
        spec.fit != "stretch" and not 1 / slack <= aspect / its_aspect <= slack
    ):
        raise UserError("its input has another shape. If both show the same scene, set fit=stretch")
    return np.concatenate([target, given], 2), native


def _points(raw: Raw, size: Size) -> marks.Points:
    """Return the points that masks and outlines mark on a photo of this upright size."""
    found = [np.empty((0, 2))]
    for name, file in raw.files.items() if isinstance(raw, Marked) else ():
        try:
            with damage_refused():
                if name.lower().endswith(".json"):
                    found.append(marks.outlines(file))
                else:
                    found.append(marks.marked(deep.upright(open_image(file)), size))
        except UserError as error:
            raise UserError(f"its mask {name} is unusable ({error})") from None
    return np.concatenate(found)


def _surroundings(points: marks.Points, whole: Size, patch: Size) -> tuple[int, int, int, int]:
    """Return the box in which every patch reaches a quarter of its side into the bounds of the points."""
    side, room = np.array(patch), np.subtract(whole, patch)
    start = np.clip(points.min(0) - 0.75 * side, 0, room).astype(int)
    end = np.clip(points.max(0) - 0.25 * side, 0, room).astype(int) + side
    return int(start[0]), int(start[1]), int(end[0]), int(end[1])


def _fitted(raw: Raw, spec: ImageSpec, maybe_mask: bool) -> tuple[np.ndarray, Size, float]:
    """Return one image's picture, its own size, and its upright width over its height."""
    image, native, reduced = viewed(raw, spec, maybe_mask)
    x, y, width, height = reduced or (0, 0, *image.size)
    points = _points(raw, native if (native[0] > native[1]) == (width > height) else native[::-1])
    points = points * max(width, height) / max(native)
    if len(points) and spec.fit == "patch" and min(np.subtract(image.size, spec.size)) >= 0:
        image = image.crop(_surroundings(points, image.size, spec.size))
    if spec.fit == "ink":
        image = ink.fitted(image, spec.size, spec.background, FILTERS[spec.resample])
        image = image.convert(MODES[spec.channels])
    elif spec.fit != "patch" or image.width < spec.size[0] or image.height < spec.size[1]:
        (left, top, right, bottom), size = placement((width, height), spec)
        if len(points):
            across = marks.window_start(points[:, 0], right - left, width) - left
            down = marks.window_start(points[:, 1], bottom - top, height) - top
            left, right = left + across, min(right + across, width)
            top, bottom = top + down, min(bottom + down, height)
        box = (x + left, y + top, x + right, y + bottom)
        image = image.resize(size, FILTERS[spec.resample], box, reducing_gap=3)
        if size != spec.size:
            padded = Image.new(image.mode, spec.size, spec.fill)
            padded.paste(image, ((spec.size[0] - size[0]) // 2, (spec.size[1] - size[1]) // 2))
            image = padded
    picture = pixels_of(image.filter(SOFTEN) if spec.resample == "soft" else image)
    picture = picture * (picture[..., 3:] > 0) if spec.channels == 4 else picture  # no junk under alpha
    return picture, native, width / height
