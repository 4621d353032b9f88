"""One defect on a photo, however it was annotated."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Defect(NamedTuple):
    label: str  # its class
    left: int  # of `mask`, in pixels of the upright photo
    top: int
    mask: np.ndarray  # bool [h, w], with no empty row or column at its edges unless it is `boxed`
    boxed: bool = False  # only its box was given, so `mask` has the box's shape and an estimated outline


def tight(label: str, left: int, top: int, mask: np.ndarray) -> list[Defect]:
    """Return the defect that a mask at this place marks, less its margins, or none if it is empty."""
    rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
    if not rows:
        return []
    inside = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return [Defect(label, left + columns[0], top + rows[0], inside.astype(bool, order="C"))]


def union(defects: Iterable[Defect], height: int, width: int) -> np.ndarray:
    """Return a photo's mask: uint8 [H, W], which is 255 on these defects."""
    mask = np.zeros((height, width), np.uint8)
    for each in defects:
        mask[each.top :, each.left :][: each.mask.shape[0], : each.mask.shape[1]][each.mask] = 255
    return mask


def signature(defect: Defect) -> tuple[object, ...]:
    """Return a few plain values that change whenever the defect does."""
    label, left, top, mask, boxed = defect
    return label, left, top, mask.shape, zlib.crc32(np.packbits(mask).tobytes()), boxed
