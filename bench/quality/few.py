"""Makes a set with few marked defects out of one with many.

    python -m bench.quality.few DATA OUT --photos 10 [--clean-parts]

OUT gets DATA's test split, its good training photos, and so many of its marked ones, drawn by a fixed seed.
`--clean-parts` cuts further good photos out of the marked ones that were not drawn.
"""

import argparse
import random
import shutil
from pathlib import Path

import numpy as np
from scipy import ndimage

from ganforge.base.files import create
from ganforge.base.pixels import png
from ganforge.config.data import DataSettings
from ganforge.data.images.defects import union
from ganforge.data.sources import open_source
from ganforge.data.sources.views import photo_of

PART, CLEARANCE = 96, 8  # pixels: the side of a clean part, and its least distance from a defect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--photos", type=int, required=True)
    parser.add_argument("--clean-parts", action="store_true")
    args = parser.parse_args()
    source = open_source(args.data, settings := DataSettings(task="paint"), (), print)
    marked = [name for name in source.names if source.defects[name]]
    random.Random(0).shuffle(marked)
    shutil.copytree(args.data, args.out)
    for number, name in enumerate(marked[args.photos :]):
        for file in (name, *source.masks[name]):
            (args.out / file).unlink()
        if args.clean_parts:
            photo = photo_of(source, name, settings, 3)
            near = ndimage.maximum_filter(union(source.defects[name], *photo.shape[:2]), PART + 2 * CLEARANCE)
            if len(corners := np.argwhere(near[PART // 2 : -PART // 2, PART // 2 : -PART // 2] == 0)):
                top, left = corners[len(corners) // 2]
                create(
                    args.out / f"train/good/{number}.png", png(photo[top : top + PART, left : left + PART])
                )


if __name__ == "__main__":
    main()
