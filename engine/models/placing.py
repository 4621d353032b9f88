"""Where a new defect goes: on surface that looks like what lay around a real one."""

from collections.abc import Sequence

import numpy as np

from ganforge.data.images.defects import Defect, tight, union
from ganforge.data.images.shapes import Shape, coarse, random_map, sampled

TRIES, PLACES = 4, 1024  # maps of an outline that are tried, and places for each
CHOICES = 2  # it takes any of so many best ones
NEAR_SHARE, NEAR_SPREAD = 0.75, 0.03  # of the places lie around those of real defects; the least spread there
FLAT = 0.003  # the variance of log brightness under which a surface has no pattern to match
INSIDE_POINTS = 32  # of an outline, at which it must not meet another defect


def cut_out(label: str, mask: np.ndarray, left: int, top: int, bounds: tuple[int, ...]) -> list[Defect]:
    """Return the part of a mask at this corner that lies on a photo [H, W], if there is any."""
    mask = mask[max(-top, 0) : max(bounds[0] - top, 0), max(-left, 0) : max(bounds[1] - left, 0)]
    return tight(label, max(left, 0), max(top, 0), mask)


def _likeness(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return how like one ring's colours [P, C] those of many [..., P, C] are: 1 at best.

    It is SSIM's term for pattern and contrast, less the distance between the mean colours.
    """
    a, b = (np.log(each + np.float32(25)) for each in (found[..., :3], wanted))
    colour = np.square(a.mean(-2) - b.mean(-2)).mean(-1)
    a, b = (each.mean(-1) - each.mean((-1, -2))[..., None] for each in (a, b))
    return (2 * (a * b).mean(-1) + FLAT) / (a.var(-1) + b.var() + FLAT) - colour


class Site:
    """A photo, and the defects that are on it so far."""

    def __init__(self, photo: np.ndarray, defects: Sequence[Defect]) -> None:
        self.surface, self.defects, self.bounds = coarse(photo[..., :3]), list(defects), photo.shape[:2]

    def place(self, shapes: Sequence[Shape], rng: np.random.Generator) -> list[Defect]:
        """Add a bent copy of one of these outlines, and return it. On a crowded photo it returns none."""
        shape, size = shapes[int(rng.integers(len(shapes)))], np.array(self.bounds[::-1])
        places = np.array([each.place for each in shapes])
        # A camera that always sees defects in one band tells where they occur; otherwise this is anywhere.
        around = rng.normal(places.mean(0), 1.5 * places.std(0) + NEAR_SPREAD, (TRIES, PLACES, 2))
        near = (rng.random((TRIES, PLACES, 1)) < NEAR_SHARE) & (around > 0) & (around < 1)
        centres = np.where(near, around, rng.random(around.shape)) * size
        maps = np.array([random_map(rng) * (rng.choice([-1, 1]), 1) for _ in range(TRIES)])
        maps *= np.sqrt(np.abs(np.linalg.det(maps[0]) / np.linalg.det(maps)))[:, None, None]  # of one size

        def moved(points: np.ndarray) -> np.ndarray:
            return (centres[:, :, None] + (points @ maps.transpose(0, 2, 1))[:, None]).astype(np.float32)

        scores = _likeness(sampled(self.surface, moved(shape.ring)), shape.colours)
        inside = (
            rng.choice(np.argwhere(shape.mask), INSIDE_POINTS)[:, ::-1] - np.array(shape.mask.shape[::-1]) / 2
        )
        points = moved(inside)
        scores -= ((points < 0) | (points >= size)).any(-1).mean(-1)
        taken = union(self.defects, *self.bounds) if self.defects else None
        if taken is not None:
            scores -= 2 * sampled(coarse(taken), points).any((-1, -2))
        attempt, best = divmod(int(rng.choice(np.argsort(-scores, None)[:CHOICES])), PLACES)
        mask = shape.bent(maps[attempt], rng)
        left, top = (centres[attempt, best] - np.array(mask.shape[::-1]) / 2).round().astype(int).tolist()
        new = cut_out(shape.label, mask, left, top, self.bounds)
        if new and taken is not None:
            _, left, top, mask, _ = new[0]
            free = taken[top : top + mask.shape[0], left : left + mask.shape[1]] == 0
            new = cut_out(shape.label, mask & free, left, top, self.bounds)
        self.defects += new
        return new
