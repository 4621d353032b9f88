"""The images that a paired task keeps out of training, to choose its best checkpoint on."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ganforge.data.pictures import Look, decode, window
from ganforge.data.selection import lot
from ganforge.data.sources import Source, digest
from ganforge.errors import UserError

MOST = 64


def held_out(source: Source, look: Look, share: float) -> tuple[Source, dict[str, np.ndarray]]:
    """The rest of `source`, and the usable pictures whose names draw the lowest lots."""
    held, count, skipped = dict[str, np.ndarray](), min(math.ceil(share * len(source.names)), MOST), {}
    for name in sorted(source.names, key=lot):
        with suppress(OSError):  # an unusable image stays, and is reported with the others
            try:
                held[name] = window(
                    decode(source.read(name), look, name in source.maybe_masks)[0], look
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
