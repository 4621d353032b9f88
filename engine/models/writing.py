"""`write`: text as a picture, from a model whose classes are characters."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_image, pixels_of
from ganforge.base.terminal import listed
from ganforge.export.latents import latents
from ganforge.models.generator import GRID_PIXELS, Model, check_draw

JITTER = 0.3  # radians from the handwriting's latent, for a character's second and later appearances
# Training enlarges every mark to fill its cell. These go back to a third of it: (down, across), in thirds.
MARKS = dict.fromkeys(",.\u3001\u3002\uff0c\uff0e", (2, 0))  # commas and full stops
MARKS |= dict.fromkeys("'\"\u2018\u2019\u201c\u201d", (0, 1))  # quotation marks


def _cells(text: str, classes: tuple[str, ...]) -> list[list[str]]:
    """Return each line's classes and spaces. A word that is a class's whole name is one cell."""
    known = set(classes)
    lengths = {len(name) for name in classes} - {1}

    def class_of(character: str) -> str:
        """Return the plain form if only that is a class, as of a full-width comma, and "" if invisible."""
        if unicodedata.category(character) == "Cf":
            return ""
        plain = unicodedata.normalize("NFKC", character)
        return plain if character not in known and plain in known else character

    def cells(word: str) -> list[str]:
        if word in known:
            return [word]
        characters = list(filter(None, map(class_of, word)))
        if (word := "".join(characters)) in known:
            return [word]
        parts = (word[start : start + length] for length in lengths for start in range(len(word)))
        if part := next((part for part in parts if len(part) > 1 and part in known), None):
            raise UserError(
                f"{word[:40]!r} is not a class, but holds the class {part!r}; put spaces between the classes"
            )
        return characters

    lines = [
        [cell for word in re.findall(r"\s|\S+", line) for cell in cells(word)]
        for line in unicodedata.normalize("NFC", text).strip("\r\n").splitlines()
    ]
    used = list(dict.fromkeys(each for line in lines for each in line if not each.isspace()))
    if not used:
        raise UserError("the text has no characters to write")
    if unknown := [each for each in used if each not in known]:
        raise UserError(
            f"the model cannot write {listed(map(repr, unknown), 20)}: it has no such class among "
            f"its {len(classes):,}. Change the text, or train on data with a class for each character"
        )
    return lines


def page(model: Model, text: str, seed: int = 0, truncation: float = 1.0) -> np.ndarray:
    """Return uint8 [H, W, C], with a cell for each character. The seed's first latent is the handwriting."""
    check_draw(1, seed, truncation)
    if not model.classes:
        raise UserError("this model has no classes; train one on a folder a character, with --recipe glyphs")
    lines = _cells(text, model.classes)
    width, height = model.size
    columns = max(map(len, lines))
    if len(lines) * columns * width * height > GRID_PIXELS:
        raise UserError(
            f"{len(lines):,} x {columns:,} characters are too many for one picture; split the text"
        )
    places = [(y, x) for y, line in enumerate(lines) for x, each in enumerate(line) if not each.isspace()]
    label_of = {name: label for label, name in enumerate(model.classes)}
    labels = np.array([label_of[lines[y][x]] for y, x in places])
    appearances = defaultdict[int, Iterator[int]](itertools.count)
    repeats = [next(appearances[label]) for label in labels.tolist()]
    noise = latents(seed, range(max(repeats) + 1), model.latent)
    noise[1:] = np.cos(JITTER) * noise[0] + np.sin(JITTER) * noise[1:]
    glyphs = np.concatenate(list(model.render(truncation * noise[repeats], labels)))
    cells = np.empty((len(lines), height, columns, width, model.channels), np.uint8)
    cells[:] = np.median(glyphs[:, 0], (0, 1))  # the paper, from along their top edges
    for (y, x), glyph in zip(places, glyphs, strict=True):
        cell = cells[y, :, x]
        if place := MARKS.get(lines[y][x]):
            h, w = height // 3, width // 3
            cell = cell[place[0] * h :][:h, place[1] * w :][:, :w]
            glyph = pixels_of(as_image(glyph).resize((w, h)))
        cell[:] = glyph
    return cells.reshape(len(lines) * height, columns * width, -1)
