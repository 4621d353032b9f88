"""What a painter remembers of each real defect: its outline, and a few colours of the surface around it.

New defects get a bent copy of an outline, at a place whose surface matches those colours.
"""

import base64
import json
import math
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from ganforge.base.pixels import as_image, encoded, pixels_of
from ganforge.data.images.decode import open_image
from ganforge.data.images.defects import Defect

ZOOM, STRETCH, DEGREES = 1.4, 1.25, 15  # the most that a view or an outline is scaled, stretched and turned
BEND, CELLS = 0.04, 3  # an outline's grid of cells moves by this share of its size
RING_POINTS = 96  # at which the surface around a defect is sampled
GAP, REACH = 5, (24, 96)  # they lie from so many pixels away to about its own size, within these bounds
CELL = 3  # pixels that a sample of the surface averages, across and down
TAPER = 8  # an end that the photo's border cut off narrows over so many of its half-widths


def random_map(rng: np.random.Generator) -> np.ndarray:
    """Return a matrix [2, 2] that scales, stretches and turns points (across, down) a little."""
    zoom, stretch, turn = rng.uniform(-1, 1, 3)
    cos, sin = math.cos(angle := math.radians(DEGREES * turn)), math.sin(angle)
    return ZOOM**zoom * np.array([[cos, -sin], [sin, cos]]) * STRETCH ** (stretch * np.array([0.5, -0.5]))


def sampled(surface: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the colours [..., C] at points [..., 2] of a photo, from its `coarse` copy."""
    across, down = (
        (points[..., axis] / CELL).astype(np.intp).clip(0, surface.shape[1 - axis] - 1) for axis in (0, 1)
    )
    return surface.reshape(-1, surface.shape[2]).take(down * surface.shape[1] + across, 0)


def coarse(photo: np.ndarray) -> np.ndarray:
    return pixels_of(as_image(photo).reduce(CELL))


def _tapered(defect: Defect, height: int, width: int) -> np.ndarray:
    """Return its mask, pointed where the border cut it off: a crack must not end square in a wall."""
    from scipy import ndimage

    rows, columns = np.ogrid[: defect.mask.shape[0], : defect.mask.shape[1]]
    rows, columns = rows + defect.top, columns + defect.left
    border = np.minimum(np.minimum(rows, height - 1 - rows), np.minimum(columns, width - 1 - columns))
    if not (cut := defect.mask & (border == 0)).any():
        return defect.mask
    depth = ndimage.distance_transform_edt(np.pad(defect.mask, 1))[1:-1, 1:-1]
    along = ndimage.distance_transform_edt(~cut)
    return depth > np.maximum(depth.max() - along / TAPER * 2, 0) * (along < TAPER * depth.max()) * 0.75


class Shape(NamedTuple):
    label: str
    mask: np.ndarray  # bool [h, w]
    ring: np.ndarray  # [P, 2]: points around it, across and down from the middle of `mask`
    colours: np.ndarray  # uint8 [P, C]: the surface there
    place: tuple[float, float]  # of its middle, as shares of its photo's width and height
    siblings: int  # defects on that photo
    photo: int  # that photo's checksum, by which `eval` knows a training photo

    @classmethod
    def of(cls, defect: Defect, photo: np.ndarray, siblings: int, checksum: int) -> Self:
        from scipy import ndimage

        (height, width), corner = photo.shape[:2], np.array([defect.left, defect.top])
        middle = corner + np.array(defect.mask.shape[::-1]) / 2
        reach = min(max(int(defect.mask.sum() ** 0.5), REACH[0]), REACH[1])
        distance = ndimage.distance_transform_edt(~np.pad(defect.mask, reach))
        around = (distance >= GAP) & (distance <= reach)
        points = np.argwhere(around)[:, ::-1] + corner - reach + 0.5
        # Near points count for more, and those off the photo for next to nothing.
        weights = (((points > 0) & (points < (width, height))).all(1) + 1e-9) / distance[around]
        points = points[np.random.default_rng(0).choice(len(points), RING_POINTS, p=weights / weights.sum())]
        place = float(middle[0] / width), float(middle[1] / height)
        mask, colours = _tapered(defect, height, width), sampled(coarse(photo), points)
        return cls(defect.label, mask, points - middle, colours, place, siblings, checksum)

    def to_text(self) -> str:
        mask = base64.b64encode(encoded(Image.fromarray(self.mask), "PNG")).decode()
        lists = {"ring": self.ring.round().astype(int).tolist(), "colours": self.colours.tolist()}
        return json.dumps(self._asdict() | lists | {"mask": mask}, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> Self:
        given = json.loads(text)
        arrays = {"ring": np.array(given["ring"], float), "colours": np.array(given["colours"], np.uint8)}
        return cls(**given | arrays | {"mask": np.asarray(open_image(base64.b64decode(given["mask"])), bool)})

    def bent(self, matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the mask under this map and a smooth distortion. Its middle stays in the middle."""
        own = np.array(self.mask.shape[::-1])
        bend = BEND * math.sqrt(own.prod())
        size = np.ceil(np.abs(matrix) @ (own + 5 * bend)).astype(int) + CELLS
        xs, ys = (np.linspace(0, side, CELLS + 1).astype(int) for side in size)
        nodes = (np.stack(np.meshgrid(xs, ys), 2) - size / 2) @ np.linalg.inv(matrix).T + own / 2
        nodes += bend * rng.normal(size=nodes.shape).clip(-2, 2)
        mesh = [
            ((xs[x], ys[y], xs[x + 1], ys[y + 1]), nodes[[y, y + 1, y + 1, y], [x, x, x + 1, x + 1]].ravel())
            for y, x in np.ndindex(CELLS, CELLS)
        ]
        image = as_image(self.mask * np.uint8(255))
        bent = image.transform(tuple(size), Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
        return mask if (mask := np.asarray(bent) > 112).any() else self.mask
