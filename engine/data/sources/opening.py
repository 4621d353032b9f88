"""Whatever the user names as data, as one list of images that can be read by name."""

import os
import posixpath
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed
from ganforge.config.data import DataSettings, Say
from ganforge.data.images.decode import Marked, Raw
from ganforge.data.images.defects import signature
from ganforge.data.sources import demo, legacy, pairs, tables
from ganforge.data.sources import layout as layouts
from ganforge.data.sources.cache_folder import cache_root
from ganforge.data.sources.layout import Layout
from ganforge.data.sources.public import PUBLIC, download
from ganforge.data.sources.records import Records, companion, from_array, kind_of, read_records
from ganforge.data.sources.selection import by_class, by_patterns, by_split, lot, nfc, unmatched
from ganforge.data.sources.source import EXPECTED, Source, digest
from ganforge.data.sources.trees import Archive, Folder, Tree
from ganforge.data.sources.words import PICTURES, Ambiguous, split_name, suffix_of

Data = str | os.PathLike[str] | np.ndarray

SHEET = "ganforge-contact-sheet.jpg"  # marks a folder that `inspect` wrote
MAX_FILE_BYTES = 1 << 30
UNLABELLED = "(unlabelled)/"  # starts the names of another folder's images
CURES = {
    suffix: cure
    for suffixes, cure in {
        "heic heif hif": "HEIC is not read: convert it to JPEG (heif-convert, or sips on macOS)",
        "arw cr2 cr3 crw dng nef nrw orf pef raf raw rw2 srw": "camera RAW is not read: export it as JPEG",
        "3gp avi m4v mkv mov mp4 mpeg mpg webm wmv": "video is not read: extract its frames with ffmpeg",
        "dcm eps exr hdr ico jxl pdf psd svg": "this format is not read: convert it to PNG",
        "7z npz rar tar tgz zip": "an archive inside the data is not opened: unpack it",
    }.items()
    for suffix in suffixes.split()
}


def _numbered(prefix: str, count: int) -> list[str]:
    digits = len(str(count))
    return [f"{prefix}{number:0{digits}}" for number in range(count)]


def _in_memory(title: str, records: Records, settings: DataSettings) -> Source:
    every = _numbered("", len(records.labels))
    if settings.labels_file:
        raise UserError(f"labels_file gives the classes of image files, and {title} has none. Unset it.")
    names = by_split(by_patterns(every, settings), [], settings)
    notes = [f"In {title}, {records.note}"] if records.note else []
    labels = [records.labels[int(name)] for name in names]
    source = Source(title, names, labels, lambda name: records.picture(int(name)), notes)
    source.unmatched = unmatched(every, settings)
    _choose_classes_and_holdout(source, settings)
    return source


def _choose_classes_and_holdout(source: Source, settings: DataSettings) -> None:
    """Name the classes, keep those that are wanted, and make the split that `holdout` asks for."""
    if settings.class_names:
        source.labels = tables.renamed(settings.class_names, source.labels, source.notes)
    source.names, source.labels = names, labels = by_class(source.names, source.labels, settings)
    if settings.holdout and source.splits:
        raise UserError("holdout is for data with no split of its own, and this has one. Remove the setting.")
    if settings.holdout and settings.split != "all":
        testing = settings.split == "test"
        rows = [i for i, name in enumerate(names) if (lot(source.key(name)) < settings.holdout) == testing]
        source.left_out["train" if testing else "test"] = len(names) - len(rows)
        source.names, source.labels = [names[i] for i in rows], [labels[i] for i in rows]


def _sort_files(tree: Tree, names: list[str], source: Source) -> tuple[list[str], dict[str, str], list[str]]:
    """Return the image files, or else the files of records; the latter's kinds; and the other files."""
    pictures, packs, others = [], {}, []
    for name in names:
        if (suffix := suffix_of(name)) in PICTURES:
            pictures.append(name)
        elif kind := kind_of(tree, name):
            packs[name] = kind
        elif suffix in CURES:
            source.skipped[name] = CURES[suffix]
        elif re.search(r"(^|/)(data_batch_\d|test_batch)$", name):
            source.skipped[name] = "a pickle, which is never opened: use CIFAR's binary version"
        else:
            others.append(name)
    # Beside images, .npy files are annotations; beside the other kinds, images are previews.
    if not packs or (pictures and set(packs.values()) <= {"npy"}):
        return pictures, {}, [*others, *packs]
    others = sorted({*others, *pictures} - {companion(tree, name, kind) for name, kind in packs.items()})
    packs = {name: kind for name, kind in packs.items() if not (name.endswith(".gz") and name[:-3] in packs)}
    return list(packs), packs, others


