"""Which launch configurations are worth trying for a pass, best guess first."""

from dataclasses import replace

from .launch import Chip, cdiv, power_of_two
from .shapes import Pass, Tile


def _fit(size: int, most: int) -> int:
    return max(16, min(most, power_of_two(size)))  # a dot needs 16


def product(job: Pass) -> tuple[int, int, int]:
    """Rows (of one phase of one group), columns, and the length that a tile's k cuts up."""
    g, (_, rows, columns) = job.g, job.grid
    pixels = job.batch // job.groups * rows * columns
    return {"down": (pixels, g.K, g.C), "up": (pixels, g.C, g.K), "weight": (g.K, g.window, pixels)}[job.kind]


def _thin(job: Pass, chip: Chip) -> list[Tile]:
    g = job.g
    narrow = g.C % 8 != 0 and g.window <= 128 and max(g.R, g.S) < 16 and g.pad < min(g.R, g.S)
    if job.kind == "down" and g.dense and g.K < 8 and not job.tail.sums:
        return [Tile("head", 1, 1, _fit(g.window, 8192), 8)]
    if job.kind == "down" and narrow:
        return [Tile("thin", m, _fit(g.K, 64), _fit(g.window, 128)) for m in (64, 128)]
    if job.kind == "up" and g.stride**2 * g.C <= 32 and not job.tail.sums:
        return [Tile("thin", m, _fit(g.stride**2 * g.C, 32), _fit(g.K, 64)) for m in (128, 64)]
    if job.kind == "weight" and narrow:
        splits = (4 * chip.processors, 2 * chip.processors)
        return [Tile("thin", _fit(g.K, 64), _fit(g.window, 64), 64, splits=each) for each in splits]
    return []


def candidates(job: Pass, chip: Chip) -> list[Tile]:
    """At most three tiles: the largest that still give nearly every processor a program."""
    if thin := _thin(job, chip):
        return thin
    (m, n, k), weight, hopper = product(job), job.kind == "weight", chip.capability == 90
    tiles: dict[Tile, int] = {}
    narrow = job.g.C % 8 or job.g.K % 8  # loads under 16 bytes need more addresses, so more threads
    for most_m, most_n, warps in ((128, 128, 8), (128, 64, 8 if narrow else 4), (64, 64, 4)):
        tile = Tile("gather", _fit(m, most_m), _fit(n, most_n), _fit(k, 64), warps, 4 if hopper else 3)
        programs = cdiv(m, tile.m) * cdiv(n, tile.n) * job.grid[0] * job.groups
        if weight:
            tile = replace(tile, splits=max(1, min(chip.processors // programs, k // 256)))
        tiles[replace(tile, swap=hopper and not weight and tile.n >= 64)] = programs * tile.splits
    return sorted(tiles, key=lambda tile: -min(tiles[tile], 0.9 * chip.processors))
