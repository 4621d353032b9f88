"""Which files are masks, and of which photos. Names and places raise the suspicion; pixels decide."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from ganforge.data.marks import outlines
from ganforge.data.pictures import open_image
from ganforge.data.selection import nfc
from ganforge.data.sources.trees import Tree
from ganforge.data.sources.words import JPEGS, MASKS, PHOTOS, SPLITS, Ambiguous, made_of, suffix_of, words
from ganforge.errors import UserError

FLAT = 0.1  # the most detail that a mask has
SAMPLE, ALL_SAMPLES = 16, 256  # files that are looked at in one group, and in all groups together
FEW_FOLDERS = 8  # among more, files with the same stems are only classes that number their images alike
HINT = re.compile("mask|gt|truth|label|ann|seg|trimap")  # a quick search for the words of MASKS
TAIL = re.compile(r"[-_. ][^\W\d_]+\d?$")  # the last word of a stem
NUMBERS = re.compile(r".*(?<![^\W_])\d+(?![^\W_])")  # a stem, up to its last number that stands alone
PHOTO_FOLDER = PHOTOS | {*SPLITS}
# The words of two folders that must agree for their files to be matched, from the most to the fewest.
CONTEXTS: tuple[Callable[[str], bool], ...] = (
    lambda word: True,
    lambda word: word not in SPLITS,
    lambda word: word in SPLITS,
    lambda word: False,
)


class Group(NamedTuple):
    """Files of one folder that are named alike, and so are all masks or none."""

    folder: str
    files: list[str]
    sign: str  # why they are suspected: see `_suspects`


def _stem(name: str) -> str:
    return nfc(name.rpartition("/")[2].rpartition(".")[0])


def _keys(name: str) -> tuple[str, str]:
    """What a mask's stem shares with its photo's: all but words such as `mask`, or else all but its end."""
    stem = _stem(name)
    parts = words(stem)
    end = next((at for at, word in enumerate(parts) if at and word in MASKS), None)
    exact = " ".join(word for word in parts[:end] if word not in MASKS and word not in PHOTOS)
    return exact, " ".join(words(match[0] if (match := NUMBERS.match(stem)) else TAIL.sub("", stem)))


def _kind(name: str) -> tuple[str, bool, str]:
    stem = _stem(name)
    worded = bool(HINT.search(stem.lower())) and not MASKS.isdisjoint(words(stem))
    return suffix_of(name), worded, tail[0] if not worded and (tail := TAIL.search(stem)) else ""


def _folder_signs(folders: Iterable[str]) -> dict[str, str]:
    siblings = defaultdict[tuple[str, ...], set[str]](set)
    paths = {folder: tuple(folder.split("/")) for folder in folders}
    for path in paths.values():
        for depth, part in enumerate(path):
            siblings[path[:depth]].add(part)
    signs = {}
    for parent, names in siblings.items():
        worded = {name for name in names if not MASKS.isdisjoint(words(name))}
        photos = {n for n in names if made_of(n, PHOTO_FOLDER) and not PHOTOS.isdisjoint(words(n))}
        for name in names - photos if photos else worded if worded != names else ():
            signs[(*parent, name)] = ("masks" if name in worded else "beside") if photos else "folder"
    return {
        folder: max(signs.get(path[: depth + 1], "") for depth in range(len(path)))
        for folder, path in paths.items()
    }


def _suspects(folders: dict[str, list[str]]) -> Iterator[Group]:
    """The signs are: a word in the `file`'s name, or in its `folder`'s; a folder `beside` one called images;
    both of those, as `masks`; a `namesake` in the same folder; and a `twin` folder with the same stems."""
    signs = _folder_signs(folders)
    for folder, files in folders.items():
        text = "\0".join(files).replace(folder + "/", "").lower() + "\0"
        uniform = text.count(f".{suffix_of(files[0])}\0") == len(files) and not HINT.search(text)
        kinds = {_kind(files[0]): files}
        if not uniform or len({*map(_kind, files[:SAMPLE])}) > 1:
            kinds = defaultdict(list)
            for name in files:
                kinds[_kind(name)].append(name)
        owners = defaultdict(set)
        if len(kinds) > 1 and not all(suffix in JPEGS for suffix, _, _ in kinds):
            for kind, names in kinds.items():
                for key in chain.from_iterable(map(_keys, names)):
                    owners[key].add(kind)
        for (suffix, worded, _), names in kinds.items():
            if sign := signs[folder] or ("file" if worded else ""):
                yield Group(folder, names, sign)
            elif suffix in JPEGS:
                continue
            elif owners and (shared := [n for n in names if any(len(owners[key]) > 1 for key in _keys(n))]):
                yield Group(folder, shared, "namesake")
            elif 1 < len(folders) <= FEW_FOLDERS:
                stem = f"/{names[0].rpartition('/')[2].rpartition('.')[0]}."
                if any(stem in "/" + "/".join(folders[other]) for other in folders if other != folder):
                    yield Group(folder, names, "twin")


def _detail(tree: Tree, name: str) -> float | None:
    """About 0 for a few values in large areas, and over `FLAT` for a photo. None if it cannot be read."""
    with suppress(Exception):  # whatever is wrong is reported when the image is decoded
        image = open_image(tree.read(name))
        lossy = image.format == "JPEG"
        image.draft(None, (256, 256))
        image = image.resize((min(image.width, 128), min(image.height, 128)), Image.Resampling.NEAREST)
        values = np.atleast_3d(np.asarray(image)).astype(np.int64)
        if lossy:  # it rings around the edges of a black and white mask
            values = np.where(values < 24, 0, np.where(values > 231, 255, values))
        colours = values @ 256 ** np.arange(values.shape[2])
        counts = np.sort(np.unique(colours, return_counts=True)[1])
        edges = float(np.mean(colours[:, 1:] != colours[:, :-1])) if len(counts) > 4 else 0.0
        return max(counts[:-16].sum() / colours.size, edges / 3)
    return None


def _matcher(photos: list[str]) -> Callable[[str], tuple[str, bool] | None]:
    """Finds a mask's photo if there is just one, and tells whether their folders agree in every word."""

    @cache
    def context(folder: str, level: int) -> tuple[str, ...]:
        own = (w for w in words(nfc(folder)) if w not in MASKS and w not in PHOTOS and w != "ground")
        return tuple(sorted(filter(CONTEXTS[level], own)))

    @cache
    def index(level: int, which: int) -> dict[object, str]:
        found: dict[object, str] = {}
        for name in photos:
            key = context(name.rpartition("/")[0], level), _keys(name)[which]
            found[key] = "" if key in found else name
        return found

    def match(mask: str) -> tuple[str, bool] | None:
        folder, keys = mask.rpartition("/")[0], _keys(mask)
        for level in range(len(CONTEXTS)):
            for own, which in ((0, 0), (1, 0), (1, 1)):
                if photo := index(level, which).get((context(folder, level), keys[own])):
                    return photo, not level
        return None

    return match