def _readable(source: Source, tree: Tree, names: list[str]) -> list[str]:
    odd = {name for name in names if not 0 < tree.files[name][0] <= MAX_FILE_BYTES}
    source.skipped |= {n: "over the limit of 1 GiB" if tree.files[n][0] else "an empty file" for n in odd}
    return [name for name in names if name not in odd] if odd else names


def _add_records(
    source: Source, tree: Tree, packs: dict[str, str], layout: Layout, settings: DataSettings
) -> None:
    @lru_cache(8)
    def records(name: str) -> Records:
        return read_records(tree, name, packs[name], settings.white_level)

    def read(name: str) -> Raw:
        file, _, number = name.rpartition("/")
        return records(file).picture(int(number))

    if settings.layout != "legacy":
        layouts.refuse_several_sets(packs, layout)
    source.read = read
    for name in packs:
        _, labels, note = records(name)
        folder = layout.label_of(name)
        source.names += _numbered(name + "/", len(labels))
        source.labels += (sys.intern(label) or folder for label in labels)
        source.notes += [f"In {name}, {note}"] if note else []


def _add_masks(source: Source, tree: Tree, layout: Layout, settings: DataSettings) -> list[str]:
    """Give the images their masks, and return those that steer a crop."""
    used = set(source.names) if layout.masks else ()
    for mask, photo in layout.masks.items():
        if photo in used:
            source.masks.setdefault(photo, []).append(mask)
    source.left_out["masks"] = len(layout.masks)
    if not source.masks or settings.reads != "images" or settings.fit not in ("crop", "patch"):
        return []

    def read(name: str) -> Raw:
        files = {mask: tree.read(mask) for mask in source.masks.get(name, ())}
        return Marked(tree.read(name), files) if files else tree.read(name)

    steering = [mask for each in source.masks.values() for mask in each]
    source.read = read
    source.marks = digest(tree.files[mask][0] for mask in steering)
    source.notes.append(f"Images with a mask, which their crops follow: {len(source.masks):,}")
    return steering


