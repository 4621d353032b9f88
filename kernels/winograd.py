"""The three k4 s2 p1 passes on a CPU with 25 multiplications in place of 64: Winograd's F(4x4, 2x2).

Split by the parity of its row and column, the large map has 4C channels and the filter 2x2 taps. A tile of
4x4 small pixels then depends on 5x5 such cells. Each of the three tensors has a linear map to 25 points, at
which the convolution is a matrix product (Lavin and Gray 2016):

    large -> [25, tiles, 4C]      small -> [25, tiles, K]      weight -> [25, K, 4C]

A pass maps its two operands, multiplies, and returns by the transpose of the third map.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .launch import cdiv
from .shapes import Geometry, Pass

TILE, POINTS = 4, (0.0, 1.0, -1.0, 0.5)  # and infinity
CELLS = TILE + 1
TILES_AT_ONCE = 256  # enough to fill a product, and few enough to stay in the cache


def _maps() -> dict[str, Tensor]:
    """A convolution is the transpose of a product of polynomials: two are evaluated, and one interpolated."""

    def values(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in POINTS]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")

    sides = {"large": values(CELLS).inverse().T.contiguous(), "small": values(TILE), "weight": values(2)}
    return {name: torch.kron(side, side).float() for name, side in sides.items()}


MAPS = _maps()


def _tiles(g: Geometry) -> tuple[int, int]:
    return cdiv(g.P, TILE), cdiv(g.Q, TILE)


def _cells(padded: Tensor, g: Geometry) -> Tensor:
    """A view, [N, tiles down, tiles across, 5, 5, 2, 2C], in which neighbouring tiles share an edge."""
    (image, row, pixel, _), shape = padded.stride(), (len(padded), *_tiles(g), CELLS, CELLS, 2, 2 * g.C)
    return padded.as_strided(shape, (image, 2 * TILE * row, 2 * TILE * pixel, 2 * row, 2 * pixel, row, 1))


def _mapped(name: str, parts: Tensor, columns: int) -> Tensor:
    """A small product for each tile: as one long product it would take four times as long."""
    matrix = MAPS[name]
    parts = parts.reshape(-1, matrix.shape[1], columns)
    return torch.bmm(matrix.expand(len(parts), -1, -1), parts).transpose(0, 1)


def _returned(name: str, points: Tensor) -> Tensor:
    return torch.bmm(MAPS[name].T.expand(points.shape[1], -1, -1), points.transpose(0, 1))


def _of_large(large: Tensor, g: Geometry) -> Tensor:
    down, across = (2 * TILE * tiles + 1 for tiles in _tiles(g))
    return _mapped("large", _cells(F.pad(large, (0, 0, 1, across - g.W, 1, down - g.H)), g), 4 * g.C)


def _of_small(small: Tensor, g: Geometry) -> Tensor:
    down, across = _tiles(g)
    if g.P % TILE or g.Q % TILE:
        small = F.pad(small, (0, 0, 0, -g.Q % TILE, 0, -g.P % TILE))
    return _mapped("small", small.view(-1, down, TILE, across, TILE, g.K).transpose(2, 3), g.K)


def _of_weight(weight: Tensor, g: Geometry) -> Tensor:
    return _mapped("weight", weight.view(g.K, 2, 2, 2, 2 * g.C).transpose(2, 3), 4 * g.C)


def _to_large(points: Tensor, out: Tensor, g: Geometry) -> None:
    """A tile's last cell is the next one's first, so the sum goes in four parts that do not overlap."""
    (down, across), side = _tiles(g), 2 * TILE
    padded = out.new_zeros(len(out), side * down + 2, side * across + 2, g.C)
    found = _returned("large", points).view(-1, down, across, CELLS, CELLS, 2, 2, g.C)
    found = found.permute(0, 1, 3, 5, 2, 4, 6, 7)
    parts = ((0, slice(TILE), slice(TILE)), (2, slice(TILE - 1, None), slice(TILE, None)))
    for (top, rows, from_rows), (left, columns, from_columns) in itertools.product(parts, parts):
        cells = padded[:, top : top + side * down, left : left + side * across]
        cells = cells.view(-1, down, TILE, 2, across, TILE, 2, g.C)
        cells[:, :, rows, :, :, columns].add_(found[:, :, from_rows, :, :, from_columns])
    out.copy_(padded[:, 1 : 1 + g.H, 1 : 1 + g.W])


def _to_small(points: Tensor, out: Tensor, g: Geometry) -> None:
    down, across = _tiles(g)
    tiled = _returned("small", points).view(-1, down, across, TILE, TILE, g.K).transpose(2, 3)
    if g.P % TILE or g.Q % TILE:
        out.copy_(tiled.reshape(len(out), down * TILE, across * TILE, g.K)[:, : g.P, : g.Q])
    else:
        out.view(tiled.shape).copy_(tiled)


def pays(job: Pass) -> bool:
    """Only on wide layers with AVX2 alone: with AVX-512, oneDNN's direct form is the faster.

    In 16 bits the maps would also magnify rounding tenfold.
    """
    g, tiles = job.g, math.prod(_tiles(job.g))
    fits = job.dtype == torch.float32 and (g.R, g.S, g.stride, g.pad) == (4, 4, 2, 1)
    full = 0.85 * tiles * TILE**2 <= g.P * g.Q and job.batch * tiles >= 64
    return fits and full and min(g.K, 2 * g.C) >= 128 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def run(job: Pass, a: Tensor, b: Tensor) -> Tensor:
    g, out = job.g, a.new_empty(job.shapes[2])
    chunk = cdiv(TILES_AT_ONCE, math.prod(_tiles(g)))
    if job.kind == "weight":
        total = a.new_zeros(CELLS**2, g.K, 4 * g.C)
        for large, small in zip(a.split(chunk), b.split(chunk), strict=True):
            total.baddbmm_(_of_small(small, g).mT, _of_large(large, g))
        return _returned("weight", total).view(g.K, 2, 2, 2, 2 * g.C).transpose(2, 3).reshape(out.shape)
    filters = _of_weight(b, g)
    for part, result in zip(a.split(chunk), out.split(chunk), strict=True):
        if job.kind == "down":
            _to_small(_of_large(part, g) @ filters.mT, result, g)
        else:
            _to_large(_of_small(part, g) @ filters, result, g)
    return out
