"""A list of images that can be read by name, and what the user is told of it."""

import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed, printable
from ganforge.data.images.decode import Half, ImageSpec, Marked, Pair, Raw, Size, decode
from ganforge.data.images.defects import Defect
from ganforge.data.sources.selection import class_notes, nfc

MAX_HASHED_BYTES = 4 << 30  # above this, reading everything would hold up a streamed start
EXPECTED = "Expected a folder or zip of images (JPEG, PNG...), or of IDX, CIFAR binary, .gnt or .npy files."


def checksum(raw: Raw) -> int:
    if isinstance(raw, Pair):
        return zlib.crc32(repr([*map(checksum, raw)]).encode())
    if isinstance(raw, Half):
        return checksum(raw.whole) ^ raw.right
    if isinstance(raw, Marked):
        return checksum(raw.photo)
    return zlib.crc32(raw if isinstance(raw, bytes) else raw.tobytes())


def digest(*columns: Iterable[object]) -> str:
    total = hashlib.sha256()
    for column in map(iter, columns):
        while part := list(islice(column, 4096)):  # millions of strings at once would double the memory
            total.update(os.fsencode("\0".join(map(str, part)) + "\n"))
    return total.hexdigest()[:32]


@dataclass
class Source:
    title: str
    names: list[str]  # paths inside the data; a record is "<its file>/<its number>"
    labels: list[str]  # "" for none
    read: Callable[[str], Raw]
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # name: why, as far as a listing shows
    left_out: Counter[str] = field(default_factory=Counter)  # files, by their split or as "masks"
    masks: dict[str, list[str]] = field(default_factory=dict)  # a photo's name: its masks and LabelMe files
    maybe_masks: set[str] = field(default_factory=set)  # under layout = "legacy"
    unmatched: list[tuple[str, str]] = field(default_factory=list)  # a setting, and its idle pattern
    class_folders: set[str] = field(default_factory=set)
    file_sizes: list[int] = field(default_factory=list)
    stamp: str = ""  # changes when any file in use does; empty for data in memory, which needs no cache
    splits: set[str] = field(default_factory=set)  # that the data has, whichever is in use
    partners: dict[str, str] = field(default_factory=dict)  # a target's name: its input's
    paired_by_folder: bool = False  # so that `pairs` has nothing to decide
    input_half: str = "none"  # left or right, if each image holds a pair
    wrapper: str = ""  # the folders that hold every training image, as in a zip of a folder
    marks: str = ""  # a digest of the masks that steer crops, or of the defects
    whole: bool = True  # DALI could stream it: each image is all of one file, and their order is by name
    defects: dict[str, list[Defect]] = field(default_factory=dict)  # by photo, if the task reads them

    def key(self, name: str) -> str:
        """Return a name for the image that is the same wherever the data is put, and however it is packed."""
        return nfc(name.removeprefix(self.wrapper))

    def decode(self, name: str, spec: ImageSpec) -> tuple[np.ndarray, Size]:
        """Return the image as training sees it, and its own size."""
        return decode(self.read(name), spec, name in self.maybe_masks)

    def usable[T](self, names: Iterable[str], measure: Callable[[Raw], T]) -> dict[str, T]:
        """Return what `measure` makes of each image, less those that fail: decoding reports them."""
        found = {}
        for name in names:
            with suppress(UserError, OSError):
                found[name] = measure(self.read(name))
        return found

    def fingerprint(self, checksums: Iterable[int]) -> str:
        """Return a digest that survives moving the data. `checksums` is consumed only for smaller sets."""
        contents = checksums if sum(self.file_sizes) <= MAX_HASHED_BYTES else self.file_sizes
        return digest(map(self.key, self.names), self.labels, contents, self.marks)

    def reading(self, labels: Sequence[str], skipped: dict[str, str], most: int | None = 8) -> list[str]:
        """Return two lines: the first classes with their counts, and how many files are not used."""
        counts = sorted(Counter(filter(None, labels)).items())
        left = self.left_out
        classes = listed((f"{name} ({count:,})" for name, count in counts), most or len(counts))
        parts = [f"{left['masks']:,} masks", f"{left['test']:,} of the test split"]
        parts += [f"{left[split]:,} of the {split} split" for split in ("val", "train") if left[split]]
        parts += [f"{left['other']:,} beside the splits"] if left["other"] else []
        parts.append(f"{len(self.skipped | skipped):,} damaged or unusable")
        return [printable(f"Classes: {classes or 'none'}"), f"Left out: {', '.join(parts)}"]

    def remarks(self, labels: Sequence[str], skipped: dict[str, str], most: int | None = None) -> list[str]:
        """Return what the user should know, given the usable images' labels and the unusable images."""
        reasons = [f"  {name}: {why}" for name, why in sorted((self.skipped | skipped).items())]
        lines = self.notes[:most] + (class_notes(labels, self.class_folders) if labels else [])
        if reasons:
            lines += [f"Skipped files: {len(reasons):,}", *reasons[:most]]
        if most and max(len(reasons), len(self.notes)) > most:
            lines.append("`ganforge inspect --all` lists the rest")
        return list(map(printable, lines))

    def nothing_usable(self, skipped: dict[str, str]) -> UserError:
        return UserError(
            "\n".join([f"No usable images in {self.title}. {EXPECTED}", *self.remarks([], skipped, 5)])
        )