def _from_tree(title: str, tree: Tree, only: str | None, settings: DataSettings, classless: bool) -> Source:
    source = Source(title, [], [], tree.read, [*tree.notes], {} if only else dict(tree.unreadable))
    # Our own output never becomes training data.
    ours = tuple(
        folder
        for folder in tree.folders
        if (folder + "config.toml" in tree.files and folder + "checkpoints/" in tree.folders)
        or (folder and folder + SHEET in tree.files)
    )
    if ours:
        source.notes.append(f"Left out as ganforge's own output: {listed(sorted(f or './' for f in ours))}")
    found = tree.files.keys() & {only} if only else [n for n in tree.files if not n.startswith(ours)]
    every, packs, others = _sort_files(tree, sorted((n for n in found if n != SHEET), key=nfc), source)
    if not every:
        source.notes += [f"Ignored: {listed(others, 3)}"] if others else []
        raise source.nothing_usable({})
    source.unmatched = unmatched([*tree.files, *tree.folders], settings)

    def layout_of(names: list[str]) -> Layout:
        if packs:
            return layouts.of_records({name: packs[name] for name in names}, settings)
        return layouts.of_pictures(source, tree, names, others, settings, classless)

    try:  # patterns choose among the images, and change no class, unless they settle a doubt
        layout = layout_of(every)
    except Ambiguous:
        layout = layout_of(by_patterns(every, settings))
    annotated = settings.reads == "defects" and not packs
    if annotated:
        from ganforge.data.sources import annotations, defects

        index = annotations.find(tree, layout, others, only, source.notes)
    if settings.layout == "legacy":
        source.maybe_masks = legacy.maybe_masks(every)
    else:
        training = [name for name in layout.names if layout.split_of(name) == "train"]
        source.wrapper = _wrapper(training or every)
    given = {os.path.basename(settings.labels_file), os.path.basename(settings.class_names)}
    known = {*layout.masks, *layout.tables}
    unread = (name for name in others if name not in known)
    if ignored := [name for name in unread if posixpath.basename(name) not in given]:
        unused = not settings.labels_file and any(suffix_of(name) == "csv" for name in ignored)
        source.notes.append(f"Ignored: {listed(ignored, 3)}{' (see labels_file)' if unused else ''}")

    chosen = set(by_patterns([*layout.names, *layout.pile], settings)) if settings.patterns else None
    names, pile = ([n for n in each if chosen is None or n in chosen] for each in (layout.names, layout.pile))
    present = {*map(layout.split_of, layout.names)}
    divided = not only and (len(present) > 1 or settings.split in present)
    splits = list(map(layout.split_of, names)) if divided else []
    splits = [] if set(splits) == {"train"} else splits
    source.splits = set(splits)
    names = by_split(names, splits, settings)
    source.left_out = Counter(s for s in splits if settings.split not in (s, "all"))
    if packs:
        _add_records(source, tree, {name: packs[name] for name in names}, layout, settings)
    else:
        source.names = _readable(source, tree, names)
        source.labels = list(map(layout.label_of, source.names))
    if annotated:
        defects.add(source, tree, index, settings)
    _choose_classes_and_holdout(
        source, replace(settings, classes=(), class_names="") if annotated else settings
    )
    if pile and settings.split in ("train", "all"):
        pile = _readable(source, tree, [name for name in pile if not layouts.held_by_name(name, settings)])
        source.names, source.labels = source.names + pile, source.labels + [""] * len(pile)
    chooses = settings.classes or settings.patterns or settings.class_names
    if not (packs or layout.labels or settings.paired or chooses):
        source.class_folders = _class_folders(tree, layout, ours)

    inputs = [source.partners[name] for name in source.names if name in source.partners]
    files = names if packs else source.names + inputs + _add_masks(source, tree, layout, settings)
    source.file_sizes = [tree.files[name][0] for name in files]
    edits = (tree.files[name][1] for name in files)
    source.stamp = digest([tree.root], source.names, sorted(source.maybe_masks), source.file_sizes, edits)
    return source


def _wrapper(names: list[str]) -> str:
    """Return the path of the folder that holds all of these names, which are sorted."""
    common = posixpath.commonpath([posixpath.dirname(names[0]), posixpath.dirname(names[-1])])
    return common and common + "/"


def _class_folders(tree: Tree, layout: Layout, ours: tuple[str, ...]) -> set[str]:
    """Return the classes of every split, and the folders beside them that hold no files at all."""
    places = layout.places
    parents = {f[: -len(label)] for f, (_, label) in places.items() if label and nfc(f).endswith(label)}
    beside = {
        f for f in tree.folders if f and f[: f.rfind("/", 0, -1) + 1] in parents and f[:-1] not in places
    }
    for folder in {name.rpartition("/")[0] for name in tree.files} if beside else ():
        beside -= set(accumulate(f"{part}/" for part in folder.split("/")))
    empty = {folder[:-1].rpartition("/")[2] for folder in beside if not folder.startswith(ours)}
    return empty | {label for _, label in layout.places.values()}


def open_source(
    data: Data,
    settings: DataSettings,
    exclude: Iterable[str | os.PathLike[str]],
    say: Say,
    lenient: bool = False,
) -> Source:
    """List the chosen images. The folders in `exclude` are never searched.

    A setting that has no effect is refused, unless it is a stored run's, for which callers are `lenient`.
    """
    piled = settings.reads == "labelled" and settings.unlabeled
    source = (_open_with_unlabelled if piled else _open_one)(data, settings, exclude, say)
    if source.unmatched and not lenient:
        key, pattern = source.unmatched[0]
        raise UserError(f"The pattern {pattern!r} of {key} matches nothing in {source.title}. Change it.")
    if source.paired_by_folder and settings.pairs != "auto" and not lenient:
        raise UserError(
            f"pairs={settings.pairs} does not apply: {source.title} has folders of inputs and of targets. "
            "Set pairs=auto. To learn the other direction, exchange the folders' names."
        )
    source.whole = settings.reads != "labelled"
    if settings.paired:
        pairs.prepare(source, settings)
        source.labels = [""] * len(source.names)
        source.stamp = source.stamp and digest([source.stamp, settings.pairs, settings.task])
    if settings.reads == "defects":
        source.defects = {name: source.defects.get(name, []) for name in source.names}
        source.marks = digest([*map(signature, each)] for each in source.defects.values())
        source.stamp = source.stamp and digest([source.stamp, source.marks])
    return source


