"""What a paired task reads as an input and its target: two folders, the halves of an image, or one photo."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.pixels import luma
from ganforge.base.terminal import listed
from ganforge.config.data import DataSettings
from ganforge.data.images.decode import (
    SIDE_BY_SIDE,
    Half,
    ImageSpec,
    Pair,
    Raw,
    continuous,
    decode,
    has_colour,
    viewed,
)
from ganforge.data.sources.selection import nfc, spread
from ganforge.data.sources.source import Source
from ganforge.data.sources.words import split_name

ROLES = dict.fromkeys(("input", "inputs", "gray", "grey"), "input")
ROLES |= dict.fromkeys(("target", "targets", "resized", "color", "colour"), "target")
LETTERS = {"a": "input", "b": "target"}  # as in trainA, whose files may end in _A
SAMPLE = 48
# A toned print has one hue, whose strength follows its brightness to within a level or two.
ONE_HUE, OFF_TONE = 0.98, 2.0


def _role(name: str, roles: dict[str, str], exact: bool) -> tuple[str, str]:
    """Return the role of the file's innermost folder that has one, and the rest of its path less suffix."""
    *folders, stem = nfc(name).rpartition(".")[0].split("/")
    for depth, folder in reversed(list(enumerate(folders))):
        split, rest = ("", (folder.lower(),)) if exact else split_name(folder)
        if role := roles.get(" ".join(rest)):
            stem = re.sub("_[AB]$", "", stem) if roles is LETTERS else stem
            return role, "/".join(filter(None, [*folders[:depth], split, *folders[depth + 1 :], stem]))
    return "", name


def targets(source: Source, names: list[str], settings: DataSettings) -> list[str]:
    """Return the usable targets if there are folders of inputs and targets, and otherwise all the names."""
    exact = settings.layout == "legacy"
    for roles in (ROLES, LETTERS) if settings.reads == "pairs" and not exact else (ROLES,):
        inputs, outputs, others = (defaultdict[str, list[str]](list) for _ in range(3))
        by_role = {"input": inputs, "target": outputs, "": others}
        for name in names:
            role, stem = _role(name, roles, exact)
            by_role[role][stem].append(name)
        if inputs and outputs and (roles is ROLES or settings.pairs == "auto"):
            break
    else:
        return names
    source.paired_by_folder = not exact
    alone = dict.fromkeys(others, "in neither the inputs' folder nor the targets'")
    for stem in inputs | outputs:
        if len(outputs[stem]) == len(inputs[stem]) == 1:
            source.partners[outputs[stem][0]] = inputs[stem][0]
        else:
            why = "several files share its stem" if outputs[stem] and inputs[stem] else "it has no partner"
            source.skipped |= dict.fromkeys(inputs[stem], why)
            alone |= dict.fromkeys(outputs[stem], why)
    if settings.reads == "colours" and alone:
        source.notes.append(f"Used without a partner, since colour is enough: {listed(alone)}")
    else:
        source.skipped |= alone
    used = source.partners.keys() | (alone.keys() - source.skipped.keys())
    if not (kept := [name for name in names if name in used]):
        raise source.nothing_usable({})
    return kept


def with_masks(source: Source, photos: list[str], masks: dict[str, str], settings: DataSettings) -> list[str]:
    """Return the targets if photos and their masks are the pairs. Only `pairs` says which comes first."""
    asked = settings.pairs in ("photo-mask", "mask-photo")
    if masks and settings.pairs == "auto":
        raise UserError(
            f"{source.title} holds photos and masks, such as {next(iter(masks))}. Set pairs=mask-photo to "
            "draw a photo from its mask, or pairs=photo-mask for the reverse."
        )
    if not asked:
        return photos
    own = defaultdict(list)
    for mask, photo in masks.items():
        own[photo].append(mask)
    for photo in photos:
        if len(own[photo]) != 1:
            source.skipped[photo] = f"it has {len(own[photo])} masks, and a pair takes one"
        elif settings.pairs == "mask-photo":
            source.partners[photo] = own[photo][0]
        else:
            source.partners[own[photo][0]] = photo
    if not source.partners:
        raise source.nothing_usable({})
    return sorted(source.partners, key=nfc)


