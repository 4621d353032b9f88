"""Every convolution kernel and tail against float64."""

import dataclasses
import random

import pytest
import torch

from ganforge.kernels import passes, race
from ganforge.kernels.launch import chip_of
from ganforge.kernels.shapes import Geometry, Pass, Tail, Tile
from ganforge.kernels.tiles import candidates

pytestmark = pytest.mark.triton

GUARD = 4096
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
