"""The images that a paired task keeps out of training, to choose its best checkpoint on."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ganforge.base.errors import UserError
from ganforge.data.images.decode import ImageSpec, decode, window
from ganforge.data.sources import Source, digest
from ganforge.data.sources.selection import lot, nfc

MOST = 64


def held_out(
    source: Source, spec: ImageSpec, share: float, before: Collection[str] = ()
) -> tuple[Source, dict[str, np.ndarray]]:
    """The rest of `source`, and the usable pictures whose names draw the lowest lots.

    A resumed run keeps those that it held `before`, as far as the data still has them.
    """
    held, count, skipped = dict[str, np.ndarray](), min(math.ceil(share * len(source.names)), MOST), {}
    known = set(map(nfc, before))
    again = [name for name in source.names if source.key(name) in known]
    count = len(again) or count
    for name in sorted(again or source.names, key=lambda name: lot(source.key(name))):
        with suppress(OSError):  # an unusable image stays, and is reported with the others
            try:
                held[name] = window(
                    decode(source.read(name), spec, name in source.maybe_masks)[0], spec
                ).copy()
            except UserError as error:
                skipped[name] = str(error)
        if len(held) == count:
            break
    if not held:
        raise source.nothing_usable(skipped)
    names = [name for name in source.names if name not in held]
    if len(names) == len(skipped):
        raise UserError(
            f"{source.title} has too few usable images: some must be held out, and some trained on."
        )
    stamp = source.stamp and digest([source.stamp], held)
    return replace(source, names=names, labels=[""] * len(names), stamp=stamp), held
