"""The photos that `paint` is given, with the defects that they already have, which stay in the labels."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings, Say
from ganforge.data.images import deep
from ganforge.data.images.decode import damage_refused, open_image
from ganforge.data.sources import Source, inputs, open_source
from ganforge.data.sources.views import photo_of
from ganforge.data.sources.words import MASKS, PHOTOS, PICTURES, made_of, suffix_of, words


class Surface(NamedTuple):
    source: Source
    name: str

    def pixels(self, settings: DataSettings) -> np.ndarray:
        """Return the photo at its own size, and in grey or with alpha if it is stored so."""
        with damage_refused():
            header = open_image(self.source.read(self.name))
        grey = header.mode in ("1", "L") or deep.is_grey(header)
        channels = 4 if header.has_transparency_data else 1 if grey else 3
        return photo_of(self.source, self.name, settings, channels)


def _listing(folder: Path) -> tuple[Counter[str], bool, bool]:
    """Return a folder's stems, whether it has an entry such as masks/, and whether any such as a_mask.png."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    stems = [os.path.splitext(name)[0] for name in names]
    worded = [stem for stem in stems if not MASKS.isdisjoint(words(stem))]
    return Counter(stems), any(made_of(stem, MASKS | {"coco"}) for stem in worded), bool(worded)


def surfaces(paths: list[Path], settings: DataSettings, out: Path, say: Say) -> list[Surface]:
    """Return the photos of these files and folders. Of a part of a set, such as images/, the set is read."""
    listing, found = cache(_listing), list[Surface]()
    whole_set = cache(lambda root: open_source(root, replace(settings, split="all"), (out,), say))

    def source_of(path: Path) -> Source:
        real = Path(os.path.abspath(path))
        folder, single = real.parent if path.is_file() else real, suffix_of(path.name) in PICTURES
        above = (each for each in (folder, folder.parent) if made_of(each.name, PHOTOS))
        root = next((each.parent for each in above if listing(each.parent)[1]), None)
        if root or (single and listing(folder)[2]):
            whole, inside = whole_set(root := root or folder), real.relative_to(root).as_posix()
            names = [inside] if single else [name for name in whole.names if name.startswith(inside + "/")]
            skipped = {n: why for n, why in whole.skipped.items() if f"{n}/".startswith(inside + "/")}
            usable = [name for name in names if name in whole.defects]
            return replace(whole, names=usable, skipped=skipped, notes=[])
        if single and listing(folder)[0][real.stem] == 1:  # opening each would list their folder every time
            return Source(
                str(folder), [real.name], [""], lambda _: inputs.read(real), defects={real.name: []}
            )
        return open_source(path, settings, (out,), say)

    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist; expected a photo or a folder of photos")
        if path.resolve() == out.resolve():
            raise UserError(f"--out is the input folder {path}; choose another")
        if not (source := source_of(path)).names:
            raise replace(source, title=str(path)).nothing_usable({})
        if held := sum(source.left_out[split] for split in ("val", "test")):
            say(f"Held-out photos of {path}, which are not painted: {held:,}")
        for line in source.remarks([], {}, 5):
            say(line)
        found += [Surface(source, name) for name in source.names]
    return found


def shared_out(
    photos: list[Surface], count: int, settings: DataSettings
) -> Iterator[tuple[int, Surface, np.ndarray]]:
    """Yield each of `count` numbers with a photo. One that proves damaged leaves its share to a neighbour."""
    index, usable, skipped = 0, None, dict[Path, str]()
    for number, photo in enumerate(photos, 1):
        end = -(-number * count // len(photos))
        try:
            usable = (photo, photo.pixels(settings)) if index < end else usable
        except UserError as error:
            skipped[Path(photo.source.title, photo.name)] = str(error)
            end = count if number == len(photos) else index
        while usable and index < end:
            yield index, *usable
            index += 1
    inputs.report((), index, skipped)
