"""Times each pass of a recipe on every candidate tile, or on many more, to guide `kernels/tiles.py`."""

import argparse
import itertools
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch

from bench import workload
from ganforge.base.limits import cpu_count
from ganforge.config import recipe
from ganforge.kernels import race, tma
from ganforge.kernels.launch import Chip, cdiv, chip_of
from ganforge.kernels.shapes import Pass, Tile
from ganforge.kernels.tiles import candidates, product
from ganforge.runtime.plan import kernels_obstacle

DEVICE = torch.device("cuda", 0)
SHAPES = [  # m, n, k, warps, stages
    (256, 128, 64, 8, 4), (128, 256, 64, 8, 4), (256, 64, 64, 4, 2), (256, 64, 64, 4, 4), (256, 64, 32, 4, 4),
    (128, 128, 64, 8, 3), (128, 128, 64, 8, 5), (128, 128, 64, 4, 3), (128, 128, 128, 8, 3),
    (128, 64, 64, 4, 3), (128, 64, 64, 4, 4), (128, 64, 128, 4, 4), (64, 128, 64, 4, 4), (64, 128, 128, 4, 4),
    (64, 128, 128, 8, 4), (64, 64, 64, 4, 3), (64, 64, 128, 4, 3),
]  # fmt: skip


def variants(job: Pass, chip: Chip) -> list[Tile]:
    tiles = candidates(job, chip)
    first, (m, n, k) = tiles[0], product(job)
    if first.kernel == "head":
        tiles += [replace(first, k=size, warps=warps) for size in (2048, 8192) for warps in (4, 8)]
    elif first.kernel == "thin" and job.kind == "weight":
        sizes = itertools.product((32, 64, 128), (2, 4, 8))
        tiles += [replace(first, k=size, splits=chip.processors * waves) for size, waves in sizes]
    elif first.kernel == "thin":
        tiles += [replace(first, m=size, warps=warps) for size in (32, 64, 128, 256) for warps in (4, 8)]
    else:
        for shape in SHAPES:
            tile = Tile("gather", *shape)
            if tile.m > max(m, 64) or tile.n > max(n, 64) or tile.k > max(k, 64):
                continue
            if job.kind == "weight":
                count = cdiv(m, tile.m) * cdiv(n, tile.n)
                tiles += [replace(tile, splits=max(1, chip.processors * waves // count)) for waves in (1, 2)]
            else:
                tiles += [tile, replace(tile, swap=True)]
        tiles += [
            replace(tile, kernel="tma") for tile in tiles if chip.capability == 90 and tma.fits(job, tile)
        ]
    return list(dict.fromkeys(tiles))


def build(entries: list[tuple[Pass, Tile | None]]) -> None:
    race.precompile(entries, DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="dcgan-2015", choices=recipe.built_in())
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("reports/tiles.json"))
    options = parser.parse_args()
    if why_not := kernels_obstacle(DEVICE, "bf16"):
        print(f"There are no tiles to time: {why_not}")
        return
    settings = workload.of_recipe(options.recipe, batch=options.batch, size=options.size)
    jobs = race.passes_of(workload.task(settings, DEVICE, torch.bfloat16, "triton").step, DEVICE)
    tiles = {job: (variants if options.wide else candidates)(job, chip_of(DEVICE)) for job in jobs}
    entries, workers = [(job, tile) for job in jobs for tile in (None, *tiles[job])], min(16, cpu_count())
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        list(pool.map(build, [entries[start : start + 4] for start in range(0, len(entries), 4)]))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report: dict[str, dict[str, object]] = {}
    for job in jobs:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            times, faults = race.measure(job, tiles[job], DEVICE)
        ranked = {
            str(tile or "cuDNN"): round(times[tile], 2) for tile in sorted(times, key=times.__getitem__)
        }
        report[str(job)] = {"microseconds": ranked, "first_choice": str(tiles[job][0]), "faults": faults}
        options.out.write_text(json.dumps(report, indent=1))
        best, microseconds = next(iter(ranked.items()))
        print(
            f"{job}: cuDNN {times[None]:.1f} us; {best} {microseconds:.1f} us",
            *faults,
            sep="\n  ",
            flush=True,
        )
    if any(each["faults"] for each in report.values()):
        sys.exit("some tiles are unsound")


if __name__ == "__main__":
    main()
