"""Whatever the user names as data, as one list of images that can be read by name."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from ganforge.data import demo, pairs
from ganforge.data.folders import cache_root
from ganforge.data.pictures import Half, Pair, Raw
from ganforge.data.public import PUBLIC, download
from ganforge.data.records import Records, companion, from_array, kind_of, read_records
from ganforge.data.selection import (
    CLASSIFIER_SPLITS,
    SPLITS,
    Layout,
    by_class,
    by_patterns,
    by_split,
    class_notes,
    in_pile,
    listed,
    nfc,
)
from ganforge.data.settings import DataSettings, Say
from ganforge.data.trees import Archive, Folder, Tree
from ganforge.errors import UserError

Data = str | os.PathLike[str] | np.ndarray

SHEET = "ganforge-contact-sheet.jpg"  # marks a folder that `inspect` wrote
MAX_FILE_BYTES = 1 << 30
MAX_HASHED_BYTES = 4 << 30  # above this, reading everything would hold up a streamed start
JPEGS = {"jpg", "jpeg", "jpe", "jfif"}
PICTURES = JPEGS | set("png apng webp bmp gif tif tiff avif ppm pgm pbm pnm jp2 tga".split())  # noqa: SIM905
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
EXPECTED = "Expected a folder or zip of images (JPEG, PNG...), or of IDX, CIFAR binary, .gnt or .npy files."


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def checksum(raw: Raw) -> int:
    if isinstance(raw, Pair):
        return zlib.crc32(repr([*map(checksum, raw)]).encode())
    if isinstance(raw, Half):
        return checksum(raw.whole) ^ raw.right
    return zlib.crc32(raw if isinstance(raw, bytes) else raw.tobytes())


def digest(*columns: Iterable[object]) -> str:
    total = hashlib.sha256()
    for column in map(iter, columns):
        while part := list(islice(column, 4096)):  # millions of strings at once would double the memory
            total.update(os.fsencode("\0".join(map(str, part)) + "\n"))
    return total.hexdigest()[:32]


def printable(text: str) -> str:
    """A file name can hold escape codes, or bytes that are no text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass
class Source:
    title: str
    names: list[str]  # paths inside the data; a record is "<its file>/<its number>"
    labels: list[str]  # "" for none
    read: Callable[[str], Raw]
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # name: why, as far as a listing shows
    maybe_masks: set[str] = field(default_factory=set)
    class_folders: set[str] = field(default_factory=set)
    file_sizes: list[int] = field(default_factory=list)
    stamp: str = ""  # changes when any file in use does; empty for data in memory, which needs no cache
    splits: set[str] = field(default_factory=set)  # that the data has, whichever is in use
    partners: dict[str, str] = field(default_factory=dict)  # a target's name: its input's
    whole: bool = True  # DALI could stream it: each image is all of one file, and their order is by name

    def fingerprint(self, checksums: Iterable[int]) -> str:
        """The same wherever the data is put. `checksums` is consumed only if the data is small enough."""
        contents = checksums if sum(self.file_sizes) <= MAX_HASHED_BYTES else self.file_sizes
        return digest(map(nfc, self.names), self.labels, contents)

    def remarks(self, labels: Sequence[str], skipped: dict[str, str], most: int | None = None) -> list[str]:
        """What the user should know, given the labels of the usable images and those found unusable."""
        reasons = [f"  {name}: {why}" for name, why in sorted((self.skipped | skipped).items())]
        lines = self.notes + (class_notes(labels, self.class_folders) if labels else [])
        if reasons:
            more = "; `ganforge inspect` lists them all" if most and len(reasons) > most else ""
            lines += [f"Skipped files: {len(reasons):,}{more}", *reasons[:most]]
        return list(map(printable, lines))

    def nothing_usable(self, skipped: dict[str, str]) -> UserError:
        return UserError(
            "\n".join([f"No usable images in {self.title}. {EXPECTED}", *self.remarks([], skipped, 5)])
        )


def _numbered(prefix: str, count: int) -> list[str]:
    digits = len(str(count))
    return [f"{prefix}{number:0{digits}}" for number in range(count)]


