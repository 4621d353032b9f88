"""The three passes on a CPU with fewer multiplications, by Winograd's algorithm (Lavin and Gray 2016).

Split by the phase of its row and column, the large map has stride^2 C channels, and the filter fewer taps
and no stride. A tile of m small pixels then depends on m + taps - 1 such cells. Each of the three tensors
has a linear map to as many points, along each axis, at which the convolution is a matrix product:

    large -> [points, tiles, stride^2 C]     small -> [points, tiles, K]     weight -> [points, K, stride^2 C]

A pass maps its two operands, multiplies, and returns by the transpose of the third map. With 4x4 tiles,
k4 s2 takes 25 multiplications in place of 64, and k3 s1 takes 36 in place of 144.

A map is a sparse matrix, which also does the padding, the tiling and the summing of overlaps. `embedding_bag`
applies one in a single sweep, three times as fast as copies and dense products do.
"""

import itertools
import math
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .launch import cdiv
from .shapes import Geometry, Pass

# Infinity is a point too. Opposite pairs leave zeros in the maps, and these sizes keep rounding near 1e-6.
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
POINTS_AT_ONCE = 2**21  # numbers, so that they stay in the cache
SIZES_KEPT = 8
# Measured, in multiply-adds of a matrix product: one mapped number, a call, and a multiply-add of oneDNN's.
MAP_COST, CALL_COST, DIRECT_COST, DIRECT_WEIGHT_COST = 40, 10**7, 0.82, 1.35
AVX2_ALONE = torch.backends.cpu.get_cpu_capability() == "AVX2"

Tile = tuple[int, ...]  # its height and width, in small pixels


class Axis(NamedTuple):
    """Describes the transform of one tensor's rows, or of its columns, to the points."""

    cells: int
    terms: int  # of the polynomial that is evaluated. With 0, the map is the transpose of interpolating.
    length: int
    tiles: int = 1
    step: int = 0  # in cells, from one tile to the next
    stride: int = 1
    pad: int = 0

    def entries(self) -> tuple[np.ndarray, ...]:
        """Return the rows, columns and values of its matrix. Rows run over [tiles, cells, stride]."""
        terms = self.terms or self.cells
        values = np.vstack([np.vander(POINTS[: self.cells - 1], terms, True), np.eye(terms)[-1]])
        matrix = values if self.terms else np.linalg.inv(values).T
        tile, point, phase, term = np.indices((self.tiles, self.cells, self.stride, terms))
        place, weights = (tile * self.step + term) * self.stride + phase - self.pad, matrix[point, term]
        kept = (place >= 0) & (place < self.length) & (abs(weights) > 1e-9)
        return np.flatnonzero(kept) // terms, place[kept], weights[kept].astype(np.float32)


def _axes(kind: str, g: Geometry, tile: Tile) -> list[Axis]:
    """Return the vertical and horizontal axes of the tensor that this kind of pass computes."""
    found = []
    for large, small, taps, m in ((g.H, g.P, g.R, tile[0]), (g.W, g.Q, g.S, tile[1])):
        terms, tiles = cdiv(taps, g.stride), cdiv(small, m)
        cells = m + terms - 1
        by_kind = {
            "up": Axis(cells, 0, large, tiles, m, g.stride, g.pad),
            "down": Axis(cells, m, small, tiles, m),
            "weight": Axis(cells, terms, taps, stride=g.stride),
        }
        found.append(by_kind[kind])
    return found


class SparseMap(NamedTuple):
    """Multiplies by a sparse matrix in CSR form, through `embedding_bag`."""

    width: int
    columns: Tensor
    starts: Tensor
    values: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        x = x.reshape(self.width, -1)
        return torch.embedding_bag(x, self.columns, self.starts, False, 0, False, self.values, True)[0]


def _sparse_map(axis: Axis, places: np.ndarray, transpose: bool) -> SparseMap:
    """Return the map of each line along `axis`. `places`, [lines, the matrix's rows], says where those go."""
    rows, columns, values = axis.entries()
    lines = np.arange(len(places) * axis.length).reshape(len(places), -1)
    ends = [(places[:, rows].ravel(), places.size), (lines[:, columns].ravel(), lines.size)]
    (rows, height), (columns, width) = ends[::-1] if transpose else ends
    order, starts = np.argsort(rows, kind="stable"), np.r_[0, np.bincount(rows, minlength=height).cumsum()]
    parts = columns[order].astype(np.int32), starts.astype(np.int32), values[order % len(values)]
    return SparseMap(width, *map(torch.from_numpy, parts))


