"""Which launch configurations are worth trying for a pass, best guess first."""

from dataclasses import replace
from typing import Any, NamedTuple

from . import tma
from .launch import Chip, cdiv, power_of_two
from .shapes import Pass, Tile


class Shape(NamedTuple):
    """The largest form of a tile."""

    m: int
    n: int
    warps: int
    stages: int
    resident: int = 1  # programs that a processor holds at once


PAIRED = Shape(128, 128, 4, 3, resident=2)  # 96 KB each, so one's tail overlaps the other's products
TALL = Shape(256, 128, 8, 4)  # a quarter fewer bytes for each product


def _fit(size: int, most: int) -> int:
    return max(16, min(most, power_of_two(size)))  # a dot needs 16


def product(job: Pass) -> tuple[int, int, int]:
    """Rows (of one phase of one group), columns, and the length that a tile's k cuts up."""
    g, (_, rows, columns) = job.g, job.grid
    pixels = job.batch // job.groups * rows * columns
    return {"down": (pixels, g.K, g.C), "up": (pixels, g.C, g.K), "weight": (g.K, g.window, pixels)}[job.kind]


def _thin(job: Pass, chip: Chip) -> list[Tile]:
    g = job.g
    if job.kind == "down" and g.dense and g.K < 8 and not job.tail.sums:
        return [Tile("head", 1, 1, _fit(g.window, 8192), 8)]
    if job.kind == "up":
        fits = g.stride**2 * g.C <= 32 and not job.tail.sums
        return [Tile("thin", m, _fit(g.stride**2 * g.C, 32), _fit(g.K, 64)) for m in (128, 64) if fits]
    if g.C % 8 == 0 or g.window > 128 or max(g.R, g.S) >= 16 or g.pad >= min(g.R, g.S):
        return []
    windows: dict[Any, int] = {"thin": g.window}
    if g.C <= 4 and g.R * g.S * 4 <= 128:
        windows["padded"] = g.R * g.S * 4
    if job.kind == "down":
        return [
            Tile(form, m, _fit(g.K, 64), _fit(size, 128)) for m in (64, 128) for form, size in windows.items()
        ]
    return [
        Tile(form, _fit(g.K, 64), _fit(size, 64), 64, splits=waves * chip.processors)
        for waves in (4, 2)
        for form, size in windows.items()
    ]


def candidates(job: Pass, chip: Chip) -> list[Tile]:
    """Returns the tiles in order of promise: the largest that still give nearly every processor a program."""
    if thin := _thin(job, chip):
        return thin
    (m, n, k), weight, hopper = product(job), job.kind == "weight", chip.capability == 90
    narrow = job.g.C % 8 or job.g.K % 8  # loads under 16 bytes need more addresses, so more threads
    stages = 4 if hopper else 3
    shapes = [
        Shape(128, 128, 8, stages),
        Shape(128, 64, 8 if narrow else 4, stages),
        Shape(64, 64, 4, stages),
    ]
    # These hold twice the results a thread, which leaves no registers for the map that "gate+sums" reads.
    if hopper and not narrow and min(m, n) >= 128 and job.tail.kind != "gate+sums":
        shapes[1:1] = [PAIRED, TALL]
    programs: dict[Tile, int] = {}
    for shape in shapes:
        tile = Tile("gather", _fit(m, shape.m), _fit(n, shape.n), _fit(k, 64), shape.warps, shape.stages)
        count = cdiv(m, tile.m) * cdiv(n, tile.n) * job.grid[0] * job.groups
        if weight:
            tile = replace(tile, splits=max(1, min(shape.resident * chip.processors // count, k // 256)))
        tile = replace(tile, swap=hopper and not weight and tile.n >= 64)
        programs[tile] = count * tile.splits
        if hopper and tma.fits(job, tile):
            programs[replace(tile, kernel="tma")] = count * tile.splits
    return sorted(programs, key=lambda tile: -min(programs[tile], 0.9 * chip.processors))
