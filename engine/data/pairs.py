"""What a paired task reads as an input and its target: two folders, the halves of an image, or one photo."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from ganforge.data.pictures import Half, Look, Pair, Raw, decode, has_colour
from ganforge.data.selection import SPLITS, nfc
from ganforge.data.settings import DataSettings
from ganforge.errors import UserError
from ganforge.pictures import LUMA

ROLES = dict.fromkeys(("input", "inputs", "gray", "grey"), "input")
ROLES |= dict.fromkeys(("target", "targets", "resized", "color", "colour"), "target")
SAMPLE = 48
# A toned print has one hue, whose strength follows its brightness to within a level or two.
ONE_HUE, OFF_TONE = 0.98, 2.0


def _role(name: str) -> tuple[str, str]:
    """That of the file's innermost folder which has one, and the rest of its path, with no suffix."""
    *folders, stem = nfc(name).rpartition(".")[0].split("/")
    for depth in reversed(range(len(folders))):
        if role := ROLES.get(folders[depth].lower()):
            return role, "/".join([*folders[:depth], *folders[depth + 1 :], stem])
    return "", name


def matched(names: Iterable[str]) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """Each target's input, the inputs that are left over, and the other such files, each with why.

    All are empty unless there are folders of both roles.
    """
    found: dict[str, defaultdict[str, list[str]]] = {
        role: defaultdict(list) for role in ("input", "target", "")
    }
    for name in names:
        role, stem = _role(name)
        found[role][stem].append(name)
    inputs, targets, others = found.values()
    if not (inputs and targets):
        return {}, {}, {}
    partners = {}
    left = (dict[str, str](), dict.fromkeys(others, "in neither the inputs' folder nor the targets'"))
    for stem in inputs | targets:
        if len(targets[stem]) == len(inputs[stem]) == 1:
            partners[targets[stem][0]] = inputs[stem][0]
        else:
            why = "several files share its stem" if targets[stem] and inputs[stem] else "it has no partner"
            for reasons, files in zip(left, (inputs[stem], targets[stem]), strict=True):
                reasons |= dict.fromkeys(files, why)
    return partners, *left


def split_of(name: str) -> str:
    """There are no classes to confuse with a split, and what lies beside `test/` is for training."""
    folders = (re.split("[-_ ]", folder) for folder in name.lower().split("/")[:-1])  # such as test_color
    return next(
        (SPLITS[word] for words in folders for word in (words[0], words[-1]) if word in SPLITS), "train"
    )


def _refuse_twins(names: Iterable[str]) -> None:
    """Two folders with the same stems hold inputs and targets, but nothing says which is which."""
    stems, seen = defaultdict(set), dict[frozenset[str], str]()
    for name in names:
        folder, _, file = name.rpartition("/")
        stems[folder].add(file.rpartition(".")[0])
    for folder, each in stems.items():
        if (twin := seen.setdefault(frozenset(each), folder)) != folder and split_of(f"{twin}/") == split_of(
            f"{folder}/"
        ):
            raise UserError(
                f"{twin!r} and {folder!r} hold the same names. If they are inputs and targets, call them "
                "input and target. If each image holds both, set pairs=left-right."
            )


def _thumbnails(read: Callable[[str], Raw], names: Sequence[str], settings: DataSettings) -> np.ndarray:
    look, found = Look((32, 16), 3, "stretch", "nearest", settings.background, settings.white_level), []
    for name in names[:: -(-len(names) // SAMPLE) or 1]:
        with suppress(UserError, OSError):  # reported when the image is decoded
            found.append(decode(read(name), look)[0])
    return np.array(found).reshape(-1, *look.shape)


def _toned(pictures: np.ndarray) -> bool:
    """Whether they are all grey, or prints of one tone such as sepia."""
    pixels = pictures.reshape(len(pictures), -1, 3).astype(float)
    luma = pixels @ np.array(LUMA)[:, None]
    chroma, powers = pixels - luma, (luma / 255) ** np.arange(4)
    off_tone = np.sqrt(np.mean((chroma - powers @ (np.linalg.pinv(powers) @ chroma)) ** 2))
    one_hue = np.linalg.norm(chroma.sum((0, 1))) > ONE_HUE * np.linalg.norm(chroma, axis=2).sum()
    return not any(map(has_colour, pictures)) or (one_hue and off_tone < OFF_TONE)


def reader(
    read: Callable[[str], Raw],
    names: Sequence[str],
    partners: dict[str, str],
    settings: DataSettings,
    notes: list[str],
) -> tuple[Callable[[str], Raw], bool]:
    """`read`, made to give what the task trains on, and whether that is unchanged.

    A colouriser takes only targets, and makes their grey itself.
    """
    asked, right = settings.pairs != "auto", settings.pairs != "right-left"
    if settings.task == "translate":
        if partners:
            return lambda name: Pair(read(name), read(partners[name])), False
        if not asked:
            _refuse_twins(names)
        notes.append(
            f"Each image is a pair, with its input on the {'left' if right else 'right'} (see pairs)"
        )
        return lambda name: Pair(
            Half(whole := read(name), right, asked), Half(whole, not right, asked)
        ), False
    if not len(pictures := _thumbnails(read, names, settings)):
        return read, True
    if _toned(pictures):
        raise UserError(
            "The photos have no colour to learn: they are grey, or of one tone such as sepia. Train on "
            "colour photos of similar subjects, and then give these to `ganforge colorize`."
        )
    sides = [any(map(has_colour, half)) for half in (pictures[:, :, :15], pictures[:, :, 17:])]
    if asked or (sum(sides) == 1 and len(pictures) > 1):
        right = right if asked else sides[1]
        notes.append(
            f"Each image is a pair, with its colour on the {'right' if right else 'left'} (see pairs)"
        )
        return lambda name: Half(read(name), right, True), False
    return read, True