def _sparse_maps(
    g: Geometry, kind: str, tile: Tile, count: int, transpose: bool
) -> tuple[SparseMap, SparseMap]:
    """Return the vertical and horizontal maps of `count` images or filters, in the order of their use."""
    down, across = _axes(kind, g, tile)
    shape = (down.cells, across.cells, count, down.tiles, across.tiles, down.stride, across.stride)
    places = np.arange(math.prod(shape)).reshape(shape).transpose(2, 3, 0, 5, 4, 1, 6)
    lines = np.arange(math.prod(places.shape[:4]))
    first = _sparse_map(down, lines.reshape(count, -1), transpose)
    second = _sparse_map(across, places.reshape(len(lines), -1), transpose)
    return (second, first) if transpose else (first, second)


@lru_cache(256)
def _of_layer(*_: int) -> Callable[[Geometry], Callable[..., tuple[SparseMap, SparseMap]]]:
    """Return a layer's cache of maps. They can be as large as activations, so it keeps only recent sizes."""
    return lru_cache(SIZES_KEPT)(lambda g: lru_cache(64)(partial(_sparse_maps, g)))


def _map(kind: str, g: Geometry, tile: Tile, count: int, transpose: bool) -> tuple[SparseMap, SparseMap]:
    return _of_layer(g.C, g.K, g.R, g.S, g.stride)(g)(kind, tile, count, transpose)


@lru_cache(4096)
def _sizes(g: Geometry, tile: Tile) -> tuple[int, int, int]:
    """Return the number of points, an image's tiles, and the large map's channels at a point."""
    down, across = _axes("up", g, tile)
    return down.cells * across.cells, down.tiles * across.tiles, g.stride**2 * g.C


def mapped(kind: str, x: Tensor, g: Geometry, tile: Tile) -> Tensor:
    first, second = _map(kind, g, tile, len(x), False)
    points, _, channels = _sizes(g, tile)
    return second(first(x.detach())).view(points, -1, g.K if kind == "down" else channels)


def _from_points(kind: str, points: Tensor, g: Geometry, tile: Tile, count: int) -> Tensor:
    first, second = _map(kind, g, tile, count, True)
    return second(first(points)).view(count, *Pass(kind, g, count, points.dtype).shapes[2][1:])  # type: ignore[arg-type]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return the batched product. Giving `out` keeps it in fp32 under autocast."""
    return torch.bmm(a, b, out=a.new_empty(*a.shape[:2], b.shape[2]))


def run(kinds: Collection[str], g: Geometry, tile: Tile, operands: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return several passes, which share their maps. `operands` go by kind, and their weight is `mapped`."""
    points, tiles, channels = _sizes(g, tile)
    needed = [name for name in ("up", "down") if set(kinds) - {name}]
    batch = len(operands[needed[0]])
    at_once = max(g.K, POINTS_AT_ONCE // (points * (channels + g.K)))  # tiles; wide filters need more
    chunk = cdiv(batch, max(1, round(batch * tiles / at_once)))
    parts: dict[str, list[Tensor]] = {kind: [] for kind in kinds}
    for start in range(0, batch, chunk):
        at = {name: mapped(name, operands[name][start : start + chunk], g, tile) for name in needed}
        for kind, found in parts.items():
            if kind != "weight":
                weight = operands["weight"]
                a, b = (at["up"], weight.mT) if kind == "down" else (at["down"], weight)
                found.append(_from_points(kind, _product(a, b), g, tile, min(chunk, batch - start)))
            elif found:
                found[0].baddbmm_(at["down"].mT, at["up"])
            else:
                found.append(_product(at["down"].mT, at["up"]))
    if "weight" in parts:
        parts["weight"] = [_from_points("weight", parts["weight"][0], g, tile, g.K)]
    return {kind: torch.cat(each) if len(each) > 1 else each[0] for kind, each in parts.items()}


def suits(dtype: torch.dtype) -> bool:
    """Return whether this can pay: with AVX-512 oneDNN is faster, and 16 bits magnify rounding tenfold."""
    return dtype == torch.float32 and AVX2_ALONE


@lru_cache(4096)
def best_tile(job: Pass) -> Tile | None:
    """Return the cheapest tile, or None where oneDNN's direct form is faster."""
    g = job.g
    if not suits(job.dtype) or g.dense:
        return None

    def cost(tile: Tile) -> float:
        points, tiles, channels = _sizes(g, tile)
        each_tile = g.K * channels + MAP_COST * (g.K + channels)
        return points * (job.batch * tiles * each_tile + MAP_COST * g.K * channels) + CALL_COST

    sides = (range(1, len(POINTS) + 3 - cdiv(taps, g.stride)) for taps in (g.R, g.S))
    best = min(itertools.product(*sides), key=cost, default=None)
    direct = job.flops / 2 * (DIRECT_WEIGHT_COST if job.kind == "weight" else DIRECT_COST)
    return best if best and cost(best) < direct else None
