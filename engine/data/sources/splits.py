"""The split and the class of each folder, from its name and from the folders beside and below it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed
from ganforge.data.sources.selection import class_name
from ganforge.data.sources.words import ASIDE, FILLERS, SPLITS, Ambiguous, made_of, split_name

type Node = dict[str, Node]  # a folder's subfolders; the key "" says that it holds images itself
OTHER = "other"  # the split of what lies beside `train` and names none, which only split=all uses
NUMBERED = re.compile(rf"(?:.*/)?({'|'.join(SPLITS)})[-_ ]?\d+\.\w+", re.IGNORECASE)  # such as test_12.png


class Place(NamedTuple):
    split: str
    label: str  # "" for none


def places(folders: Iterable[str], layout: str, classless: bool) -> dict[str, Place]:
    """Return each folder's place, reading its path as wrapping folders, a split and a class, all optional.

    In `classless` data no class can be mistaken for a split, and all that is not held out is for training.
    """
    root: Node = {}
    for folder in folders:
        node = root
        for part in (*filter(None, folder.split("/")), ""):
            node = node.setdefault(part, {})
    if layout == "classes":
        found = [(folder, "train", tuple(filter(None, folder.split("/")))) for folder in folders]
    else:
        found = list(_walk(root, Step(), careful=layout == "auto" and not classless))
    paths = [rest for _, split, rest in found if rest or split == "train"]
    depth = 0
    while paths and all(len(rest) > depth + 1 and rest[depth] == paths[0][depth] for rest in paths):
        depth += 1
    at = -1 if layout == "inner-classes" else depth
    return {
        folder: Place(
            "train" if classless and split == OTHER else split, class_name(rest[at]) if rest else ""
        )
        for folder, split, rest in found
    }


class Step(NamedTuple):
    """How far a walk down the folders has come."""

    path: tuple[str, ...] = ()
    split: str = "train"
    rest: tuple[str, ...] = ()  # the folders that may be a class
    forked: bool = False  # until then, all folders may be wrappers, and a wrong guess spoils every class
    locked: bool = False  # inside a split, a class may have any name


def _walk(node: Node, at: Step, careful: bool) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yield each folder of images, its split and the rest of its path. A `careful` walk refuses a doubt."""
    inner = {name: child for name, child in node.items() if name}
    if at.locked and _divided(inner) and all(split_name(n).split and not split_name(n).rest for n in inner):
        raise UserError(
            f"The split {'/'.join(at.path)} is itself divided into {listed(inner)}. Give it as DATA."
        )
    splits = {} if at.locked else _splits(inner, careful and not at.forked)
    beside = OTHER if "train" in splits.values() else at.split
    if "" in node:
        yield "/".join(at.path), beside, at.rest
    spellings = {split_name(name) for name in splits}
    several = len(spellings) > len({split for split, _ in spellings})  # some split has more than one folder
    above = at.rest if at.forked else ()
    for name, child in inner.items():
        own = splits.get(name, beside)
        alone = len(inner) - len(splits) == 1
        repeats = (name,) == at.path[-1:] or split_name(name) == (at.split, ())
        if name in splits and several and split_name(name).rest and (own, ()) not in spellings:
            rest = (*above, "_".join(_spelt(name)))  # trainA names a class; train_extra beside train does not
        elif name in splits or own == OTHER != at.split or (alone and (repeats or made_of(name, FILLERS))):
            rest = above
        else:
            rest = (*(above if splits else at.rest), name)
        locked = at.locked or (len(inner) > 1 and (name in splits or own == OTHER))
        yield from _walk(
            child, Step((*at.path, name), own, rest, at.forked or len(inner) > 1, locked), careful
        )


def _spelt(name: str) -> list[str]:
    """Return the other words of a split's name, in the case that they have there."""
    return [name[name.lower().rfind(word) :][: len(word)] for word in split_name(name).rest]


