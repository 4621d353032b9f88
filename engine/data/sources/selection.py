"""Which of the images are used: by patterns, split and class."""

import difflib
import fnmatch
import math
import os
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed
from ganforge.config.data import DataSettings

nfc = partial(unicodedata.normalize, "NFC")  # macOS stores "é" as two characters; keyboards type one


@lru_cache(1 << 14)
def class_name(text: str) -> str:
    return nfc(os.fsencode(text).decode(errors="backslashreplace"))


def by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for name in names:
        folders[name.rpartition("/")[0]].append(name)
    return dict(folders)


def spread(names: Sequence[str], most: int) -> Sequence[str]:
    """Return at most so many of the names, evenly spaced."""
    return names[:: math.ceil(len(names) / most) or 1]


def lot(name: str) -> float:
    """Return a hash of the name in [0, 1). Splitting by it, added photos move no others across."""
    return zlib.crc32(os.fsencode(nfc(name))) * 2654435761 % 2**32 / 2**32  # spreads CRC's linear bits


def _matcher(*patterns: str) -> Callable[[str], bool]:
    """Return a test of paths. A pattern matches any run of whole parts of one, in either case."""
    globs = (fnmatch.translate(f"*/{nfc(each).removeprefix('./').strip('/')}/*") for each in patterns)
    matches = re.compile("|".join(globs), re.IGNORECASE).match
    return lambda name: bool(matches(f"/{nfc(name)}/"))


def unmatched(names: list[str], settings: DataSettings) -> list[tuple[str, str]]:
    """Return the patterns that match none of the names, each with its setting."""
    given = ((key, each) for key, patterns in settings.patterns.items() for each in patterns)
    return [(key, each) for key, each in given if not any(map(_matcher(each), names))]


def by_patterns(names: list[str], settings: DataSettings) -> list[str]:
    for key, patterns in settings.patterns.items():
        matches = _matcher(*patterns)
        if not (names := [name for name in names if matches(name) == (key == "include")]):
            raise UserError(f"{key} = {list(patterns)} leaves no images. Change the pattern.")
    return names


def by_split(names: list[str], splits: list[str], settings: DataSettings) -> list[str]:
    """Return the names in the chosen split. Data with no split is left for `holdout` to divide."""
    found = sorted(set(splits) - {"other"})
    if settings.split == "all" or (not found and settings.split == "train"):
        return names
    if settings.split in found:
        return [name for name, split in zip(names, splits, strict=True) if split == settings.split]
    if found or settings.split == "val" or not settings.holdout:
        cure = f"Choose from {listed([*found, 'all'])}." if found else "Set holdout to make a test split."
        raise UserError(f"split = {settings.split!r}, but the data has no such split. {cure}")
    return names


def by_class(names: list[str], labels: list[str], settings: DataSettings) -> tuple[list[str], list[str]]:
    if not settings.classes:
        return names, labels
    wanted = set(map(class_name, settings.classes))
    present = sorted(set(labels) - {""})
    for name in sorted(wanted.difference(present)):
        near = difflib.get_close_matches(name, present, 1)
        cure = (
            f"Did you mean {near[0]!r}?" if near else f"It has: {listed(map(repr, present)) or 'no classes'}."
        )
        raise UserError(f"classes names {name!r}, which the data lacks. {cure}")
    rows = [i for i, label in enumerate(labels) if label in wanted]
    return [names[i] for i in rows], [labels[i] for i in rows]


def class_notes(labels: Iterable[str], folders: Iterable[str]) -> list[str]:
    """Return remarks on what is odd about the classes. `folders` are those that the folders promise."""
    counts = Counter(labels)
    loose = counts.pop("", 0)
    notes = []
    if empty := sorted(set(folders) - set(counts) - {""}):
        notes.append(f"Folders with no image in use are not classes: {listed(empty)}")
    if counts:
        (large, most), (small, least) = counts.most_common()[0], counts.most_common()[-1]
        if most >= 10 * least:
            notes.append(f"Classes are very unequal: {large} has {most:,} images, {small} has {least:,}")
        if loose:
            notes.append(f"Images in no class folder or row of labels are used with no class: {loose:,}")
    return notes
