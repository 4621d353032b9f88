"""Which images are used, and in which class: patterns, splits and class names."""

import difflib
import fnmatch
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from ganforge.data.settings import DataSettings
from ganforge.errors import UserError

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
CLASSIFIER_SPLITS = SPLITS | dict.fromkeys(("labeled", "labelled"), "train")

nfc = partial(unicodedata.normalize, "NFC")  # macOS stores "é" as two characters; keyboards type one


@lru_cache(1 << 14)
def class_name(text: str) -> str:
    return nfc(os.fsencode(text).decode(errors="backslashreplace"))


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def lot(name: str) -> float:
    """In [0, 1), by name, so that adding photos moves none across a split."""
    return zlib.crc32(os.fsencode(nfc(name))) * 2654435761 % 2**32 / 2**32  # spreads CRC's linear bits


def by_patterns(names: list[str], settings: DataSettings) -> list[str]:
    """A pattern matches any run of whole parts of a path, in either case."""
    for key, patterns in (("include", settings.include), ("exclude", settings.exclude)):
        if patterns:
            globs = (
                fnmatch.translate(f"*/{nfc(pattern).removeprefix('./').strip('/')}/*") for pattern in patterns
            )
            matches = re.compile("|".join(globs), re.IGNORECASE).match
            names = [name for name in names if bool(matches(f"/{nfc(name)}/")) == (key == "include")]
            if not names:
                raise UserError(f"{key} = {list(patterns)} leaves no images. Change the pattern.")
    return names


def in_pile(name: str) -> bool:
    """Whether a classifier takes it as unlabelled, wherever its folder lies."""
    return not {"unlabeled", "unlabelled"}.isdisjoint(name.lower().split("/")[:-1])


class Layout:
    """Reads paths as [wrapping folders/][split/][class/]anything."""

    def __init__(self, names: Sequence[str], splits: dict[str, str] = SPLITS) -> None:
        self.splits = splits
        folders = {
            tuple(folder.split("/")) if folder else () for folder in {n.rpartition("/")[0] for n in names}
        }
        self.depth, self.has_splits = 0, False
        while not self.has_splits:
            tops = {parts[self.depth] for parts in folders if len(parts) > self.depth}
            found = {splits.get(top.lower()) for top in tops}
            # A `train` beside `car` and `bus` is a class.
            self.has_splits = "train" in found and found != {"train", None}
            if self.has_splits or len(tops) != 1 or any(len(parts) <= self.depth + 1 for parts in folders):
                break
            self.depth += 1
        self.place = lru_cache(1024)(self._place)

    def _place(self, folder: str) -> tuple[str, str]:
        """The split and the class of the files in `folder`; "" for none."""
        first, second = [*folder.split("/")[self.depth :], "", ""][:2]
        return (
            (self.splits.get(first.lower(), ""), class_name(second))
            if self.has_splits
            else ("", class_name(first))
        )


def by_split(names: list[str], splits: list[str], settings: DataSettings, notes: list[str]) -> list[str]:
    """The names in the chosen split, of data that is divided. `by_class` divides the rest by `holdout`."""
    found = sorted(set(splits) - {""})
    if settings.split == "all" or (not found and settings.split == "train"):
        return names
    if settings.split in found:
        kept = [name for name, split in zip(names, splits, strict=True) if split == settings.split]
        if len(kept) < len(names):
            notes.append(
                f"Using the {settings.split} split: {len(kept):,} of {len(names):,} files (see split=all)"
            )
        return kept
    if found or settings.split == "val" or not settings.holdout:
        cure = f"Choose from {listed([*found, 'all'])}." if found else "Set holdout to make a test split."
        raise UserError(f"split = {settings.split!r}, but the data has no such split. {cure}")
    return names


def by_class(
    names: list[str], labels: list[str], settings: DataSettings, divided: bool
) -> tuple[list[str], list[str]]:
    wanted, present = set(map(class_name, settings.classes)), sorted(set(labels) - {""})
    for name in sorted(wanted.difference(present)):
        near = difflib.get_close_matches(name, present, 1)
        cure = (
            f"Did you mean {near[0]!r}?" if near else f"It has: {listed(map(repr, present)) or 'no classes'}."
        )
        raise UserError(f"classes names {name!r}, which the data lacks. {cure}")
    if divided and settings.holdout:
        raise UserError("holdout is for data with no split of its own, and this has one. Remove the setting.")
    rows = [i for i, label in enumerate(labels) if label in wanted] if wanted else range(len(names))
    if settings.holdout and settings.split != "all":
        rows = [i for i in rows if (lot(names[i]) < settings.holdout) == (settings.split == "test")]
    return [names[i] for i in rows], [labels[i] for i in rows]


def class_notes(labels: Iterable[str], folders: Iterable[str]) -> list[str]:
    """What is odd about the classes. `folders` are the classes that the data's folders promise."""
    counts = Counter(labels)
    loose, notes = counts.pop("", 0), []
    if empty := sorted(set(folders) - set(counts) - {""}):
        notes.append(f"Folders with no image in use are not classes: {listed(empty)}")
    if counts:
        (large, most), (small, least) = counts.most_common()[0], counts.most_common()[-1]
        if most >= 10 * least:
            notes.append(f"Classes are very unequal: {large} has {most:,} images, {small} has {least:,}")
        if loose:
            notes.append(f"Loose images beside the class folders are used with no class: {loose:,}")
    return notes
