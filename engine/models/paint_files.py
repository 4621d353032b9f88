"""`paint`: photos with new defects, into a folder with their masks, YOLO boxes and COCO annotations."""

import json
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.files import create, refuse_taken
from ganforge.base.limits import cpu_count
from ganforge.base.pixels import png
from ganforge.base.pool import ordered_map
from ganforge.base.terminal import bar, say
from ganforge.config.data import DataSettings
from ganforge.data.images import deep
from ganforge.data.images.decode import damage_refused, open_image
from ganforge.data.images.defects import Defect, union
from ganforge.data.images.regions import regions
from ganforge.data.sources import inputs
from ganforge.data.sources.surfaces import shared_out, surfaces
from ganforge.models.painter import Painter, Painting

PARTS = ("images", "masks", "labels", "annotations.json", "classes.txt")
MAX_WORKERS = 4  # each holds one photo


def _given_mask(path: Path) -> np.ndarray:
    try:
        with damage_refused():
            image = deep.upright(open_image(inputs.read(path)))
            if not (found := regions(image)):
                raise UserError("it is empty")
    except UserError as error:
        raise UserError(f"the mask {path} is unusable ({error})") from None
    return union(found, image.height, image.width)


def _box(defect: Defect) -> tuple[int, int, int, int]:
    return defect.left, defect.top, defect.mask.shape[1], defect.mask.shape[0]


def yolo_line(defect: Defect, category: int, height: int, width: int) -> str:
    left, top, across, down = _box(defect)
    shares = (left + across / 2) / width, (top + down / 2) / height, across / width, down / height
    return f"{category} {' '.join(f'{each:.6f}' for each in shares)}\n"


def coco_object(defect: Defect, category: int, height: int, width: int) -> dict[str, Any]:
    """Return an annotation without its numbers. COCO counts categories from 1, and YOLO from 0."""
    from pycocotools.mask import encode

    whole = np.zeros((height, width), np.uint8, order="F")
    whole[defect.top :, defect.left :][: defect.mask.shape[0], : defect.mask.shape[1]] = defect.mask
    runs = {"size": [height, width], "counts": encode(whole)["counts"].decode()}  # type: ignore[union-attr]
    area = int(defect.mask.sum())
    return {
        "category_id": category + 1,
        "bbox": _box(defect),
        "area": area,
        "iscrowd": 0,
        "segmentation": runs,
    }


@contextmanager
def _coco_file(path: Path, classes: list[str]) -> Iterator[Callable[[dict[str, Any], list[Any]], None]]:
    """Yield a function that adds an image and its objects. The file is whole even after Ctrl-C."""
    counts = [0, 0]

    def add(image: dict[str, Any], found: list[Any]) -> None:
        file.write("," * bool(counts[0]) + json.dumps({"id": counts[0] + 1} | image) + "\n")
        counts[0] += 1
        for each in found:
            objects.write(
                "," * bool(counts[1]) + json.dumps({"id": counts[1] + 1, "image_id": counts[0]} | each)
            )
            counts[1] += 1

    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    with path.open("x") as file, tempfile.TemporaryFile("w+", dir=path.parent) as objects:
        file.write(f'{{"info": {{}}, "categories": {json.dumps(categories)}, "images": [\n')
        try:
            yield add
        finally:
            file.write('], "annotations": [\n')
            objects.seek(0)
            shutil.copyfileobj(objects, file)
            file.write("]}\n")


def paint_files(
    model: Painter, paths: list[Path], count: int, out: Path, seed: int, class_name: str | None,
    mask_file: Path | None,
) -> Path:  # fmt: skip
    """Write `count` paintings, shared evenly among the photos. Their own defects stay in their labels."""
    model.check(count, seed, class_name)
    refuse_taken(*(out / part for part in PARTS))
    settings = replace(DataSettings(task="paint"), **model.fitting)
    mask = _given_mask(mask_file) if mask_file else None
    photos = surfaces(paths, settings, out, say)
    own = {each.label for source, name in photos for each in source.defects[name]}
    classes = [*model.classes, *sorted(own - {*model.classes})]

    def jobs() -> Iterator[tuple[str, Painting]]:
        for index, (source, name), pixels in shared_out(photos, count, settings):
            try:
                defects = source.defects[name]
                painting = model.paint(pixels, seed, index, class_name=class_name, mask=mask, defects=defects)
            except UserError as error:
                using = f" with {mask_file}" if mask_file else ""
                raise UserError(f"cannot paint {name} of {source.title}{using}: {error}") from None
            stem = posixpath.splitext(posixpath.basename(name))[0][:50].lstrip(".")
            yield f"{stem}-seed{seed}-{index:06}", painting

    def write(job: tuple[str, Painting]) -> tuple[dict[str, Any], list[Any]]:
        stem, painting = job
        height, width = painting.image.shape[:2]
        found = [(each, classes.index(each.label), height, width) for each in painting.defects]
        create(
            out / "labels" / f"{stem}.txt", "".join(yolo_line(*each) for each in found).encode(), sync=False
        )
        create(out / "masks" / f"{stem}.png", png(painting.mask), sync=False)
        create(
            out / "images" / f"{stem}.png", png(painting.image), sync=False
        )  # last, so none lacks its labels
        return {"file_name": f"{stem}.png", "width": width, "height": height}, [
            coco_object(*e) for e in found
        ]

    with ordered_map(write, jobs(), min(cpu_count(), MAX_WORKERS)) as written, bar() as show:
        create(out / "classes.txt", "".join(" ".join(name.split()) + "\n" for name in classes).encode())
        with _coco_file(out / "annotations.json", classes) as add:
            for done, entry in enumerate(written, 1):
                add(*entry)
                show(done / count, f"{done:,} of {count:,} images")
    return out
