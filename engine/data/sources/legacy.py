"""`layout = "legacy"`: the rules of checkpoint formats 1 to 6, so that such a run keeps its images.

A change here would change what stored runs train on and are judged on.
"""

import re
from collections.abc import Collection

from ganforge.data.sources.selection import class_name
from ganforge.data.sources.splits import OTHER, Place
from ganforge.data.sources.words import JPEGS, suffix_of

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


def named_split(folder: str) -> str:
    """Return the split of the first folder that starts or ends with a split's name."""
    parts = (re.split("[-_ ]", part) for part in folder.lower().split("/"))
    return next((SPLITS[word] for each in parts for word in (each[0], each[-1]) if word in SPLITS), "train")


def places(folders: Collection[str], reads: str) -> dict[str, Place]:
    """Return each folder's place, reading paths as [wrapping folders/][split/][class/]anything."""
    splits = SPLITS | dict.fromkeys(("labeled", "labelled") if reads == "labelled" else (), "train")
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    depth = 0
    while True:
        tops = {path[depth] for path in paths.values() if len(path) > depth}
        found = {splits.get(top.lower()) for top in tops}
        divided = "train" in found and found != {"train", None}
        if divided or len(tops) != 1 or any(len(path) <= depth + 1 for path in paths.values()):
            break
        depth += 1
    rests = {folder: [*path[depth:], "", ""] for folder, path in paths.items()}
    return {
        folder: Place(splits.get(rest[0].lower(), OTHER) if divided else "train", class_name(rest[divided]))
        for folder, rest in rests.items()
    }


def maybe_masks(names: list[str]) -> set[str]:
    """Return the files that share a stem with a JPEG. Each is judged by its colours when it is decoded."""
    photos = {name.rpartition(".")[0] for name in names if suffix_of(name) in JPEGS}
    return {name for name in names if suffix_of(name) not in JPEGS and name.rpartition(".")[0] in photos}
