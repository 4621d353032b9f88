"""`fit = "ink"`: a written character, cropped to its strokes, centred, and put on clean paper.

Inside, `ink` is float32 [H, W], 0 on the paper and higher on the strokes, whichever of the two is darker.
"""

import numpy as np
from PIL import Image

from ganforge.errors import UserError

FILL = 0.84  # of a side, taken by the character's longer extent
SPECKS = 0.005  # of the ink, on each side: too little to widen the crop
GRAIN = 0.12  # of a stroke's strength: anything fainter is paper
CONTRAST = 12  # grey levels: with less, a picture is all one thing


def _border(levels: np.ndarray) -> np.ndarray:
    return np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])


def paper_of(levels: np.ndarray, usual: int = 255) -> int:
    """255 if the paper is lighter than the ink, else 0. It is `usual` unless the picture shows otherwise.

    One sign is not enough: in a tight crop, a box's border is all ink, and a bar is little else.
    """
    low, high = int(levels.min()), int(levels.max())
    other = levels < (low + high) / 2 if usual else levels > (low + high) / 2
    signs = other.mean() > 0.6, _border(other).mean() > 0.85, not other[1:-1, 1:-1].all()
    return 255 - usual if high - low >= CONTRAST and all(signs) else usual


def on_paper(image: Image.Image) -> Image.Image:
    """Grey. Transparency becomes white, or black if all that shows is light."""
    if image.mode != "RGBA":
        return image.convert("L")
    grey, alpha = image.convert("L"), image.getchannel("A")
    light = np.asarray(grey)[np.asarray(alpha) > 127].min(initial=255) > 127
    return Image.composite(grey, Image.new("L", image.size, 0 if light else 255), alpha)


def _strength(ink: np.ndarray) -> float:
    """Of a typical stroke."""
    return float(np.median(ink[ink >= 0.4 * ink.max()]))


def _span(mass: np.ndarray) -> tuple[int, int]:
    total = mass.cumsum()
    first, last = np.searchsorted(total, np.array([SPECKS, 1 - SPECKS]) * total[-1])
    return int(first), int(last) + 1


def fitted(grey: Image.Image, size: tuple[int, int], paper: int, resample: Image.Resampling) -> Image.Image:
    """The character at full contrast on `paper`, which is 0 or 255, in its own proportions."""
    levels = np.asarray(grey)
    ink = np.abs(levels - np.float32(paper_of(levels, paper)))
    if np.ptp(ink) >= CONTRAST:
        ink = np.maximum(ink - np.median(ink[ink < (ink.min() + ink.max()) / 2]), 0)
    elif ink.max() < 128:
        raise UserError("blank: it has no ink")
    strokes = ink > 0.35 * _strength(ink)
    (left, right), (top, bottom) = _span(strokes.sum(0)), _span(strokes.sum(1))
    scale = max((right - left) / size[0], (bottom - top) / size[1]) / FILL
    extent = np.array(size) * scale
    corner = (np.array([left + right, top + bottom]) - extent) / 2
    whole = np.floor(corner).astype(int)
    # Unlike `resize`, `crop` may reach past the edges, and finds 0 there.
    around = Image.fromarray(ink).crop((*whole, *np.ceil(corner + extent + 1).astype(int)))
    ink = np.asarray(around.resize(size, resample, (*corner - whole, *corner - whole + extent)))
    ink = np.clip((ink / max(_strength(ink), 1e-6) - GRAIN) / (1 - GRAIN), 0, 1)
    return Image.fromarray(np.abs(paper - 255 * ink).round().astype(np.uint8))
