"""Every convolution kernel and tail against float64."""

import dataclasses
import random

import pytest
import torch

from ganforge.kernels import norm, passes, race, tma
from ganforge.kernels import tail as tail_module
from ganforge.kernels.dialect import INTERPRETED, jit, tl
from ganforge.kernels.launch import chip_of
from ganforge.kernels.shapes import Geometry, Pass, Tail, Tile
from ganforge.kernels.tiles import candidates

pytestmark = pytest.mark.triton

GUARD, HALF = 4096, torch.float16 if INTERPRETED else torch.bfloat16
GEOMETRIES = {
    "whole": Geometry(8, 8, 64, 64, 4, 4, 2, 1),
    "ragged": Geometry(7, 10, 12, 20, 4, 4, 2, 1),
    "k5": Geometry(8, 8, 16, 32, 5, 5, 2, 2),
    "k3s1": Geometry(4, 4, 16, 16, 3, 3, 1, 1),
    "k1s2": Geometry(6, 5, 16, 8, 1, 1, 2, 0),
    "rgb": Geometry(10, 8, 3, 16, 4, 4, 2, 1),
    "grey-k5": Geometry(9, 7, 1, 24, 5, 5, 2, 2),
    "latent": Geometry(4, 3, 16, 100, 4, 3, 1, 0),
    "logit": Geometry(4, 4, 24, 1, 4, 4, 1, 0),
}
TAILS = [
    Tail(slope=0.2, bias=True),
    Tail(tanh=True),
    Tail("infer", slope=0.0, bias=True, eps=1e-5),
    Tail("moments", bias=True),
    Tail("gate", slope=0.2),
    Tail("gate", tanh=True),
    Tail("gate+sums", slope=0.0),
    Tail("gate+sums", tanh=True),
]


def check(job, tile, device):
    a, b, to = race.example(job, device)
    fenced = to.out.new_full((to.out.numel() + 2 * GUARD,), 7.0)  # the interpreter allows stray stores
    to = to._replace(out=fenced[GUARD:-GUARD].view(to.out.shape))
    error = race.error(job, tile, a, b, to, race.expected(job, a, b, to, torch.float64))
    assert error < max(torch.finfo(job.dtype).eps, 2e-6), f"{job}: {tile}"
    assert (fenced[:GUARD] == 7).all() and (fenced[-GUARD:] == 7).all(), f"{job}: {tile}"


