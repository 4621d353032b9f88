"""A mask file as its connected regions, each with the value that marks it."""

import numpy as np
from PIL import Image

from ganforge.base.errors import UserError
from ganforge.data.images import deep
from ganforge.data.images.defects import Defect, tight
from ganforge.data.images.marks import RINGING, border

WHITE = 255
SPECK = 4  # pixels; a smaller region of a JPEG is noise
MAX_VALUES = 32  # with more, a mask is soft whatever its shapes; below this level, values are class numbers


def _values(image: Image.Image, lossy: bool) -> tuple[np.ndarray, bool]:
    """Return an integer for each pixel, and whether these are levels, which blend at edges, or codes."""
    if deep.is_grey(image):
        values = np.nan_to_num(np.asarray(image))
        top = values.max()
        scaled = top > WHITE or (image.mode == "F" and 0 < top <= 1)
        return np.rint(values * (WHITE / top) if scaled else values).astype(np.int32), True
    if image.mode in ("LA", "RGBA") and (alpha := np.asarray(image)[..., -1]).min() == 0 < alpha.max():
        return alpha, True
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), True
    red, green, blue = map(np.asarray, image.convert("RGB").split())
    if lossy or ((red == green) & (red == blue)).all() or not image.getcolors(MAX_VALUES):
        return np.maximum(np.maximum(red, green), blue), True
    if image.mode == "P":
        return np.asarray(image), False
    return red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue, False


def _sharpened(levels: np.ndarray) -> np.ndarray:
    """Return the levels with those of antialiased edges moved to the nearest flat one."""
    from scipy import ndimage

    counts = np.bincount(levels.ravel())
    present = np.flatnonzero(counts[1:]) + 1
    if len(present) == 1 or present[-1] < MAX_VALUES:
        return levels
    low, high = ndimage.minimum_filter(levels, 3, mode="constant"), ndimage.maximum_filter(levels, 3)

    def mostly(where: np.ndarray) -> np.ndarray:
        return present[2 * np.bincount(levels[where], minlength=len(counts))[present] > counts[present]]

    if len(present) <= MAX_VALUES and not len(mostly((low < levels) & (levels < high))):
        return levels
    flat = np.union1d([0, present[-1]], mostly(low == high))
    nearest = flat[np.abs(np.arange(len(counts))[:, None] - flat).argmin(1)]
    return (nearest if len(flat) > 2 else (nearest > 0) * WHITE)[levels]


def regions(image: Image.Image) -> list[Defect]:
    """Return an upright mask's regions, labelled by value. Parts up to two pixels apart are one region."""
    from scipy import ndimage

    lossy = image.format == "JPEG"
    values, blended = _values(image, lossy)
    if lossy:
        values = (values > max(values.max() / 2, RINGING)) * np.uint8(WHITE)
    edge = border(values)
    ground = int(np.median(edge))
    if ground := ground if np.mean(edge == ground) > 0.9 else 0:  # as in dark marks on white
        if (values == ground).all():
            raise UserError("it marks the whole photo; the mask of a good photo is black")
        values = np.abs(values.astype(np.int32) - ground) if blended else values ^ ground
    if not (marked := tight("", 0, 0, values != 0)):
        return []
    _, left, top, inside, _ = marked[0]
    values = values[top : top + inside.shape[0], left : left + inside.shape[1]]
    values = _sharpened(values) if blended else values
    found = []
    for value in np.unique(values[values != 0]):
        code = value if blended else value ^ ground
        label = str(code) if blended or image.mode == "P" else f"#{code:06x}"
        own = values == value
        parts, _ = ndimage.label(ndimage.maximum_filter(own, 3), np.ones((3, 3)))
        parts *= own
        for number, (rows, columns) in enumerate(ndimage.find_objects(parts), 1):
            mask = parts[rows, columns] == number
            if not lossy or mask.sum() >= SPECK:
                found.append(Defect(label, left + columns.start, top + rows.start, mask))
    return found
