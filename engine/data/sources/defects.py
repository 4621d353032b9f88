"""Gives each photo its defects, from the richest of its annotations, and leaves out those in doubt."""

import posixpath
from collections import defaultdict
from typing import NamedTuple

from ganforge.base.errors import UserError
from ganforge.base.limits import cpu_count
from ganforge.base.pool import ordered_map
from ganforge.config.data import DataSettings
from ganforge.data.images import boxes, deep, formats
from ganforge.data.images.decode import ImageSpec, Size, damage_refused, open_image, orientation, viewed
from ganforge.data.images.defects import Defect
from ganforge.data.images.raster import drawn
from ganforge.data.images.regions import regions
from ganforge.data.sources import tables
from ganforge.data.sources.annotations import Annotation, Index
from ganforge.data.sources.selection import by_class, class_name
from ganforge.data.sources.source import Source
from ganforge.data.sources.trees import Tree

RICHNESS = ("voc", "mask", "yolo", "labelme", "coco")  # decides between equals: a mask names no classes
ONE_EACH = {"mask", "labelme", "voc"}  # in these formats, a photo with no file has been forgotten
MISSING = "its annotation is missing, though others here have one: put good photos in a folder of their own"


class Reading(NamedTuple):
    format: str
    defects: list[Defect]

    @property
    def richness(self) -> tuple[bool, bool, int]:
        return any(not each.boxed for each in self.defects), bool(self.defects), RICHNESS.index(self.format)


def _defects(tree: Tree, entry: Annotation, size: Size) -> list[Defect]:
    try:
        with formats.malformed_refused():
            if entry.shapes:
                return [defect for shape in entry.shapes(size) for defect in drawn(shape, size)]
        with damage_refused():
            mask = open_image(tree.read(entry.file))
            if sorted(mask.size) == sorted(size):  # any other is refused before it is decoded
                deep.upright(mask)
            formats.check_size(*mask.size, size)
            return regions(mask)
    except UserError as error:
        raise UserError(
            f"its {'annotation' if entry.shapes else 'mask'} {entry.file} is unusable ({error})"
        ) from None


def _read(tree: Tree, name: str, entries: list[Annotation], settings: DataSettings) -> Reading:
    """Return the richest reading of a photo's annotations. All of its masks together are one."""
    with damage_refused():
        image = open_image(raw := tree.read(name))
        if not entries:
            return Reading("", [])
        turned = image.format != "TIFF" and orientation(image) in (5, 6, 7, 8)  # Pillow turns a TIFF's size
    size = (image.height, image.width) if turned else image.size
    readings = [Reading(entry.format, _defects(tree, entry, size)) for entry in entries]
    if masks := [each.defects for each in readings if each.format == "mask"]:
        readings.insert(0, Reading("mask", [defect for each in masks for defect in each]))
    format, defects = max(readings, key=lambda each: each.richness)
    if any(each.boxed for each in defects):
        spec = ImageSpec(size, 3, "patch", "smooth", settings.background, settings.white_level)
        photo = viewed(raw, spec, False)[0]
        defects = [boxes.outlined(each, photo) if each.boxed else each for each in defects]
    return Reading(format, defects)


def _name_classes(readings: dict[str, Reading], folders: dict[str, str]) -> dict[str, list[Defect]]:
    """Return the defects. A mask's take the photo's class, and their value where that class has several."""
    values = defaultdict[str, set[str]](set)
    for name, (format, defects) in readings.items():
        own = {each.label for each in defects if format == "mask"}
        values[folders[name]] |= {"1"} if own == {"255"} else own  # a set may mix 0/1 and 0/255

    def label(name: str, given: str) -> str:
        if readings[name].format != "mask":
            return class_name(given)
        if len(values[folder := folders[name]]) > 1:
            return f"{folder}-{given}" if folder else given
        return folder or formats.UNNAMED

    return {
        name: [each._replace(label=label(name, each.label)) for each in reading.defects]
        for name, reading in readings.items()
    }


def _choose(
    found: dict[str, list[Defect]], settings: DataSettings, notes: list[str]
) -> dict[str, list[Defect]]:
    """Return the defects under their `class_names`, less the photos that have one outside `classes`."""
    labels = sorted({each.label for defects in found.values() for each in defects})
    if not labels:
        return found
    names = tables.renamed(settings.class_names, labels, notes) if settings.class_names else labels
    wanted = dict(zip(*by_class(labels, names, settings), strict=True))
    kept = {
        name: [each._replace(label=wanted[each.label]) for each in defects]
        for name, defects in found.items()
        if all(each.label in wanted for each in defects)
    }
    if len(kept) < len(found):
        notes.append(f"Photos left out for a defect of another class: {len(found) - len(kept):,}")
    return kept


def add(source: Source, tree: Tree, index: Index, settings: DataSettings) -> None:
    """Set the source's defects, and keep only the photos that are usable and wanted."""
    thorough = {
        posixpath.dirname(n) for n, entries in index.items() if ONE_EACH & {e.format for e in entries}
    }

    def read(name: str) -> Reading | str:
        if name not in index and posixpath.dirname(name) in thorough:
            return MISSING
        try:
            return _read(tree, name, index.get(name, []), settings)
        except UserError as error:
            return str(error)

    with ordered_map(read, source.names, settings.workers or cpu_count()) as results:
        outcomes = dict(zip(source.names, results, strict=True))
    source.skipped |= {name: why for name, why in outcomes.items() if isinstance(why, str)}
    readings = {name: each for name, each in outcomes.items() if isinstance(each, Reading)}
    folders = dict(zip(source.names, source.labels, strict=True))
    source.defects = _choose(_name_classes(readings, folders), settings, source.notes)
    source.names, source.labels = list(source.defects), [folders[name] for name in source.defects]
    for name, (format, defects) in readings.items():
        if format == "mask" and not defects:
            source.notes.append(f"The mask {index[name][0].file} is empty, so {name} counts as good")