@pytest.mark.parametrize("kind", ["down", "up", "weight"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_each_candidate(name, kind, kernel_device, kernel_dtype):
    job = Pass(kind, GEOMETRIES[name], 3, kernel_dtype)
    for tile in (*candidates(job, chip_of(kernel_device)), None):
        check(job, tile, kernel_device)


@pytest.mark.parametrize("tail", TAILS, ids=lambda tail: tail.kind + "-tanh" * tail.tanh)
@pytest.mark.parametrize(
    ("kind", "name"), [("up", "ragged"), ("down", "rgb"), ("up", "rgb"), ("down", "logit")]
)
def test_each_tail_fused_and_after_the_library(kind, name, tail, kernel_device, kernel_dtype):
    job = Pass(kind, GEOMETRIES[name], 4, kernel_dtype, tail, groups=2)
    for tile in (candidates(job, chip_of(kernel_device))[0], None):
        check(job, tile, kernel_device)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("kind", ["down", "up", "weight"])
def test_several_tiles_in_every_direction(kind, swap, kernel_device, kernel_dtype):
    job = Pass(kind, Geometry(8, 8, 32, 32, 3, 3, 2, 1), 3, kernel_dtype)
    if kind != "weight":
        job = dataclasses.replace(job, batch=6, groups=2, tail=Tail("moments"))  # a group ends inside a tile
    check(job, Tile("gather", 16 if kind == "weight" else 32, 16, 16, swap=swap, splits=2), kernel_device)


@pytest.mark.parametrize("seed", range(10))
def test_the_copy_engine_on_random_geometries(seed, kernel_device, kernel_dtype):
    if chip_of(kernel_device).capability < 90:
        pytest.skip("needs compute capability 9.0")
    pick = random.Random(seed).choice
    size, stride, pad = pick([(4, 2, 1), (3, 1, 1), (5, 2, 2), (3, 2, 1), (1, 2, 0), (6, 2, 2)])
    height, width = pick([(2, 2), (4, 4), (2, 8), (1, 32), (4, 2)])  # of the small map
    g = Geometry(height * stride, width * stride, pick([16, 32]), pick([16, 32]), size, size, stride, pad)
    for kind in ("down", "up", "weight"):
        fused = {} if kind == "weight" else {"tail": pick(TAILS), "groups": 2}
        job = Pass(
            kind, g, pick([2, 6]), kernel_dtype, **fused
        )  # a box may reach past its group, or the batch
        tile = Tile("tma", 16, 16, 16, swap=pick([False, True]), splits=pick([1, 3]))
        assert tma.fits(job, tile)
        check(job, tile, kernel_device)


@pytest.mark.parametrize("seed", range(10))
def test_padded_images_on_random_geometries(seed, kernel_device, kernel_dtype):
    pick = random.Random(seed).choice
    size, sides = pick([1, 3, 4, 5]), (pick(range(6, 12)) for _ in "hw")
    g = Geometry(*sides, pick([1, 2, 3, 4]), pick([5, 16]), size, size, pick([1, 2, 3]), pick(range(size)))
    for job in (Pass("down", g, 4, kernel_dtype, pick(TAILS), 2), Pass("weight", g, 3, kernel_dtype)):
        tile = next(each for each in candidates(job, chip_of(kernel_device)) if each.kernel == "padded")
        check(job, tile, kernel_device)


@pytest.mark.parametrize("kind", ["down", "up", "weight"])
def test_the_largest_candidates(kind, kernel_device):
    job = Pass(kind, Geometry(8, 8, 128, 256, 2, 2, 2, 0), 16, HALF)
    tiles = candidates(job, chip_of(kernel_device))
    assert chip_of(kernel_device).capability != 90 or {("tma", 256), ("gather", 256)} <= {
        (t.kernel, t.m) for t in tiles
    }
    for tile in tiles:
        if tile.n == 128:
            check(job, tile, kernel_device)


@pytest.mark.parametrize("tail", TAILS, ids=lambda tail: tail.kind + "-tanh" * tail.tanh)
def test_the_start_up_check_passes_sound_kernels(tail, kernel_device):
    job = Pass("up", GEOMETRIES["ragged"], 4, HALF, tail, groups=2)
    tiles = candidates(job, chip_of(kernel_device))[:1]
    assert race.check(job, tiles, kernel_device) == (tiles, [])


@jit
def _gate_with_half_the_slope(v, activated, tail: "tl.constexpr"):
    return tl.where(activated > 0, v, v * (tail.slope / 2))


@jit
def _merge_that_loses_a_tile(partial, tiles, channel, CHANNELS, TILES, MOMENTS):
    return _sound_merge(partial, tiles - 1, channel, CHANNELS, TILES, MOMENTS)


_sound_merge = norm._merge


@pytest.mark.skipif(not INTERPRETED, reason="a compiled kernel would not notice the planted fault")
@pytest.mark.parametrize(
    ("module", "name", "fault", "tail"),
    [
        (tail_module, "_gate", _gate_with_half_the_slope, Tail("gate", slope=0.2)),
        (tail_module, "_gate", _gate_with_half_the_slope, Tail("gate+sums", slope=0.2)),
        (norm, "_merge", _merge_that_loses_a_tile, Tail("moments")),
        (norm, "_merge", _merge_that_loses_a_tile, Tail("gate+sums", slope=0.2)),
    ],
    ids=["gate", "gate+sums", "forward", "backward"],
)
def test_the_start_up_check_sees_a_fault_that_cudnns_path_shares(
    module, name, fault, tail, kernel_device, monkeypatch
):
    job = Pass("up", GEOMETRIES["whole"], 4, torch.float16, tail)
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(ArithmeticError, match="the tail of up"):
        race.check(job, candidates(job, chip_of(kernel_device))[:1], kernel_device)


@pytest.mark.parametrize("seed", range(12))
def test_random_geometries(seed, kernel_device):
    pick = random.Random(seed).choice
    size, stride = pick([1, 2, 3, 4, 5]), pick([1, 2, 2, 3])
    g = Geometry(
        pick(range(5, 12)),
        pick(range(5, 12)),
        pick([1, 3, 4, 9, 16]),
        pick([1, 5, 16, 18]),
        size,
        size,
        stride,
        pick(range(size)),
    )
    for kind in ("down", "up", "weight"):
        job = Pass(kind, g, pick([1, 2, 5]), torch.float16)
        check(job, candidates(job, chip_of(kernel_device))[0], kernel_device)


@pytest.mark.parametrize("kind", ["moments", "gate+sums"])
@pytest.mark.parametrize("plane", [0, 1])
def test_the_check_notices_a_lost_partial_sum(kind, plane, kernel_device, kernel_dtype, monkeypatch):
    run_with = passes.run_with

    def lossy(*arguments):
        partial = run_with(*arguments)
        partial[0, 0, plane] = 0
        return partial

    monkeypatch.setattr(passes, "run_with", lossy)
    job = Pass("up", GEOMETRIES["whole"], 2, kernel_dtype, Tail(kind))
    with pytest.raises(AssertionError):
        check(job, candidates(job, chip_of(kernel_device))[0], kernel_device)