def find(tree: Tree, folders: dict[str, list[str]], paired: bool) -> dict[str, str]:
    """Each mask among the images of these folders, with its photo, or "" if none is found."""
    groups = list(_suspects(folders))
    most = min(max(ALL_SAMPLES // max(len(groups), 1), 2), SAMPLE)
    detail = cache(lambda name: _detail(tree, name))

    def details(names: list[str]) -> list[float]:
        return [each for each in map(detail, names[:: -(-len(names) // most)]) if each is not None] or [1.0]

    flat, detailed = [], []
    for group in groups:
        if group.sign in ("twin", "beside") and (detail(group.files[0]) or 0) > FLAT:
            continue
        found = details(group.files)
        if group.sign == "namesake" and min(found) < FLAT <= max(found):
            flat.append(group._replace(files=[name for name in group.files if (detail(name) or 0) < FLAT]))
        elif median(found) < FLAT:
            flat.append(group)
        elif group.sign == "masks" and not paired:
            detailed.append(group)
    if not (flat or detailed):
        return {}
    suspected = {name for group in (*flat, *detailed) for name in group.files}
    photos = [name for files in folders.values() for name in files if name not in suspected]
    match, masks = _matcher(photos), dict[str, str]()
    for group in (*flat, *detailed) if photos else ():
        pairs = {name: pair for name in group.files if (pair := match(name))}
        agreeing = any(agrees for _, agrees in pairs.values())
        # Black and white drawings are as flat as masks, but so is the rest of their set.
        partners = [photo for photo, _ in pairs.values()] or photos
        if median(details(partners)) < 2 * (own := median(details(group.files))) + 0.02 or own >= FLAT:
            unsure = group.sign == "masks" and agreeing
        elif group.sign == "twin":
            unsure = len(pairs) > max(len(group.files) / 2, 2)
        elif pairs or group.sign == "masks":
            masks |= {name: pairs[name][0] if name in pairs else "" for name in group.files}
            continue
        else:
            unsure = group.sign == "folder"
        if unsure:
            cure = f"leave them out with exclude={group.folder}"
            raise Ambiguous(f"The images in {group.folder}, such as {group.files[0]}, may be masks.", cure)
    return masks


def labelme(tree: Tree, photos: list[str], others: list[str]) -> dict[str, str]:
    """Each LabelMe file among the `others`, with the photo that it outlines. The first speaks for all."""
    files = {name[:-5]: name for name in others if suffix_of(name) == "json"}
    found = (
        {files[stem]: name for name in photos if (stem := name.rpartition(".")[0]) in files} if files else {}
    )
    with suppress(UserError, OSError):
        if found:
            outlines(tree.read(next(iter(found))))
            return found
    return {}
