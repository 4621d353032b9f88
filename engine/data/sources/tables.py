"""Classes, their names and splits that are given in a table or list instead of by folders."""

import csv
import io
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed
from ganforge.data.sources.selection import nfc
from ganforge.data.sources.trees import Tree
from ganforge.data.sources.words import PICTURES, split_name, suffix_of, words

MAX_BYTES = 1 << 30
SAMPLE_ROWS = 200  # in which the column of keys is found
HEADER_ROWS = 20  # among which the header is
OWN_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "dataset.json")  # read without being named
# A list of the images that are held out, such as VOC's test.txt or YOLO's autosplit_val.txt.
HELD_OUT_LIST = re.compile(
    r"(?:.*/)?(?:autosplit_|images?[-_]?)?(?:val|valid|validation|test)[-_]?(?:images|list|files|set)?\.txt",
    re.IGNORECASE,
)
SPLIT_HEADINGS = ("split", "subset", "partition", "set", "dataset")

Rows = list[tuple[int, list[str]]]  # each with its line
Find = Callable[[str], list[str]]  # returns the images or classes that a cell may name


class Entry(NamedTuple):
    """One row of a table."""

    line: int
    key: str  # names an image or a class
    value: str | None  # its class or name; None if the table has no such column
    split: str = ""


class Columns(NamedTuple):
    """Headings, in lower case and without separators. The first is the one that messages suggest."""

    keys: tuple[str, ...]
    values: tuple[str, ...]
    never: tuple[str, ...] = ()  # not taken for the values, even as the only other column


LABELS = Columns(
    ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "img", "id"),
    ("label", "labels", "class", "classname", "category", "target"),
    ("text", "caption", "captions", "prompt", "description", "mask", "url", *SPLIT_HEADINGS),
)
NAMES = Columns(
    ("folder", "class", "classid", "label", "id", "index", "code"),
    ("name", "character", "char", "classname", "labelname"),
)


def _key(text: str) -> str:
    """Return the text as it is compared: in lower case, less the leading zeros that spreadsheets drop."""
    return text.lstrip("0") or "0" if text.isdecimal() else nfc(text).lower()


class Images:
    """Finds an image by any end of its path, with or without its suffix, in either case."""

    def __init__(self, names: Iterable[str], split_of: Callable[[str], str]) -> None:
        self._split_of, self._stems = split_of, defaultdict[object, list[str]](list)
        for name in names:
            folder, file = posixpath.split(name)
            stem = _key(file.rpartition(".")[0])
            self._stems[stem].append(name)
            self._stems[_key(posixpath.basename(folder)), stem].append(name)  # classes may number files alike

    def called(self, cell: str, folder: str = "", split: str = "train") -> list[str]:
        """Return the images that fit `cell` best, seen from `folder`. A tie goes to those in `split`."""
        path = nfc(cell).replace("\\", "/").lower()
        bare = suffix_of(path) not in PICTURES
        stem = posixpath.basename(path if bare else path.rpartition(".")[0])
        found = self._stems.get(_key(stem), [])
        if len(found) < 2 and "/" not in path:
            return found
        whole, parts = posixpath.normpath(posixpath.join(nfc(folder).lower(), path)), path.split("/")[::-1]
        found = self._stems.get((_key(posixpath.basename(posixpath.dirname(whole))), _key(stem))) or found

        def fit(name: str) -> tuple[bool, int, bool]:
            own = nfc(name.rpartition(".")[0] if bare else name).lower()
            common = posixpath.commonprefix([own.split("/")[::-1], parts])  # type: ignore[list-item]
            return own == whole, len(common), self._split_of(name) == split

        fits = {name: fit(name) for name in found}
        best = max(fits.values(), default=None)
        # test/1.jpg is not train/1.jpg, though photos/1.jpg may be 1.jpg.
        return [n for n in found if fits[n] == best and (fits[n][1] >= min(len(parts), n.count("/") + 1, 2))]


def _text(title: str, file: bytes) -> str:
    try:
        return file.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = file.count(b"\n", 0, error.start) + 1
        raise UserError(f'Line {line} of {title} is not UTF-8. Save it as "CSV UTF-8".') from None


