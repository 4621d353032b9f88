"""Makes a paired set from any photos: each one's outlines as the input, and the photo as the target."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter

from ganforge.data.sources import PICTURES, suffix_of
from ganforge.data.sources.selection import lot

BLUR, LEAST, TEST_SHARE = 1.0, 9.0, 0.1  # pixels; levels a pixel across an edge; of the photos


def outlines(photo: Image.Image) -> Image.Image:
    """Black on white, where the slope of the brightness peaks along a row or a column."""
    levels = np.asarray(photo.convert("L").filter(ImageFilter.GaussianBlur(BLUR)), np.float32)
    down, across = np.abs(np.gradient(levels))
    slope = torch.from_numpy(np.hypot(down, across))[None]
    tall, wide = (
        F.max_pool2d(slope, size, 1, (size[0] // 2, size[1] // 2)) == slope for size in ((3, 1), (1, 3))
    )
    edge = torch.where(torch.from_numpy(down > across), tall, wide) & (slope > LEAST)
    return Image.fromarray(~edge[0].numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    for path in (path for path in options.photos.rglob("*") if suffix_of(path.name) in PICTURES):
        name, photo = path.relative_to(options.photos), Image.open(path).convert("RGB")
        split = options.out / ("test" if lot(name.as_posix()) > 1 - TEST_SHARE else "train")
        for role, image in (("input", outlines(photo)), ("target", photo)):
            (folder := split / role / name.parent).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{name.stem}.png", compress_level=1)


if __name__ == "__main__":
    main()
