"""Which files annotate which photos."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed
from ganforge.data.images import formats
from ganforge.data.images.decode import Size
from ganforge.data.sources import masks
from ganforge.data.sources.layout import Layout
from ganforge.data.sources.selection import nfc
from ganforge.data.sources.trees import Tree
from ganforge.data.sources.words import MASKS, PICTURES, SPLITS, split_name, suffix_of, words

NAME_LISTS = ("classes.txt", "labels.txt", ".names", ".labels", ".yaml", ".yml")
COCO_WORDS = {"coco", "annotations", "instances"}


class Annotation(NamedTuple):
    file: str
    format: str  # coco, labelme, yolo, voc or mask
    shapes: Callable[[Size], list[formats.Shape]] | None  # on a photo of that size; a mask has none


Index = dict[str, list[Annotation]]  # by photo


def _parts(path: str) -> list[str]:
    return nfc(path).replace("\\", "/").lower().split("/")


def _shared(one: list[str], other: list[str]) -> int:
    """Return how many first parts two paths have in common."""
    return len(posixpath.commonprefix([one, other]))


def _unusable(file: str, why: object) -> Annotation:
    """Return an annotation that keeps its photo from passing as good."""

    def refuse(_: Size) -> list[formats.Shape]:
        raise UserError(str(why))

    return Annotation(file, "coco", refuse)


def _coco(
    file: str, record: Any, photos: dict[str, list[str]], notes: list[str]
) -> list[tuple[str, Annotation]]:
    """Return the photos that a COCO file lists, each with its annotation. `photos` are by their last part."""
    names = {str(each["id"]): str(each["name"]) for each in record.get("categories") or ()}
    objects = defaultdict(list)
    for each in record["annotations"]:
        objects[str(each["image_id"])].append(each)

    def splits(path: str) -> set[str]:
        return {SPLITS[word] for word in words(path) if word in SPLITS}

    found, lost = [], []
    for image in record["images"]:
        path = _parts(image["file_name"])
        own = splits(file) | splits("/".join(path[-3:-1]))
        scores = {
            photo: (
                _shared(_parts(photo), _parts(file)),
                _shared(_parts(photo)[::-1], path[::-1]),
                bool(own & its),
            )
            for photo in photos.get(path[-1], ())
            if not (its := splits(posixpath.dirname(photo))) or not own or own & its
        }
        best = [photo for photo, score in scores.items() if score == max(scores.values())]
        entry = Annotation(file, "coco", partial(formats.coco, image, objects[str(image["id"])], names))
        if len(best) > 1:
            entry = _unusable(file, f"its {image['file_name']} may be any of {listed(best, 3)}")
        found += [(photo, entry) for photo in best]
        lost += [] if best else [image["file_name"]]
    if lost:
        notes.append(f"Photos that {file} lists and the data lacks: {len(lost):,} ({listed(lost, 3)})")
    return found


def _yolo_names(tree: Tree, files: list[str], notes: list[str]) -> dict[str, dict[str, str]]:
    """Return the classes' names in each of the files that lists some."""
    found = {}
    for file in files:
        try:
            with formats.malformed_refused():
                content, is_yaml = tree.read(file), suffix_of(file) in ("yaml", "yml")
                if b"names" in content or not is_yaml:
                    found[file] = formats.yolo_names(content, is_yaml)
        except UserError as error:
            notes.append(f"The class names in {file} are not used ({error})")
    return found


def find(tree: Tree, layout: Layout, others: list[str], only: str | None, notes: list[str]) -> Index:
    """Return each photo's annotations. The layout learns of their files, and of COCO files' splits."""
    pairs = {mask: photo for mask, photo in layout.masks.items() if suffix_of(mask) in PICTURES}
    if only:
        stem = masks.stem_of(only)
        pairs = {
            n: only
            for n in tree.files
            if suffix_of(n) in PICTURES and masks.stem_of(n).lower() == f"{stem}_mask".lower()
        }
        others = [n for n in sorted(tree.files) if masks.stem_of(n) == stem or n.lower().endswith(NAME_LISTS)]
    match = masks.matcher(layout.names)
    sidecars = [name for name in others if suffix_of(name) in ("json", "txt", "xml")]
    for name in sidecars:
        photo = (match(name) or [""])[0]
        pairs[name] = photo if masks.stem_of(photo) == masks.stem_of(name) else ""
    pairs = masks.credible(pairs)
    lists = [name for name in others if name.lower().endswith(NAME_LISTS) and not pairs.get(name)]
    names = cache(lambda: _yolo_names(tree, lists, notes))
    by_last_part = defaultdict(list)
    for photo in layout.names:
        by_last_part[_parts(photo)[-1]].append(photo)
    index: Index = defaultdict(list)
    undivided = len({*map(layout.split_of, layout.names)}) == 1 and not only
    splits: dict[str, str] = {}
    doubtful: list[Annotation] = []

    def shapes(format: str, file: str, size: Size) -> list[formats.Shape]:
        if format != "yolo":
            return (formats.voc if format == "voc" else formats.labelme)(tree.read(file), size)
        nearest = max(
            names(), key=lambda each: (_shared(_parts(each), _parts(file)), -each.count("/")), default=""
        )
        return formats.yolo(tree.read(file), names().get(nearest, {}), size)

    def format_of(file: str) -> str:
        """Return the format of a file for one photo, or "". A COCO file goes into the index here."""
        if (suffix := suffix_of(file)) in PICTURES:
            return "mask"
        if suffix == "txt":
            in_labels = not MASKS.isdisjoint(words(posixpath.dirname(file))) and file not in lists
            return "yolo" if pairs[file] or (in_labels and masks.stem_of(file) not in SPLITS) else ""
        text = formats.text_of(tree.read(file))
        if suffix == "xml":
            cut_short = not text.rstrip().endswith(">")
            return "voc" if "<annotation>" in text or "<annotation " in text or cut_short else ""
        if '"shapes"' in text and '"file_name"' not in text:
            return "labelme"
        if isinstance(record := json.loads(text), dict) and {"images", "annotations"} <= record.keys():
            for photo, entry in _coco(file, record, by_last_part, notes):
                index[photo].append(entry)
                if split := split_name(masks.stem_of(file)).split:
                    splits[photo] = max(split, splits.get(photo, split), key=["train", "val", "test"].index)
            layout.tables.append(file)
        return "labelme" if isinstance(record, dict) and "shapes" in record else ""

    for file, photo in pairs.items():
        try:
            with formats.malformed_refused():
                format = format_of(file)
        except UserError as error:
            if photo:
                index[photo].append(_unusable(file, error)._replace(format="labelme"))
            else:
                notes.append(f"{file} is not read ({error})")
                doubtful += [_unusable(file, error)] if COCO_WORDS & {*words(file)} else []
            continue
        if format and photo:
            index[photo].append(
                Annotation(file, format, None if format == "mask" else partial(shapes, format, file))
            )
        elif format:
            notes.append(f"{file} is not used: no photo has its name, or several have")
        layout.tables += [file] if format else []
    if any(entry.format == "yolo" for entries in index.values() for entry in entries):
        layout.tables += names()
    for entry in doubtful:  # it may have described any of the nearest photos
        depths = {photo: _shared(_parts(photo), _parts(entry.file)) for photo in layout.names}
        deepest = max(depths.values())
        index |= {
            photo: [entry] for photo, depth in depths.items() if depth == deepest and photo not in index
        }
    if undivided and len({*splits.values()}) > 1:
        layout.splits |= splits
    return dict(index)
