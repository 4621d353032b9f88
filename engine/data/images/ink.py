"""`fit = "ink"`: a written character, cropped to its strokes, centred, and put on clean paper.

Inside, `ink` is float32 [H, W], 0 on the paper and higher on the strokes, whichever of the two is darker.
"""

import numpy as np
from PIL import Image

from ganforge.base.errors import UserError

FILL = 0.84  # of a side, taken by the character's longer extent
SPECKS, REACH = 0.04, 0.4  # so small a share of the ink, this many extents away from the rest, is dirt
GRAIN = 0.12  # of a stroke's strength: anything fainter is paper
CONTRAST = (12, 48)  # grey levels that strokes need, on clean and on very grainy paper


def _border(levels: np.ndarray) -> np.ndarray:
    return np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])


def _range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest value, leaving out as many pixels as a speck has."""
    speck = min(values.shape) // 16
    ends = np.partition(values, (speck, -1 - speck), None)
    return float(ends[speck]), float(ends[-1 - speck])


def _is_plain(values: np.ndarray) -> bool:
    (low, high), grain = _range(values), np.median(np.abs(np.diff(values, append=values[:, -1:] + 0.0)))
    return bool(high - low < np.clip(10 * grain, *CONTRAST))


def _paper_under(ink: np.ndarray) -> np.ndarray:
    """Return the paper's level: a plane, for uneven light, or a constant if too little paper shows."""
    bare = ink < sum(_range(ink)) / 2
    if bare.mean() < 0.5:
        return np.median(ink[bare])
    step = -(-max(ink.shape) // 32)
    y, x = (step * each for each in bare[::step, ::step].nonzero())
    terms, values = np.column_stack([y, x, np.ones_like(y)]), ink[y, x]
    for _ in range(2):  # the second time without the strokes' faint edges
        plane = np.linalg.lstsq(terms, values, rcond=None)[0]
        error = values - terms @ plane
        near = error <= 2 * error.std() + 1 if len(error) else []
        terms, values = terms[near], values[near]
    rows, columns = np.ogrid[: ink.shape[0], : ink.shape[1]]
    return (plane[0] * rows + plane[1] * columns + plane[2]).astype(np.float32)


def paper_of(levels: np.ndarray, usual: int = 255) -> int:
    """Return 255 if the paper is lighter than the ink, 0 if it is darker, and `usual` if that is unclear.

    One sign is not enough: in a tight crop, a box's border is all ink, and a bar is little else.
    """
    middle = sum(_range(levels)) / 2
    other = levels < middle if usual else levels > middle
    signs = other.mean() > 0.75, _border(other).mean() > 0.85, not other[1:-1, 1:-1].all()
    return 255 - usual if all(signs) else usual


def on_paper(image: Image.Image) -> Image.Image:
    """Return the image in grey. Transparency becomes white, or black if all that shows is light."""
    if image.mode != "RGBA":
        return image.convert("L")
    grey, alpha = image.convert("L"), image.getchannel("A")
    light = np.asarray(grey)[np.asarray(alpha) > 127].min(initial=255) > 127
    return Image.composite(grey, Image.new("L", image.size, 0 if light else 255), alpha)


def _strength(ink: np.ndarray) -> float:
    """Return the level of a typical stroke."""
    return float(np.median(ink[ink >= 0.4 * _range(ink)[1]]))


def _box(strokes: np.ndarray) -> tuple[int, int, int, int]:
    """Return the character's left, top, right and bottom: the bulk of the ink, and whatever lies near it."""
    totals = (strokes.sum(axis).cumsum() for axis in (0, 1))
    (left, right), (top, bottom) = (
        np.searchsorted(t, [SPECKS * t[-1], (1 - SPECKS) * t[-1]]) for t in totals
    )
    reach = int(REACH * max(right - left, bottom - top)) + 1
    x, y = max(left - reach, 0), max(top - reach, 0)
    rows, columns = strokes[y : bottom + reach + 1, x : right + reach + 1].nonzero()
    return x + columns.min(), y + rows.min(), x + columns.max() + 1, y + rows.max() + 1


def fitted(grey: Image.Image, size: tuple[int, int], paper: int, resample: Image.Resampling) -> Image.Image:
    """Return the character at full contrast on `paper`, which is 0 or 255, in its own proportions."""
    levels = np.asarray(grey)
    ink = np.abs(levels - np.float32(paper_of(levels, paper)))
    if not _is_plain(ink):
        ink = np.maximum(ink - _paper_under(ink), 0)
        blank = _is_plain(ink)
    else:  # unless it is the tight crop of one straight stroke
        blank = ink.mean() < 128 or max(ink.shape) < 3 * min(ink.shape)
    if blank:
        raise UserError("blank: it has no ink")
    left, top, right, bottom = _box(ink > 0.35 * _strength(ink))
    scale = max((right - left) / size[0], (bottom - top) / size[1]) / FILL
    extent = np.array(size) * scale
    corner = (np.array([left + right, top + bottom]) - extent) / 2
    whole = np.floor(corner)
    # Unlike `resize`, `crop` may reach past the edges, and finds 0 there.
    around = Image.fromarray(ink).crop((*whole.tolist(), *np.ceil(corner + extent + 1).tolist()))
    ink = np.asarray(around.resize(size, resample, (*corner - whole, *corner - whole + extent)))
    ink = np.clip((ink / max(_strength(ink), 1) - GRAIN) / (1 - GRAIN), 0, 1)
    return Image.fromarray(np.abs(paper - 255 * ink).round().astype(np.uint8))
