"""LabelMe, COCO, YOLO and Pascal VOC annotations, as the shapes on one photo."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from ganforge.base.errors import UserError
from ganforge.data.images.decode import Size

UNNAMED = "defect"  # the class of a defect that is given none


class Shape(NamedTuple):
    label: str
    kind: str  # one of LabelMe's shape types; or "rings", COCO's polygons; or "rle"
    points: Any  # across and down in pixels, flat or in pairs
    data: Any = None  # the rings, the RLE, or a PNG in base64


@contextmanager
def malformed_refused() -> Iterator[None]:
    """Turn what a wrong structure raises into a `UserError` that gives the cause."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"damaged: it lacks {error}") from None
    except Exception as error:  # any value in a user's file may have any type
        raise UserError(f"damaged: {' '.join(str(error).split())[:200]}") from None


def text_of(file: bytes) -> str:
    """Return a file's text. A byte that is not UTF-8 becomes an escape, so that classes stay distinct."""
    return file.decode(json.detect_encoding(file), "backslashreplace")


def check_size(width: Any, height: Any, size: Size) -> None:
    """Refuse a stated size that is not the photo's. Some tools state none, or zero."""
    stated = float(width or 0), float(height or 0)
    if all(stated) and stated != size:
        raise UserError("it is for {:g}x{:g} pixels, and the photo has {}x{}".format(*stated, *size))


def labelme(file: bytes, size: Size) -> list[Shape]:
    record = json.loads(text_of(file))
    check_size(record.get("imageWidth"), record.get("imageHeight"), size)
    return [
        Shape(
            str(each.get("label") or UNNAMED),
            each.get("shape_type") or "polygon",
            each["points"],
            each.get("mask"),
        )
        for each in record["shapes"]
        if each.get("label") not in ("_background_", "__ignore__")
    ]


def coco(image: dict[str, Any], objects: list[Any], names: dict[str, str], size: Size) -> list[Shape]:
    """Return the shapes of one of a COCO file's images, given its annotations and the categories' names."""
    check_size(image.get("width"), image.get("height"), size)
    shapes = []
    for each in objects:
        category, outline = str(each.get("category_id", UNNAMED)), each.get("segmentation")
        label = names.get(category, category)
        if outline and isinstance(outline, dict):
            shapes.append(Shape(label, "rle", [], outline))
            continue
        rings = [outline] if outline and not isinstance(outline[0], list) else outline or []
        rings = [np.array(ring, float).reshape(-1, 2) for ring in rings]
        if (rings := [ring for ring in rings if len(ring) > 2]) and not _only_a_box(rings, each.get("bbox")):
            shapes.append(Shape(label, "rings", np.concatenate(rings), rings))
        else:
            x, y, width, height = map(float, each["bbox"])
            shapes.append(Shape(label, "rectangle", [x, y, x + width, y + height]))
    return shapes


def _only_a_box(rings: list[np.ndarray], box: Any) -> bool:
    """Tell whether the polygon is four upright corners, as converters write when they have only a box."""
    corners = {*map(tuple, rings[0])}
    return (
        bool(box) and len(rings) == 1 and [len(corners), *(len({*axis}) for axis in rings[0].T)] == [4, 2, 2]
    )


def yolo(file: bytes, names: dict[str, str], size: Size) -> list[Shape]:
    """Return a shape for each line: a class, a box's centre and size or a polygon, and perhaps a score."""
    shapes = []
    for number, line in enumerate(text_of(file).splitlines(), 1):
        if not (cells := line.split()):
            continue
        if len(cells) < 5:
            raise UserError(f"line {number} is not a class and at least four numbers")
        category = str(int(float(cells[0])))
        points = np.array(cells[1 : len(cells) - 1 + len(cells) % 2], float).reshape(-1, 2)
        if not (np.abs(points - 0.5) <= 1).all():
            raise UserError(f"line {number} is not in fractions of the photo, from 0 to 1")
        label, points = names.get(category, category), points * size
        if len(points) == 2:
            shapes.append(Shape(label, "rectangle", points[0] + points[1] * [[-0.5], [0.5]]))
        else:
            shapes.append(Shape(label, "rings", points, [points]))
    return shapes


def yolo_names(file: bytes, is_yaml: bool) -> dict[str, str]:
    """Return each class's name by its number, from a line for each or from a YAML file's `names`."""
    import yaml

    text = text_of(file)
    # This loader leaves every value as text, so that a class called `no` or `01` keeps its name.
    names = yaml.load(text, yaml.BaseLoader)["names"] if is_yaml else text.strip().splitlines()
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [])
    return {str(number): name.strip() for number, name in pairs if name.strip()}


def voc(file: bytes, size: Size) -> list[Shape]:
    text = text_of(file)
    if "<!DOCTYPE" in text or "<!ENTITY" in text:
        raise UserError("it has a DTD or entities, which are never read")
    root = ElementTree.fromstring(text.lstrip())
    check_size(root.findtext("size/width"), root.findtext("size/height"), size)
    shapes = []
    for each in root.iterfind("object"):
        box = {side.tag: side.text or "" for side in each.iterfind("bndbox/*")}
        left, top, right, bottom = (float(box[key]) for key in ("xmin", "ymin", "xmax", "ymax"))
        label = each.findtext("name", "").strip() or UNNAMED
        shapes.append(Shape(label, "rectangle", [left - 1, top - 1, right, bottom]))  # VOC counts from 1
    return shapes
