"""Reads a folder or zip: for each file its split and class, and its partner or masks."""

import posixpath
import re
from dataclasses import dataclass, field
from functools import cache

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed
from ganforge.config.data import DataSettings
from ganforge.data.sources import legacy, masks, pairs, splits, tables
from ganforge.data.sources.selection import by_folder
from ganforge.data.sources.source import Source
from ganforge.data.sources.splits import Place
from ganforge.data.sources.trees import Tree
from ganforge.data.sources.words import split_name


@dataclass
class Layout:
    names: list[str]  # of the images or files of records, in every split: no mask, and no pair's input
    pile: list[str]  # a classifier's unlabelled images
    masks: dict[str, str]  # each mask or LabelMe file: its photo, or ""
    places: dict[str, Place] = field(default_factory=dict)  # by folder
    splits: dict[str, str] = field(default_factory=dict)  # by file, where that is not its folder's
    labels: dict[str, str] = field(default_factory=dict)  # likewise
    tables: list[str] = field(default_factory=list)  # the files that said so

    def split_of(self, name: str) -> str:
        return self.splits.get(name) or self.places[name.rpartition("/")[0]].split

    def label_of(self, name: str) -> str:
        return self.labels[name] if name in self.labels else self.places[name.rpartition("/")[0]].label


def held_by_name(name: str, settings: DataSettings) -> bool:
    """Tell whether an unlabelled image lies in a folder that is called a test or validation split."""
    folder = name.rpartition("/")[0]
    if settings.layout == "legacy":
        return legacy.named_split(folder) != "train"
    return any(split_name(part).split in ("val", "test") for part in folder.split("/"))


def of_pictures(
    source: Source, tree: Tree, names: list[str], others: list[str], settings: DataSettings, classless: bool
) -> Layout:
    """Return the layout of image files, given the `others`. Partners and remarks go into `source`."""
    guessing = settings.layout in ("auto", "inner-classes")
    found: dict[str, str] = {}
    if settings.paired:
        names = pairs.targets(source, names, settings)
    folders = by_folder(names)
    if guessing and not source.partners:
        if found := masks.find(tree, folders, settings.paired, settings.reads == "defects"):
            folders = by_folder(names := [name for name in names if name not in found])
        if settings.reads == "pairs":
            folders = by_folder(names := pairs.with_masks(source, names, found, settings))
        found = {} if source.partners else found | masks.labelme(tree, names, others)
    layout = Layout(names, [], found)
    if settings.reads == "labelled":
        piles = {each for each in folders if {"unlabeled", "unlabelled"} & {*each.lower().split("/")}}
        layout.pile = [name for name in names if name.rpartition("/")[0] in piles]
        layout.names = [name for name in names if name.rpartition("/")[0] not in piles]
        folders = {each: files for each, files in folders.items() if each not in piles}
    if settings.layout != "legacy":
        layout.places = splits.places(folders, settings.layout, classless or settings.paired)
    elif settings.paired:
        layout.places = {folder: Place(legacy.named_split(folder), "") for folder in folders}
    else:
        layout.places = legacy.places(folders, settings.reads)
    _read_tables(layout, tree, others if guessing else [], settings, source.notes)
    if guessing and not layout.splits and len({place.split for place in layout.places.values()}) == 1:
        layout.splits = splits.numbered(layout.names)
    return layout


def _read_tables(
    layout: Layout, tree: Tree, others: list[str], settings: DataSettings, notes: list[str]
) -> None:
    images = cache(lambda: tables.Images(layout.names, layout.split_of))
    undivided = len({place.split for place in layout.places.values()}) == 1
    if undivided and (lists := list(filter(tables.HELD_OUT_LIST.fullmatch, others))):
        layout.splits = tables.listed_splits(tree, lists, images())
        layout.tables += lists if layout.splits else []

    def adopt(table: tables.Assigned, folder: str) -> None:
        if undivided:
            layout.splits |= table.splits
        if table.values is not None:  # where a table gives the classes, folders do not
            layout.labels |= table.values
            inside = (each for each in layout.places if f"{each}/".startswith(folder and folder + "/"))
            layout.places |= {each: layout.places[each]._replace(label="") for each in inside}

    if settings.labels_file:
        adopt(tables.given_labels(settings.labels_file, images(), notes), "")
    elif not settings.paired:
        own = [name for name in others if posixpath.basename(name) in tables.OWN_TABLES]
        for name in sorted(own, key=len):  # an inner folder's table wins
            try:
                table = tables.own_labels(tree, name, images(), notes)
            except UserError as error:
                raise UserError(f"{error} To train without it, set layout=classes.") from None
            if table.values is not None or table.splits:
                adopt(table, posixpath.dirname(name))
                layout.tables.append(name)
    if layout.tables:
        notes.append(f"Read for classes or splits: {listed(layout.tables, 3)}")


def of_records(packs: dict[str, str], settings: DataSettings) -> Layout:
    """Return the layout of files of records, given their kinds. Most have their split in their names."""
    if settings.labels_file:
        raise UserError("labels_file gives the classes of image files, and this data has none. Unset it.")
    folders = by_folder(packs)
    old = settings.layout == "legacy"
    layout = Layout(list(packs), [], {})
    layout.places = (
        legacy.places(folders, settings.reads) if old else splits.places(folders, settings.layout, False)
    )
    for name, kind in packs.items():
        stem = re.sub("(?i)data_batch", "train", re.sub("(?i)t10k", "test", posixpath.basename(name)))
        split, rest = split_name(stem.partition(".")[0])
        if split and (kind not in ("gnt", "npy") or (not old and rest in ((), ("x",)))):
            layout.splits[name] = split
    return layout


def refuse_several_sets(packs: dict[str, str], layout: Layout) -> None:
    """Refuse to merge sets of IDX or CIFAR files, since each numbers its classes from 0."""
    sets = {}
    for name, kind in packs.items():
        if kind not in ("gnt", "npy"):
            own = split_name(posixpath.basename(name).removesuffix(".gz").replace("t10k", "")).rest
            sets[layout.label_of(name), kind, own if kind == "idx" else ()] = name
    if len(sets) > 1:
        raise UserError(
            f"The data holds several sets, each with classes of its own: {listed(sets.values())}. "
            "Say which set with include=PATTERN, such as include='*digits*'."
        )
