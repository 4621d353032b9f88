"""The pixels that an annotated shape covers."""

import base64
import math
import re
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ganforge.base.errors import UserError
from ganforge.data.images.decode import Size, open_image
from ganforge.data.images.defects import Defect, tight
from ganforge.data.images.formats import Shape, check_size

STROKE = 10  # pixels across a line or a point, as LabelMe exports them
MAX_PERIMETER = 1 << 21  # pixels; pycocotools takes 80 bytes for each
COUNTS = re.compile("(?:[P-o]{0,6}[0-O])+")  # a compressed RLE, which pycocotools reads unchecked


def _decoded(rle: dict[str, Any], size: Size) -> np.ndarray:
    """Return the mask of a COCO RLE, whose counts are a list or a string."""
    from pycocotools import mask as codec

    counts, (height, width) = rle["counts"], rle["size"]
    check_size(width, height, size)
    if isinstance(counts, list):
        if min(counts) >= 0 and sum(counts) == math.prod(size):
            return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size).T
    elif COUNTS.fullmatch(counts):
        mask = codec.decode({"size": size[::-1], "counts": counts})
        if codec.encode(mask)["counts"].decode() == counts:  # short counts leave the rest undefined
            return mask
    raise UserError("an RLE does not add up to the photo's size")


def _filled(rings: list[np.ndarray], size: Size) -> np.ndarray:
    """Return the pixels whose centres lie in any of the polygons."""
    from pycocotools import mask as codec

    if sum(np.abs(np.diff(ring, axis=0)).sum() for ring in rings) > MAX_PERIMETER:
        raise UserError(f"a polygon's outline is over {MAX_PERIMETER:,} pixels long")
    polygons = [ring.ravel().tolist() for ring in rings]
    return codec.decode(codec.merge(codec.frPyObjects(polygons, *size[::-1])))


def drawn(shape: Shape, size: Size) -> list[Defect]:
    """Return the shape's defect, clipped to a photo of this size. A box is filled."""
    label, kind, _, data = shape
    if kind == "rle":
        return tight(label, 0, 0, _decoded(data, size))
    points = np.array(shape.points, float).reshape(-1, 2)
    if not (np.abs(points) <= 4 * max(size)).all():
        raise UserError(f"a shape of {label!r} lies far outside the photo")
    if kind == "circle":
        radius = math.dist(*points)
        points = points[0] + [[-radius], [radius]]
    margin = 0 if kind == "rectangle" else STROKE
    bounds = np.rint([points.min(0) - margin, points.max(0) + margin])
    start, end = np.clip([bounds[0], np.maximum(bounds[1], bounds[0] + 1)], 0, size).astype(int)
    (left, top), (width, height) = start.tolist(), (end - start).tolist()
    if not width * height:
        raise UserError(f"a shape of {label!r} lies outside the photo")
    if kind == "rectangle":
        return [Defect(label, left, top, np.ones((height, width), bool), boxed=True)]
    if kind == "rings" and (mask := _filled([ring - start for ring in data], (width, height))).any():
        return tight(label, left, top, mask)
    canvas = Image.new("1", (width, height))
    draw, corners = ImageDraw.Draw(canvas), (points - start).ravel().tolist()
    match kind:
        case "polygon" | "rings" | "rotation" | "oriented_rectangle":  # these rings miss every pixel's centre
            draw.polygon(corners, 1, 1)
        case "circle":
            draw.ellipse(corners, 1, 1)
        case "line" | "linestrip":
            draw.line(corners, 1, STROKE)
        case "point" | "points":
            for centre in (points - start).tolist():
                draw.circle(centre, STROKE / 2, 1)
        case "mask":
            patch = open_image(base64.b64decode(data))
            if patch.width > size[0] + 1 or patch.height > size[1] + 1:
                raise UserError(f"a mask of {label!r} is larger than the photo")
            marked = Image.fromarray(np.asarray(patch.convert("L")) > 0)
            canvas.paste(1, (int(corners[0]), int(corners[1])), marked)
        case _:
            raise UserError(f"the shape type {kind!r} is not read")
    return tight(label, left, top, np.asarray(canvas))
