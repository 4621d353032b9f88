"""Where a photo's masks or LabelMe outlines mark it, so that a crop can hold what they mark."""

import json
from collections.abc import Iterable

import numpy as np
from PIL import Image

from ganforge.base.errors import UserError

Points = np.ndarray  # float [n, 2]: across and down, in pixels of the photo
RINGING = 64  # the most levels by which JPEG disturbs a mask


def outlines(file: bytes) -> Points:
    """Return the corners of every shape in a LabelMe file."""
    try:
        shapes = json.loads(file)["shapes"]
        points = np.array([point for shape in shapes for point in shape["points"]], float).reshape(-1, 2)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"not a LabelMe file: {error}") from None
    return points[np.isfinite(points).all(1)]


def border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def marked(mask: Image.Image, size: tuple[float, float]) -> Points:
    """Return the pixels that differ from the background, which is what most of the mask's border shows."""
    values = np.atleast_3d(np.asarray(mask.convert("L") if mask.mode == "1" else mask)).astype(np.float32)
    ringing = RINGING if mask.format == "JPEG" else 0
    down, across = np.nonzero((np.abs(values - np.median(border(values), 0)) > ringing).any(2))
    return (np.stack([across, down], 1) + 0.5) * size / mask.size


def window_start(places: Iterable[float], extent: float, whole: float) -> float:
    """Return where, along one axis, a window starts that is centred on all the `places`, or on most."""
    ordered = np.sort(np.asarray(places))
    fits = ordered[-1] - ordered[0] <= extent
    centre = (ordered[0] + ordered[-1]) / 2 if fits else ordered[len(ordered) // 2]
    return float(np.clip(round(centre - extent / 2), 0, max(whole - extent, 0)))