def _rows(title: str, text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [
            (reader.line_num, cells)
            for row in reader
            if any(cells := [cell.strip().strip("\0") for cell in row])
        ]
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {title} is not CSV: {error}.") from None


def _heading(cell: str) -> str:
    return "".join(words(cell))


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _parsed(title: str, text: str, columns: Columns, find: Find) -> tuple[list[str], Rows, Rows]:
    """Return the header if there is one, the rows below it, and the rows from the first that `find` knows."""
    lines = text[: 1 << 16].splitlines()
    delimiter = max(",;\t|", key=lambda each: sum(each in line for line in lines))
    rows = _rows(title, text, delimiter)
    known = {*columns.keys, *columns.values}
    headings = [list(map(_heading, row)) for _, row in rows[:HEADER_ROWS]]
    first = next((at for at, (_, row) in enumerate(rows) if any(map(find, row))), len(rows))
    if first < len(headings) and headings[first][0] in columns.keys and not find(rows[first][1][0]):
        first += 1  # it is a header, in which a class has the name of an image
    for at in reversed(range(min(first, HEADER_ROWS))):
        if known & {*headings[at]} or headings[at][-1] in columns.never:
            return rows[at][1], rows[at + 1 :], rows[first:]
    return [], rows[first:], rows[first:]


def _table(title: str, text: str, columns: Columns, find: Find, needed: bool) -> list[Entry]:
    """Return the entries of a CSV table, whose keys are the column that names things which `find` knows.

    A table that is not `needed` may hold something else, such as captions, and then gives no values.
    """
    titles, body, named = _parsed(title, text, columns, find)
    header = list(map(_heading, titles))
    sample = [row for _, row in named[:: max(len(named) // SAMPLE_ROWS, 1)]]
    used = [at for at in range(max(map(len, sample), default=0)) if any(_cell(row, at) for _, row in body)]
    used = [at for at in used if not header or _cell(header, at)]  # pandas writes an index with no heading
    value = next((header.index(name) for name in columns.values if name in header), None)
    found = {at: len({*(n for row in sample for n in find(_cell(row, at)))}) for at in used if at != value}
    if not any(found.values()):
        if not needed:
            return []
        raise UserError(
            f"No column of {title} holds a {columns.keys[0]} of this data. Correct it, or unset it."
        )
    key = max(filter(found.get, found), key=lambda at: (_cell(header, at) in columns.keys, found[at]))
    split = next((at for at in used if _cell(header, at) in SPLIT_HEADINGS), None)
    others = [at for at in used if at != key and _cell(header, at) not in columns.never]
    one_hot = (
        value is None
        and (needed or title.endswith("_classes.csv"))  # elsewhere, flags may describe anything
        and min(len(header), len(others)) > 1
        and all(_cell(row, at) in ("0", "1") for _, row in body for at in others)
    )
    if needed and value is None and not one_hot:
        if len(others) != 1:
            raise UserError(
                f"{title} needs a {columns.values[0]} beside each {columns.keys[0]}. "
                f"Among its columns, head the right one {columns.values[0]!r}."
            )
        [value] = others
    if needed and value is not None and value not in used:
        raise UserError(f"The column {header[value]!r} of {title} is empty.")

    def value_of(line: int, row: list[str]) -> str | None:
        if one_hot:  # an image with several classes is of their combination
            return "+".join(titles[at] for at in others if row[at] == "1")
        if value is None:
            return None
        if "\n" in (cell := _cell(row, value)) or (header and any(row[len(header) :])):
            raise UserError(f"Line {line} of {title} has a stray quote or separator near {cell[:40]!r}.")
        return cell

    return [
        Entry(line, _cell(row, key), value_of(line, row), "" if split is None else _cell(row, split))
        for line, row in body
    ]


def _json_table(title: str, text: str) -> list[Entry]:
    """Return the entries of StyleGAN's `dataset.json` or a `metadata.jsonl`, and none of any other file."""
    try:
        if title.endswith(".jsonl"):
            items = [json.loads(line) for line in text.split("\n") if line.strip()]
            rows = [(item["file_name"], item.get("label"), item.get("split", "")) for item in items]
        elif (labels := json.loads(text)["labels"]) is None:
            return [Entry(1, "", "")]  # its folders are shards, and no classes either
        else:
            rows = [(name, label, "") for name, label in labels]
    except json.JSONDecodeError as error:
        raise UserError(f"{title} is damaged: {error}.") from None
    except (KeyError, TypeError, ValueError):
        return []
    return [
        Entry(line, str(name), str(label) if isinstance(label, str | int) else None, str(split))
        for line, (name, label, split) in enumerate(rows, 1)
    ]


class Assigned(NamedTuple):
    """What a table says of each image or class that it names."""

    values: dict[str, str] | None  # None if it has no column for them
    splits: dict[str, str]


def _assigned(title: str, entries: list[Entry], find: Find, notes: list[str]) -> Assigned:
    values: dict[str, str] = {}
    splits: dict[str, str] = {}
    unknown = []
    for line, key, value, split in entries:
        split = split_name(split).split
        if value is None and not split:
            continue
        if len(found := find(key)) > 1:
            raise UserError(
                f"Line {line} of {title}: {key!r} may be {listed(found, 3)}. Give its whole path."
            )
        if not found:
            unknown.append(key)
            continue
        [name] = found
        if value and values.setdefault(name, nfc(value)) != nfc(value):
            raise UserError(
                f"Line {line} of {title} gives {key!r} {value!r}; it already has {values[name]!r}."
            )
        if split in ("val", "test"):
            splits[name] = split
    if any(unknown):
        notes.append(f"In {title}, but not in the data: {listed(unknown, 3)}")
    return Assigned(values if any(entry.value is not None for entry in entries) else None, splits)


def _given(setting: str, path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {setting} {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES or content.startswith(b"PK\x03\x04"):
        raise UserError(f'{setting} {path} is over 1 GiB, or a workbook. Save it as "CSV UTF-8".')
    return _text(path, content)


def given_labels(path: str, images: Images, notes: list[str]) -> Assigned:
    """Return the classes and splits that `labels_file` gives."""
    split = split_name(Path(path).stem).split or "train"

    def find(cell: str) -> list[str]:
        return images.called(cell, split=split)

    title = f"labels_file {path}"
    return _assigned(title, _table(title, _given("labels_file", path), LABELS, find, True), find, notes)


def own_labels(tree: Tree, name: str, images: Images, notes: list[str]) -> Assigned:
    """Return the classes and splits that one of `OWN_TABLES` gives."""

    def find(cell: str) -> list[str]:
        folder = posixpath.dirname(name)
        return [each for each in images.called(cell, folder) if each.startswith(folder and folder + "/")]

    text = _text(name, tree.read(name))
    entries = _table(name, text, LABELS, find, False) if name.endswith(".csv") else _json_table(name, text)
    return _assigned(name, entries, find, notes)


def renamed(path: str, labels: list[str], notes: list[str]) -> list[str]:
    """Return the labels under the names that `class_names` gives them."""
    classes, loosely = set(labels) - {""}, defaultdict(list)
    for label in sorted(classes):
        loosely[_key(label)].append(label)

    def find(cell: str) -> list[str]:
        return [nfc(cell)] if nfc(cell) in classes else loosely.get(_key(cell), [])

    title = f"class_names {path}"
    entries = _table(title, _given("class_names", path), NAMES, find, True)
    names = _assigned(title, entries, find, []).values or {}
    if unnamed := sorted(classes - names.keys()):
        notes.append(f"Classes that {title} does not name: {listed(unnamed)}")
    return [names.get(label, label) for label in labels]


def listed_splits(tree: Tree, lists: list[str], images: Images) -> dict[str, str]:
    """Return the split of each image that the lists hold out. A line starts with an image's name."""
    found: dict[str, str] = {}
    split_of = {name: "test" if "test" in posixpath.basename(name).lower() else "val" for name in lists}
    for name in sorted(lists, key=split_of.__getitem__, reverse=True):  # test comes last, and so wins
        if images.called(posixpath.basename(name)[:-4]):  # it is then that image's caption or boxes
            continue
        for line in filter(str.strip, tree.read(name).decode("utf-8-sig", "replace").splitlines()):
            named = images.called(line.strip()) or images.called(line.split()[0])
            found |= dict.fromkeys(named, split_of[name])
    return found