def _real(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path with no links. `Path.resolve` would raise on a link that loops."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def _open_with_unlabelled(
    data: Data, settings: DataSettings, exclude: Iterable[str | os.PathLike[str]], say: Say
) -> Source:
    """List `data`, and after it `settings.unlabeled`. Either folder may lie inside the other."""
    given = _real(settings.unlabeled)
    own = [] if isinstance(data, np.ndarray) else [_real(data)]
    training = split_name(given.name) == ("train", ()) or given.name.lower() in ("labeled", "labelled")
    if given in own or (given.parent in own and training):
        raise UserError("--unlabeled is the training data itself, which already counts; leave it out")
    source = _open_one(data, settings, (*exclude, given), say)
    every = replace(settings.unchosen(), task="generate", fit="pad", exclude=settings.exclude, split="train")
    pile = _open_one(settings.unlabeled, every, (*exclude, *own), say, classless=True)
    if own and own[0].is_relative_to(given):  # without the data's folder, its test split is not known as one
        pile.names = [name for name in pile.names if not layouts.held_by_name(name, settings)]
    read, other = source.read, pile.read
    return replace(
        source,
        names=source.names + [UNLABELLED + name for name in pile.names],
        labels=source.labels + [""] * len(pile.names),
        read=lambda name: other(name.removeprefix(UNLABELLED)) if name.startswith(UNLABELLED) else read(name),
        notes=source.notes + [f"Of the unlabelled images: {note}" for note in pile.notes],
        skipped=source.skipped | {UNLABELLED + name: why for name, why in pile.skipped.items()},
        left_out=source.left_out + pile.left_out,
        unmatched=[each for each in source.unmatched if each[0] == "include" or each in pile.unmatched],
        maybe_masks=source.maybe_masks | {UNLABELLED + name for name in pile.maybe_masks},
        file_sizes=source.file_sizes + pile.file_sizes,
        stamp=source.stamp and pile.stamp and digest([source.stamp, pile.stamp], pile.names),
    )


def _open_one(
    data: Data,
    settings: DataSettings,
    exclude: Iterable[str | os.PathLike[str]],
    say: Say,
    classless: bool = False,
) -> Source:
    """List one array, folder, file or named set. A path that exists wins over a set's name."""
    if isinstance(data, np.ndarray):
        try:
            records = from_array(data, settings.white_level)
        except UserError as error:
            raise UserError(f"Cannot use the array as data: {error}.") from None
        return _in_memory("the array", records, settings)
    title, path = os.fspath(data), _real(data)
    barred = list(map(_real, (*exclude, cache_root(settings))))
    try:
        named = not path.exists() or path in barred or (path / "checkpoints").is_dir()
        if named and title == "demo":
            labels = [demo.CLASSES[i % len(demo.CLASSES)] for i in range(demo.COUNT)]
            return _in_memory(title, Records(lambda i: np.asarray(demo.draw(i)), labels), settings)
        if named and title in PUBLIC:
            path = download(title, cache_root(settings), say)
        if not title or not path.exists():
            fault = "is a link that loops" if title and path.is_symlink() else "does not exist"
            raise UserError(f"{title!r} {fault}. {EXPECTED} The named sets are {listed(['demo', *PUBLIC])}.")
        if path.is_dir():
            return _from_tree(title, Folder(path, barred), None, settings, classless)
        path = Path(title).expanduser().absolute()  # a link's own name says what kind of file it is
        if path.suffix.lower() == ".zip":
            return _from_tree(title, Archive(path, settings.zip_encoding), None, settings, classless)
        return _from_tree(title, Folder(path.parent.resolve(), nested=False), path.name, settings, classless)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or title}: {error.strerror}.") from None