def _in_memory(title: str, records: Records, settings: DataSettings) -> Source:
    names = by_split(by_patterns(_numbered("", len(records.labels)), settings), [], settings, [])
    names, labels = by_class(names, [records.labels[int(name)] for name in names], settings, divided=False)
    notes = [f"In {title}, {records.note}"] if records.note else []
    return Source(title, names, labels, lambda name: records.picture(int(name)), notes)


def _sort_files(tree: Tree, names: list[str], source: Source) -> tuple[list[str], dict[str, str]]:
    """The image files, or else the files of records with their kinds. The rest are accounted for."""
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
    if pictures and set(packs.values()) <= {"npy"}:
        others, packs = [*others, *packs], {}
    elif packs:
        others = sorted({*others, *pictures} - {companion(tree, name, kind) for name, kind in packs.items()})
        pictures = [name for name in packs if not (name.endswith(".gz") and name[:-3] in packs)]
    if others:
        source.notes.append(f"Ignored: {listed(others, 3)}")
    return pictures, packs


def _add_pictures(
    source: Source, tree: Tree, names: list[str], every: list[str], layout: Layout | None
) -> None:
    """Without a `layout` they have no class."""
    for name in names:
        if 0 < tree.files[name][0] <= MAX_FILE_BYTES:
            source.names.append(name)
            source.labels.append(layout.place(name.rpartition("/")[0])[1] if layout else "")
        else:
            source.skipped[name] = "over the limit of 1 GiB" if tree.files[name][0] else "an empty file"
    if lossless := [name for name in names if suffix_of(name) not in JPEGS]:
        photos = {name.rpartition(".")[0] for name in every if suffix_of(name) in JPEGS}
        source.maybe_masks |= {name for name in lossless if name.rpartition(".")[0] in photos}


def _add_records(
    source: Source, tree: Tree, packs: dict[str, str], layout: Layout, settings: DataSettings
) -> None:
    @lru_cache(8)
    def records(name: str) -> Records:
        return read_records(tree, name, packs[name], settings.white_level)

    def read(name: str) -> Raw:
        file, _, number = name.rpartition("/")
        return records(file).picture(int(number))

    source.read, shared = read, dict[str, str]()
    for name in packs:
        _, labels, note = records(name)
        folder = layout.place(name.rpartition("/")[0])[1]
        source.names += _numbered(name + "/", len(labels))
        source.labels += (shared.setdefault(label, label) or folder for label in labels)
        source.notes += [f"In {name}, {note}"] if note else []


def _split_of(name: str, kind: str | None, layout: Layout) -> str:
    folder, _, base = name.rpartition("/")
    if kind in ("idx", "cifar10", "cifar100"):  # these say it in their names
        for word in re.split(r"[-_.]", base.lower().replace("t10k", "test").replace("data_batch", "train")):
            if word in SPLITS:
                return SPLITS[word]
    return layout.place(folder)[0]


def _targets(source: Source, names: list[str], settings: DataSettings) -> list[str]:
    """Of data with folders of inputs and targets, the targets that can be used. Otherwise all the names."""
    source.partners, others, alone = pairs.matched(names)
    if settings.task == "colorize" and alone:
        source.notes.append(f"Used without a partner, since colour is enough: {listed(alone)}")
    else:
        others |= alone
    source.skipped |= others
    unused = {*others, *source.partners.values()}
    if not (targets := [name for name in names if name not in unused]):
        raise source.nothing_usable({})
    return targets


