"""A classifier's images: the pile that has no labels, and the few whose labels it may see."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ganforge.data.pairs import split_of
from ganforge.data.selection import CLASSIFIER_SPLITS
from ganforge.data.settings import DataSettings, Say
from ganforge.data.sources import Data, Source, digest, open_source
from ganforge.errors import UserError

PILE = "(unlabelled)/"  # starts the names of another folder's images


def with_pile(
    data: Data, settings: DataSettings, exclude: Iterable[str | os.PathLike[str]], say: Say
) -> Source:
    """`data`, and after it the images of `settings.unlabeled`. Either folder may lie inside the other."""
    if not settings.unlabeled:
        return open_source(data, settings, exclude, say)
    given = Path(settings.unlabeled).expanduser().resolve()
    own = [] if isinstance(data, np.ndarray) else [Path(data).expanduser().resolve()]
    if given in own or (given.parent in own and CLASSIFIER_SPLITS.get(given.name.lower()) == "train"):
        raise UserError("--unlabeled is the training data itself, which already counts; leave it out")
    source = open_source(data, settings, (*exclude, given), say)
    every = replace(settings, task="generate", classes=(), include=(), holdout=0.0, split="train")
    pile = open_source(settings.unlabeled, every, (*exclude, *own), say)
    if own and own[0].is_relative_to(given):  # without the data's folder, its test split is not known as one
        pile.names = [name for name in pile.names if split_of(name) == "train"]
    read, other = source.read, pile.read
    return replace(
        source,
        names=source.names + [PILE + name for name in pile.names],
        labels=source.labels + [""] * len(pile.names),
        read=lambda name: other(name.removeprefix(PILE)) if name.startswith(PILE) else read(name),
        notes=source.notes + [f"Of the unlabelled images: {note}" for note in pile.notes],
        skipped=source.skipped | {PILE + name: why for name, why in pile.skipped.items()},
        maybe_masks=source.maybe_masks | {PILE + name for name in pile.maybe_masks},
        file_sizes=source.file_sizes + pile.file_sizes,
        stamp=source.stamp and pile.stamp and digest([source.stamp, pile.stamp], pile.names),
    )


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
