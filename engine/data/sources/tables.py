"""Classes, their names and splits that are given in a table or list instead of by folders."""

import csv
import io
import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ganforge.base.errors import UserError
from ganforge.data.sources.selection import listed, nfc
from ganforge.data.sources.trees import Tree
from ganforge.data.sources.words import PICTURES, SPLITS, split_name, suffix_of, words

MAX_BYTES = 1 << 30
SAMPLE_ROWS = 200  # in which the delimiter and the column of keys are found
OWN_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "dataset.json")  # read without being named
LISTS = ("/val.txt", "/valid.txt", "/test.txt")  # of the images that are held out

Rows = list[tuple[int, list[str]]]  # each with its line


class Columns(NamedTuple):
    """Headings, in lower case and without separators. The first is the one that messages suggest."""

    keys: tuple[str, ...]
    values: tuple[str, ...]


LABELS = Columns(
    ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "img", "id"),
    ("label", "labels", "class", "classname", "category", "target"),
)
NAMES = Columns(
    ("folder", "class", "classid", "label", "id", "index", "code"),
    ("name", "character", "char", "classname", "labelname"),
)


def _key(text: str) -> str:
    """A spreadsheet drops the zeros that start a number."""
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
        """Of several, those that fit `cell` best, seen from `folder`; and of those, the ones in `split`."""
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


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _table(
    title: str, text: str, columns: Columns, find: Callable[[str], list[str]], needed: bool
) -> list[tuple[int, str, str]]:
    """Each row's line, key and value. The keys are the column that names things which `find` knows.

    A table that is not `needed` may hold something else, such as captions, and then gives nothing.
    """
    head = text[: 1 << 16]
    delimiter = max(",;\t|", key=lambda each: sum(each in line for line in head.splitlines()))
    rows = _rows(title, text, delimiter)
    known = {*columns.keys, *columns.values}
    headings = [["".join(words(cell)) for cell in row] for _, row in rows[:20]]
    first = next((at for at, (_, row) in enumerate(rows) if any(map(find, row))), len(rows))
    if first < len(headings) and headings[first][0] in columns.keys and not find(rows[first][1][0]):
        first += 1  # it is a header, in which a class has the name of an image
    top = next((at for at in reversed(range(min(first, 20))) if known & {*headings[at]}), None)
    start, header = (first, []) if top is None else (top + 1, headings[top])
    body = rows[start:]
    sample = [row for _, row in rows[first :: max((len(rows) - first) // SAMPLE_ROWS, 1)]]
    used = [at for at in range(max(map(len, sample), default=0)) if any(_cell(row, at) for _, row in body)]
    used = [at for at in used if not header or _cell(header, at)]  # pandas writes an index with no heading
    value = next((header.index(name) for name in columns.values if name in header), None)
    found = {at: len({*(n for row in sample for n in find(_cell(row, at)))}) for at in used if at != value}
    if not any(found.values()):
        if needed:
            raise UserError(
                f"No column of {title} holds a {columns.keys[0]} of this data. Correct it, or unset it."
            )
        return []
    key = max(filter(found.get, found), key=lambda at: (_cell(header, at) in columns.keys, found[at]))
    others = [at for at in used if at != key]
    flags = len(others) > 1 and all(_cell(row, at) in ("0", "1") for _, row in body for at in others)
    if value is None and top is not None and flags:
        names = rows[top][1]  # a column for each class; an image with several is of their combination
        return [(n, row[key], "+".join(names[at] for at in others if row[at] == "1")) for n, row in body]
    if value is None:
        if not needed:
            return []
        if len(others) != 1:
            raise UserError(
                f"{title} needs a {columns.values[0]} beside each {columns.keys[0]}: give it two columns, "
                f"or head the right one {columns.values[0]!r}."
            )
        value = others[0]
    if needed and value not in used:
        raise UserError(f"The column {header[value]!r} of {title} is empty.")
    for line, row in body:
        if "\n" in (cell := _cell(row, value)) or (header and any(row[len(header) :])):
            raise UserError(f"Line {line} of {title} has a stray quote or {delimiter!r} near {cell[:40]!r}.")
    return [(line, _cell(row, key), _cell(row, value)) for line, row in body]


def _json_rows(title: str, text: str) -> list[tuple[int, str, str]]:
    """StyleGAN's `dataset.json`, or a `metadata.jsonl`. Other files of those names give nothing."""
    try:
        if title.endswith("l"):
            items = [json.loads(line) for line in text.split("\n") if line.strip()]
            pairs = [(item["file_name"], item["label"]) for item in items]
        else:
            pairs = [(name, label) for name, label in json.loads(text)["labels"] or ()]
    except json.JSONDecodeError as error:
        raise UserError(f"{title} is damaged: {error}.") from None
    except (KeyError, TypeError, ValueError):
        return []
    return [
        (n, str(name), str(label)) for n, (name, label) in enumerate(pairs, 1) if isinstance(label, str | int)
    ]


def _assigned(
    title: str, rows: list[tuple[int, str, str]], find: Callable[[str], list[str]], notes: list[str]
) -> dict[str, str]:
    values, unknown = dict[str, str](), []
    for line, key, value in rows:
        if len(found := find(key)) > 1:
            raise UserError(
                f"Line {line} of {title}: {key!r} may be {listed(found, 3)}. Give its whole path."
            )
        if not found:
            unknown.append(key)
        elif value and values.setdefault(found[0], value := nfc(value)) != value:
            raise UserError(
                f"Line {line} of {title} gives {key!r} {value!r}; it already has {values[found[0]]!r}."
            )
    if unknown:
        notes.append(f"In {title}, but not in the data: {listed(unknown, 3)}")
    return values


def _given(setting: str, path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {setting} {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES or content.startswith(b"PK\x03\x04"):
        raise UserError(f'{setting} {path} is over 1 GiB, or a workbook. Save it as "CSV UTF-8".')
    return _text(path, content)


def given_labels(path: str, images: Images, notes: list[str]) -> dict[str, str]:
    """Each image's class, from `labels_file`."""
    split = split_name(Path(path).stem).split or "train"

    def find(cell: str) -> list[str]:
        return images.called(cell, split=split)

    title = f"labels_file {path}"
    return _assigned(title, _table(title, _given("labels_file", path), LABELS, find, True), find, notes)


def own_labels(tree: Tree, name: str, images: Images, notes: list[str]) -> dict[str, str] | None:
    """Each image's class, from one of `OWN_TABLES`. None if it says nothing about classes."""

    def find(cell: str) -> list[str]:
        folder = posixpath.dirname(name)
        return [each for each in images.called(cell, folder) if each.startswith(folder and folder + "/")]

    text = _text(name, tree.read(name))
    rows = _table(name, text, LABELS, find, False) if name.endswith(".csv") else _json_rows(name, text)
    unlabelled = name.endswith(".json") and "".join(text.split()) == '{"labels":null}'
    return _assigned(name, rows, find, notes) if rows or unlabelled else None


def renamed(path: str, labels: list[str], notes: list[str]) -> list[str]:
    """The labels under the names that `class_names` gives them."""
    classes, loosely = set(labels) - {""}, defaultdict(list)
    for label in sorted(classes):
        loosely[_key(label)].append(label)

    def find(cell: str) -> list[str]:
        return [nfc(cell)] if nfc(cell) in classes else loosely.get(_key(cell), [])

    title = f"class_names {path}"
    names = _assigned(title, _table(title, _given("class_names", path), NAMES, find, True), find, [])
    if unnamed := sorted(classes - names.keys()):
        notes.append(f"Classes that {title} does not name: {listed(unnamed)}")
    return [names.get(label, label) for label in labels]


def listed_splits(tree: Tree, lists: list[str], images: Images) -> dict[str, str]:
    """The images that lists such as VOC's `test.txt` hold out. A line starts with an image's name."""
    found: dict[str, str] = {}
    for name in sorted(lists, reverse=True):  # test last, so that it wins
        split = SPLITS[stem := posixpath.basename(name).lower().removesuffix(".txt")]
        if images.called(stem):  # it is then that image's caption or boxes
            continue
        for line in filter(str.strip, tree.read(name).decode("utf-8-sig", "replace").splitlines()):
            found |= dict.fromkeys(images.called(line.strip()) or images.called(line.split()[0]), split)
    return found