def _from_tree(title: str, tree: Tree, only: str | None, settings: DataSettings) -> Source:
    source = Source(title, [], [], tree.read, skipped={} if only else dict(tree.unreadable))
    # Our own output never becomes training data.
    ours = tuple(
        folder
        for folder in tree.folders
        if (folder + "config.toml" in tree.files and folder + "checkpoints/" in tree.folders)
        or (folder and folder + SHEET in tree.files)
    )
    if ours:
        source.notes.append(f"Left out as ganforge's own output: {listed(sorted(f or './' for f in ours))}")
    found = (
        tree.files.keys() & {only}
        if only
        else [n for n in tree.files if n != SHEET and not n.startswith(ours)]
    )
    every, packs = _sort_files(tree, sorted(found, key=nfc), source)
    if not every:
        raise source.nothing_usable({})
    paired = settings.paired and not packs
    every = _targets(source, every, settings) if paired else every
    classifying = settings.task == "classify"
    piled = {name for name in every if in_pile(name)} if classifying and not packs else set()
    layout = Layout(
        [name for name in every if name not in piled], CLASSIFIER_SPLITS if classifying else SPLITS
    )
    names = by_patterns(every, settings)
    pile, names = [name for name in names if name in piled], [name for name in names if name not in piled]
    splits = [pairs.split_of(n) if paired else _split_of(n, packs.get(n), layout) for n in names if not only]
    splits = (
        [] if set(splits) == {"train"} or (paired and len(set(map(pairs.split_of, every))) == 1) else splits
    )
    source.splits = set(splits)
    names = by_split(names, splits, settings, source.notes)
    if packs:
        _add_records(source, tree, {name: packs[name] for name in names}, layout, settings)
    else:
        _add_pictures(source, tree, names, every, layout)
    source.names, source.labels = by_class(source.names, source.labels, settings, divided=any(splits))
    if settings.split in ("train", "all"):
        _add_pictures(source, tree, [name for name in pile if pairs.split_of(name) == "train"], every, None)
    if not (packs or paired or piled or settings.classes or settings.include or settings.exclude):
        inner = (folder for folder in tree.folders if not any(run.startswith(folder) for run in ours))
        source.class_folders = {layout.place(folder)[1] for folder in inner if not folder.startswith(ours)}
    inputs = [source.partners[name] for name in source.names if name in source.partners]
    files = names if packs else source.names + inputs
    source.file_sizes = [tree.files[name][0] for name in files]
    edits = (tree.files[name][1] for name in files)
    source.stamp = digest([tree.root], source.names, sorted(source.maybe_masks), source.file_sizes, edits)
    return source


def open_source(
    data: Data, settings: DataSettings, exclude: Iterable[str | os.PathLike[str]], say: Say
) -> Source:
    """List the chosen images. A path that exists wins over a set's name."""
    source = _listed(data, settings, exclude, say)
    source.whole = settings.task != "classify"
    if settings.paired:
        source.read, source.whole = pairs.reader(
            source.read, source.names, source.partners, settings, source.notes
        )
        source.labels = [""] * len(source.names)
        source.stamp = source.stamp and digest([source.stamp, settings.pairs])
    return source


def _listed(
    data: Data, settings: DataSettings, exclude: Iterable[str | os.PathLike[str]], say: Say
) -> Source:
    if isinstance(data, np.ndarray):
        try:
            records = from_array(data, settings.white_level)
        except UserError as error:
            raise UserError(f"Cannot use the array as data: {error}.") from None
        return _in_memory("the array", records, settings)
    title = os.fspath(data)
    path = Path(os.path.realpath(os.path.expanduser(title)))
    barred = [Path(os.path.realpath(folder)) for folder in (*exclude, cache_root(settings))]
    try:
        named = not path.exists() or path in barred or (path / "checkpoints").is_dir()
        if named and title == "demo":
            labels = [demo.CLASSES[i % len(demo.CLASSES)] for i in range(demo.COUNT)]
            return _in_memory(title, Records(lambda i: np.asarray(demo.draw(i)), labels), settings)
        if named and title in PUBLIC:
            path = download(title, cache_root(settings), say)
        if not title or not path.exists():
            raise UserError(
                f"{title!r} does not exist. {EXPECTED} The named sets are {listed(['demo', *PUBLIC])}."
            )
        if path.is_dir():
            return _from_tree(title, Folder(path, barred), None, settings)
        path = Path(title).expanduser().absolute()  # a link's own name says what kind of file it is
        if path.suffix.lower() == ".zip":
            return _from_tree(title, Archive(path), None, settings)
        return _from_tree(title, Folder(path.parent.resolve(), nested=False), path.name, settings)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or title}: {error.strerror}.") from None
