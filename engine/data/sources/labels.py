"""The few images whose labels a classifier may see."""

import hashlib

import numpy as np

from ganforge.base.errors import UserError


def shown(
    labels: np.ndarray, checksums: np.ndarray, classes: tuple[str, ...], count: int, seed: int
) -> list[list[int]]:
    """For each class, the rows whose labels stay: all, or else `count` in all, in equal shares.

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
