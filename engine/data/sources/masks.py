"""Which files are masks, and of which photos. Names and places raise the suspicion; pixels decide."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, dropwhile, pairwise, takewhile
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from ganforge.base.errors import UserError
from ganforge.data.images.decode import damage_refused, open_image
from ganforge.data.images.marks import outlines
from ganforge.data.sources.selection import by_folder, nfc, spread
from ganforge.data.sources.trees import Tree
from ganforge.data.sources.words import JPEGS, MASKS, PHOTOS, SPLITS, Ambiguous, made_of, suffix_of, words

FLAT = 0.1  # the most detail that a mask has
SOFT = 0.3  # the same, of one with blurred edges
SAMPLE, ALL_SAMPLES = 16, 256  # files that are looked at in one group, and in all groups together
FEW_FOLDERS = 8  # among more, files with the same stems are only classes that number their images alike
HINT = re.compile("mask|gt|truth|label|ann|seg|trimap")  # a quick search for the words of MASKS
TAIL = re.compile(r"[-_. ][^\W\d_]+\d?$")  # the last word of a stem
NUMBERS = re.compile(r".*(?<![^\W_])\d+(?![^\W_])")  # a stem, up to its last number that stands alone
PHOTO_FOLDER = PHOTOS | {*SPLITS}
AGREEING = 3  # of the contexts, those in which two folders differ only in words such as `mask`


class Group(NamedTuple):
    """Files of one folder that are named alike, and so are all masks or none."""

    folder: str
    files: list[str]
    sign: str  # why they are suspected: see `_suspects`


def stem_of(name: str) -> str:
    return nfc(name.rpartition("/")[2].rpartition(".")[0])


def _bare(name: str) -> str:
    """Return the stem without words such as `img` and `mask`, nor what follows the latter."""
    named = takewhile(lambda word: word not in MASKS, dropwhile(MASKS.__contains__, words(stem_of(name))))
    return " ".join(word for word in named if word not in PHOTOS)


def _head(name: str) -> str:
    """Return the stem without the end in which a mask's may differ from its photo's."""
    return " ".join(
        words(match[0] if (match := NUMBERS.match(stem := stem_of(name))) else TAIL.sub("", stem))
    )


def _keys(name: str) -> tuple[str, str]:
    return _bare(name), _head(name)


def _kind(name: str) -> tuple[str, bool, str]:
    stem = stem_of(name)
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


def _tailed(files: list[str]) -> bool:
    """Tell whether a few neighbours include two names that differ in their ends, like a.png and a_L.png."""
    trios = (files[at : at + 3] for at in range(0, len(files), -(-len(files) // 4)))
    pairs = (pair for trio in trios for pair in pairwise(trio))
    return any(_kind(a)[1:] != _kind(b)[1:] and {*_keys(a)} & {*_keys(b)} for a, b in pairs)


def _suspects(folders: dict[str, list[str]]) -> Iterator[Group]:
    """Yield the groups of files that may be masks, each with one of these signs.

    `file` or `folder`: its name has a word such as mask. `beside`: its folder lies beside one called images.
    `masks`: both of the last two. `namesake`: its folder has a file of the same stem. `twin`: another has.
    """
    signs = _folder_signs(folders)
    for folder, files in folders.items():
        text = "\0".join(files).replace(folder + "/", "").lower() + "\0"
        mixed = text.count(f".{suffix_of(files[0])}\0") != len(files)
        same_stems = mixed and len({name.rpartition(".")[0] for name in files}) < len(files)
        namesakes = same_stems or _tailed(files)
        kinds, owners = defaultdict(list), defaultdict(set)
        if namesakes or HINT.search(text) or (mixed and signs[folder]):
            for name in files:
                kinds[_kind(name)].append(name)
        else:  # as in most folders, which may be very large
            kinds[_kind(files[0])] = files
        for kind, names in kinds.items() if namesakes else ():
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
    """Return about 0 for a few values in large areas, over `FLAT` for a photo, and None for damage."""
    with suppress(UserError), damage_refused():  # the cause is reported when the image is decoded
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


def _contexts(folder: str) -> tuple[object, ...]:
    """Return what a mask's folder may share with its photo's, from the most to the least."""
    own = sorted(word for word in words(nfc(folder)) if word not in MASKS and word not in PHOTOS)
    splits, rest = (tuple(word for word in own if (word in SPLITS) == wanted) for wanted in (True, False))
    return folder, (splits, rest, folder.rpartition("/")[2]), (splits, rest), rest, splits, None


def matcher(photos: list[str]) -> Callable[[str], tuple[str, bool] | None]:
    """Return a function that finds a mask's only photo, and tells whether their folders agree."""
    contexts = cache(_contexts)
    near = defaultdict(list)
    for folder, names in by_folder(photos).items():
        for context in enumerate(contexts(folder)):
            near[context].append(names)

    @cache
    def index(context: tuple[int, object], key: Callable[[str], str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in chain.from_iterable(near[context]):
            own = key(name)
            found[own] = "" if own in found else name
        return found

    @cache
    def attempts(folder: str) -> list[tuple[tuple[int, object], Callable[[str], str], Callable[[str], str]]]:
        keys = (
            (stem_of, stem_of),
            (_bare, _bare),
            (_head, _bare),
            (_head, _head),
        )  # of the mask, and of the photo
        return [(each, *pair) for each in enumerate(contexts(folder)) if each in near for pair in keys]

    def match(mask: str) -> tuple[str, bool] | None:
        for context, own, other in attempts(mask.rpartition("/")[0]):
            if photo := index(context, other).get(own(mask)):
                return photo, context[0] < AGREEING
        return None

    return match


def find(tree: Tree, folders: dict[str, list[str]], paired: bool, expected: bool = False) -> dict[str, str]:
    """Return each mask among the images of these folders, with its photo, or "" if none is found.

    Where masks are `expected`, those that are named so may be softer, and their photos as flat as they.
    """
    groups = list(_suspects(folders))
    most = min(max(ALL_SAMPLES // max(len(groups), 1), 2), SAMPLE)
    detail = cache(lambda name: _detail(tree, name))

    def details(names: list[str]) -> list[float]:
        return [each for each in map(detail, spread(names, most)) if each is not None] or [1.0]

    flat, detailed = [], []
    for group in groups:
        if group.sign in ("twin", "beside") and (detail(group.files[0]) or 0) > FLAT:
            continue
        found = details(group.files)
        if group.sign == "namesake" and min(found) < FLAT <= max(found):
            flat.append(group._replace(files=[name for name in group.files if (detail(name) or 0) < FLAT]))
        elif median(found) < (SOFT if expected and group.sign == "masks" else FLAT):
            flat.append(group)
        elif group.sign == "masks" and not paired:
            detailed.append(group)

    def besides(groups: list[Group]) -> list[str]:
        suspected = {name for group in groups for name in group.files}
        return (
            [name for files in folders.values() for name in files if name not in suspected] if groups else []
        )

    def doubt(group: Group) -> Ambiguous:
        worded = (part for part in group.folder.split("/") if made_of(part, MASKS))
        cure = f"leave them out with exclude={next(worded, group.folder)}"
        return Ambiguous(f"The images in {group.folder}, such as {group.files[0]}, may be masks.", cure)

    match = matcher(besides(flat + detailed) if detailed else [])
    for group in detailed:  # soft or badly compressed masks, or a class
        if (pair := match(group.files[0])) and pair[1]:
            raise doubt(group)
    photos = besides(flat)
    match = matcher(photos)
    masks: dict[str, str] = {}
    for group in flat if photos else ():
        pairs = {name: pair for name in group.files if (pair := match(name))}
        # Black and white drawings are as flat as masks, but so is the rest of their set.
        partners = [photo for photo, _ in pairs.values()] or photos
        named = expected and group.sign in ("masks", "file")
        if not named and median(details(partners)) < 2 * median(details(group.files)) + 0.02:
            unsure = group.sign == "masks" and any(agrees for _, agrees in pairs.values())
        elif group.sign == "twin":
            unsure = len(pairs) > max(len(group.files) / 2, 2)
        elif pairs or named or group.sign == "masks":
            masks |= {name: pairs[name][0] if name in pairs else "" for name in group.files}
            continue
        else:
            unsure = group.sign == "folder"
        if unsure:
            raise doubt(group)
    return masks


def credible(pairs: dict[str, str]) -> dict[str, str]:
    """Return these annotations with their photos, but with "" for a namesake in another class or split.

    If `crack/1.png` is lost, its mask must not go to `good/1.png`.
    """
    own = cache(lambda folder: {*words(nfc(folder))} - MASKS - PHOTOS)
    kept: dict[str, str] = {}
    for folder, files in by_folder(pairs).items():
        fitting = {
            name for name in files if pairs[name] and own(folder) <= own(pairs[name].rpartition("/")[0])
        }
        kept |= {name: pairs[name] if name in fitting or not fitting else "" for name in files}
    return kept


def labelme(tree: Tree, photos: list[str], others: list[str]) -> dict[str, str]:
    """Return each LabelMe file among the `others`, with its photo. Only the first is checked."""
    files = {name[:-5]: name for name in others if suffix_of(name) == "json"}
    found = (
        {files[stem]: name for name in photos if (stem := name.rpartition(".")[0]) in files} if files else {}
    )
    with suppress(UserError, OSError):
        if found:
            outlines(tree.read(next(iter(found))))
            return found
    return {}