def _unwrapped(name: str, node: Node) -> Node:
    """Return the folder's contents, past any folders that only wrap them."""
    while len(node) == 1:
        [(only, child)] = node.items()
        if not (only == name or made_of(only, FILLERS) or split_name(only) == (split_name(name).split, ())):
            break
        name, node = only, child
    return node


def _below(name: str, node: Node) -> frozenset[str]:
    """Return the subfolders that could be classes."""
    return frozenset(_unwrapped(name, node)) - {""}


def _refuse_twins(inner: Node) -> None:
    """Refuse would-be classes that hold the same subfolders, directly or in a training split of their own."""
    below = {}
    for name, child in inner.items():
        if _divided(node := _unwrapped(name, child)):
            trains = (_below(each, node[each]) for each in node if split_name(each).split == "train")
            below[name] = frozenset().union(*trains)
        else:
            below[name] = frozenset(node) - {""}
    twins = Counter(each for each in below.values() if len(each) > 1)
    few = combinations(twins, 2) if len(inner) <= 8 else ()  # a small split may lack some classes
    shared = [each for each, count in twins.items() if count > 1] + [a for a, b in few if a < b or b < a]
    if shared:
        raise Ambiguous(
            f"The folders {listed(name for name in inner if below[name] & shared[0])} hold the same "
            f"subfolders ({listed(sorted(shared[0]), 3)}), so they may be splits or separate sets.",
            "give one as DATA, or use them all with layout=inner-classes",
        )


def _divided(names: Collection[str]) -> bool:
    """Tell whether two of the names differ only in their split."""
    named = {each for each in map(split_name, names) if each.split}
    return len(named) > len({rest for _, rest in named})


def _splits(inner: Node, careful: bool) -> dict[str, str]:
    """Return those of some sibling folders that are splits. A class may be called `train` or `test_tube`."""
    named = {name: each for name in inner if (each := split_name(name)).split}
    if not (named or careful):
        return {}
    every = {name: each.split for name, each in named.items()}
    trains = [name for name in named if every[name] == "train"]
    others = [name for name in inner if name not in named and not made_of(name, ASIDE)]
    below = {name: _below(name, child) for name, child in inner.items()}

    def shares(name: str, siblings: Iterable[str]) -> bool:
        return any(below[name] & below[sibling] for sibling in siblings if sibling != name)

    def doubt(names: Iterable[str], what: str = "splits") -> None:
        if careful:
            cure = "give the folder to train on as DATA, or leave the others out with exclude"
            raise Ambiguous(f"Among the folders {listed(inner)}: {listed(names)} may be {what}.", cure)

    if len(named) < len(inner) and all(map(_divided, inner.values())):
        return {}  # each class has splits of its own
    held = [name for name in named if name not in trains]
    if mirrors := [
        name for name in held if below[name] & (inner.keys() - {name}) and not shares(name, trains)
    ]:
        return {name: every[name] for name in mirrors}  # test/cat and test/dog, beside cat and dog
    if _divided(named) or (not others and any(shares(name, trains) for name in held)):
        if any(not below[name] for name in others) and not any(below[name] for name in named):
            doubt(named)
        return every
    if plain := [name for name in held if not named[name].rest]:
        rest = [name for name in (*others, *named) if name not in plain]
        if rest and not any(shares(name, rest) for name in plain):
            doubt(plain, "held out")
        return {name: every[name] for name in plain}
    if len(named) == 1 and not others and (len(inner) == 1 or below[next(iter(named))]):
        return {name: each.split for name, each in named.items() if not each.rest}
    if len({*every.values()}) > 1 and not others:
        doubt(named)
        return every
    nested = [name for name in inner if below[name]]
    if len(nested) == 1 and nested[0] in trains and len(below[nested[0]]) > 1:
        doubt(nested, "the training split")
    if careful:
        _refuse_twins(inner)
    return {}


def numbered(names: list[str]) -> dict[str, str]:
    """Return each image's split, if all have names such as `train_12.png` and `test_3.png`."""
    found = {}
    for name in names:
        if not (match := NUMBERED.fullmatch(name)):
            return {}
        found[name] = SPLITS[match[1].lower()]
    return found
