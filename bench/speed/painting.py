"""Times `paint` from an ONNX file on photos of several sizes, with reading and writing.

    python -m bench.speed.painting MODEL.onnx PHOTO

PHOTO is tiled to each size and saved as JPEG. Every painted image comes from a file of its own.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import ganforge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photo")
    args = parser.parse_args()
    pixels = np.asarray(Image.open(args.photo).convert("RGB"))
    for side, count in ((1000, 1), (1000, 30), (1000, 300), (4000, 8)):
        tiled = np.pad(pixels, ((0, side), (0, side), (0, 0)), "wrap")[:side, :side]
        with tempfile.TemporaryDirectory() as scratch:
            (photos := Path(scratch, "good")).mkdir()
            for number in range(count):
                Image.fromarray(tiled).save(photos / f"{number}.jpg", quality=92)
            paint, began = ganforge.paint, time.perf_counter()
            paint(args.model, photos, Path(scratch, "out"), count=count, device="cpu")
            seconds = (time.perf_counter() - began) / count
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{count:>4} of {side}x{side}: {seconds:.3f} s each, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
