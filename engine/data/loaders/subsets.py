"""The images that a paired task is validated on, and the few whose labels a classifier may see."""

import hashlib
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ganforge.base.errors import UserError
from ganforge.data.images.decode import ImageSpec, window
from ganforge.data.sources import Source, digest
from ganforge.data.sources.selection import lot, nfc

MAX_HELD_OUT = 64


def held_out(
    source: Source, spec: ImageSpec, share: float, before: Collection[str] = ()
) -> tuple[Source, dict[str, np.ndarray]]:
    """Return the rest of `source`, and the usable pictures whose names have the lowest hashes.

    A resumed run keeps those that it held `before`, as far as the data still has them.
    """
    held: dict[str, np.ndarray] = {}
    skipped = {}
    known = set(map(nfc, before))
    again = [name for name in source.names if source.key(name) in known]
    count = len(again) or min(math.ceil(share * len(source.names)), MAX_HELD_OUT)
    for name in sorted(again or source.names, key=lambda name: lot(source.key(name))):
        with suppress(OSError):  # an unusable image stays, and is reported with the others
            try:
                held[name] = window(source.decode(name, spec)[0], spec).copy()
            except UserError as error:
                skipped[name] = str(error)
        if len(held) == count:
            break
    if not held:
        raise source.nothing_usable(skipped)
    names = [name for name in source.names if name not in held]
    if len(names) == len(skipped):
        raise UserError(
            f"{source.title} has too few usable images: some must be held out, and some trained on."
        )
    stamp = source.stamp and digest([source.stamp], held)
    return replace(source, names=names, labels=[""] * len(names), stamp=stamp), held


def labelled_rows(
    labels: np.ndarray, checksums: np.ndarray, classes: tuple[str, ...], count: int, seed: int
) -> list[list[int]]:
    """Return for each class the rows whose labels stay: all, or else `count` in all, in equal shares.

    Each image draws a lot by its content, so other images do not move it.
    """
    if len(classes) < 2 or labels.max() < 0:
        raise UserError("a classifier needs labelled images of two classes or more, in a folder for each")
    if 0 < count < len(classes):
        raise UserError(f"--labels {count} is less than one for each of the {len(classes):,} classes")
    groups: list[list[int]] = [[] for _ in classes]
    rows = np.flatnonzero(labels >= 0).tolist()
    for row in sorted(rows, key=lambda row: hashlib.sha256(f"{seed} {checksums[row]}".encode()).digest()):
        groups[labels[row]].append(row)
    wanted = [(count + len(classes) - 1 - number) // len(classes) for number in range(len(classes))]
    for name, group, share in zip(classes, groups, wanted, strict=True):
        if len(group) < share:
            raise UserError(f"--labels {count} needs {share:,} images of {name!r}, which has {len(group):,}")
    return [group[: share or None] for group, share in zip(groups, wanted, strict=True)]
