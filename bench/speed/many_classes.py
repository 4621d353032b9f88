"""Writes a synthetic `.gnt` set of 3,755 classes, and times the `glyphs` step on it against 15 of them.

Each file is a "writer": one of the fonts, with a slant and a turn of its own that vary a little by character.
"""

import argparse
import statistics
import struct
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from bench import workload
from ganforge.data.loaders.dataset import open_dataset
from ganforge.runtime.plan import choose_device
from ganforge.tasks.task import TrainingData
from ganforge.training.stepper import Stepper

# GB 2312's first level: 3,755 characters, from B0 A1 to D7 F9.
CODES = [bytes([row, cell]) for row in range(0xB0, 0xD8) for cell in range(0xA1, 0xFF)][:3755]
FEW, ROUNDS, STEPS = 15, 15, 10


def write_set(folder: Path, fonts: list[Path], writers: int) -> None:
    folder.mkdir(parents=True)
    for writer in range(writers):
        font, rng = ImageFont.truetype(fonts[writer % len(fonts)], 64), np.random.default_rng(writer)
        hand = rng.normal(0, 0.08, (2, 2))
        with (folder / f"{writer:03d}.gnt").open("wb") as file:
            for code in CODES:
                ImageDraw.Draw(ink := Image.new("L", (112, 112))).text(
                    (56, 56), code.decode("gbk"), 255, font, "mm"
                )
                warp = np.eye(2) + hand + rng.normal(0, 0.02, (2, 2))
                terms = np.column_stack([warp, 56 - warp @ [56, 56]]).ravel().tolist()
                ink = ink.transform(ink.size, Image.Transform.AFFINE, terms, Image.Resampling.BILINEAR)
                pixels = (glyph := ImageOps.invert(ink.crop(ink.getbbox()))).tobytes()
                file.write(struct.pack("<I2sHH", 10 + len(pixels), code, *glyph.size) + pixels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="written unless it exists")
    parser.add_argument("--fonts", type=Path, nargs="+", required=True)
    parser.add_argument("--writers", type=int, default=6)
    options, device = parser.parse_args(), choose_device(None)
    if not options.folder.exists():
        write_set(options.folder, options.fonts, options.writers)
    every = workload.of_recipe("glyphs", device.type)
    few = every.updated({"classes": [code.decode("gbk") for code in CODES[:FEW]]})
    with ExitStack() as stack:
        steppers = []
        for config in (few, every):
            data = stack.enter_context(
                closing(open_dataset(options.folder, config, device=device, say=print))
            )
            steppers.append(
                Stepper(config, TrainingData(data.batches(config.batch, 0), data.counts), say=print)
            )

        def seconds(stepper: Stepper) -> float:
            began = time.perf_counter()
            for _ in range(STEPS):
                stepper.step()
            stepper.metrics()
            return (time.perf_counter() - began) / STEPS

        times = torch.tensor([list(map(seconds, steppers)) for _ in range(1 + ROUNDS)])[1:]
    (small, large), ratios = (1000 * times.median(0).values).tolist(), (times[:, 1] / times[:, 0]).tolist()
    print(f"{FEW} classes: {small:.1f} ms a step; {len(CODES):,}: {large:.1f} ms")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