def _refuse_twins(names: Iterable[str]) -> None:
    """Refuse two folders with the same stems, since nothing says which holds the inputs."""
    stems = defaultdict(set)
    seen: dict[object, str] = {}
    for name in names:
        folder, _, file = name.rpartition("/")
        stems[folder].add(file.rpartition(".")[0])
    for folder, each in stems.items():
        splits = frozenset(split_name(part).split for part in folder.split("/"))
        if (twin := seen.setdefault((frozenset(each), splits), folder)) != folder:
            raise UserError(
                f"{twin!r} and {folder!r} hold the same names. If they are inputs and targets, call them "
                "input and target. If each image holds both, set pairs=left-right."
            )


def _refuse_whole_pictures(source: Source, settings: DataSettings) -> None:
    """Refuse wide photos that show no seam, and so are not pairs."""
    spec = ImageSpec((1, 1), 3, "patch", "smooth", settings.background, settings.white_level)

    def seamless(raw: Raw) -> bool | None:
        image = viewed(raw, spec, False)[0]
        return continuous(image) if image.width >= SIDE_BY_SIDE * image.height else None

    judged = source.usable(spread(source.names, SAMPLE // 4), seamless)
    votes = {name: vote for name, vote in judged.items() if vote is not None}
    if 2 * sum(votes.values()) > len(votes):
        raise UserError(
            f"{max(votes, key=votes.__getitem__)} and others show no seam between an input and a target. If "
            "each holds both, set pairs=left-right; or put the images in input/ and target/."
        )


def _thumbnails(source: Source, settings: DataSettings) -> np.ndarray:
    spec = ImageSpec((32, 16), 3, "stretch", "nearest", settings.background, settings.white_level)
    found = source.usable(spread(source.names, SAMPLE), lambda raw: decode(raw, spec)[0])
    return np.array([*found.values()]).reshape(-1, *spec.shape)


def _toned(pictures: np.ndarray) -> bool:
    """Tell whether the pictures are all grey, or prints of one tone such as sepia."""
    pixels = pictures.reshape(len(pictures), -1, 3).astype(float)
    brightness = luma(pixels)[..., None]
    chroma = pixels - brightness
    powers = (brightness / 255) ** np.arange(4)
    off_tone = np.sqrt(np.mean((chroma - powers @ (np.linalg.pinv(powers) @ chroma)) ** 2))
    one_hue = np.linalg.norm(chroma.sum((0, 1))) > ONE_HUE * np.linalg.norm(chroma, axis=2).sum()
    return not any(map(has_colour, pictures)) or (one_hue and off_tone < OFF_TONE)


def prepare(source: Source, settings: DataSettings) -> None:
    """Make `source.read` give what the task trains on. A colouriser makes its own inputs."""
    read, partners = source.read, source.partners
    asked = settings.pairs in ("left-right", "right-left") and not source.paired_by_folder
    right = settings.pairs != "right-left"  # the target's half
    if settings.reads == "pairs" and partners:
        source.read = lambda name: Pair(read(name), read(partners[name]))
        source.whole = False
        return
    if settings.reads == "pairs":
        if not asked and settings.layout != "legacy":
            _refuse_twins(source.names)
            _refuse_whole_pictures(source, settings)
        source.read = lambda name: Pair(
            Half(whole := read(name), right, asked), Half(whole, not right, asked)
        )
    else:
        if not len(pictures := _thumbnails(source, settings)):
            return
        if _toned(pictures):
            raise UserError(
                "The photos have no colour to learn: they are grey, or of one tone such as sepia. Train on "
                "colour photos of similar subjects, and then give these to `ganforge colorize`."
            )
        sides = [any(map(has_colour, half)) for half in (pictures[:, :, :15], pictures[:, :, 17:])]
        if not asked and (sum(sides) != 1 or len(pictures) == 1):
            return
        right = right if asked else sides[1]
        source.read = lambda name: Half(read(name), right, True)
    source.whole = False
    source.input_half = "left" if right else "right"
    source.notes.append(f"Each image is a pair, with its input on the {source.input_half} (see pairs)")
