import copy
import random

import pytest
import torch
from torch import nn

from ganforge.kernels import BlockChain, ConvBlock, cpu, passes, race, winograd
from ganforge.kernels.shapes import Geometry, Pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(30))
def test_every_form_matches_float64(seed, dtype):
    pick = random.Random(seed).choice
    h, w, c, k = pick(range(4, 14)), pick(range(4, 14)), pick([1, 3, 4, 8]), pick([1, 6])
    g = Geometry(
        h,
        w,
        c,
        k,
        *pick([(4, 4, 2, 1), (8, 8, 2, 3), (h, w, 1, 0), (3, 3, 1, 1), (5, 5, 2, 2), (1, 1, 2, 0)]),
    )
    for kind in ("down", "up", "weight"):
        job = Pass(kind, g, pick([1, 3]), dtype)
        a, b, _ = race.example(job, torch.device("cpu"))
        found, truth = cpu.run(job, a, b), passes.reference(job, a.double(), b.double())
        assert found.shape == truth.shape and found.is_contiguous()
        assert (found - truth).norm() < max(torch.finfo(dtype).eps, 1e-5) * truth.norm(), job


@pytest.mark.parametrize("seed", range(12))
def test_winograd_matches_float64_at_any_size(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(winograd, "TILES_AT_ONCE", pick([1, 8, 256]))
    g = Geometry(pick([2, 8, 9, 16, 19]), pick([3, 8, 14, 17]), pick([1, 5]), pick([2, 7]), 4, 4, 2, 1)
    for kind in ("down", "up", "weight"):
        a, b, _ = race.example(job := Pass(kind, g, pick([1, 5]), torch.float32), torch.device("cpu"))
        found, truth = winograd.run(job, a, b), passes.reference(job, a.double(), b.double())
        assert found.shape == truth.shape and found.is_contiguous()
        assert (found - truth).norm() < 1e-5 * truth.norm(), job


def test_winograd_sums_shared_edges_when_its_writes_are_made_functional():
    job = Pass("up", Geometry(16, 16, 2, 3, 4, 4, 2, 1), 2, torch.float32)
    a, b, _ = race.example(job, torch.device("cpu"))
    found = torch.func.functionalize(winograd.run, remove="mutations_and_views")(job, a, b)
    torch.testing.assert_close(found, passes.reference(job, a, b), rtol=1e-4, atol=1e-4)


def test_a_gradient_penalty_is_right_and_sends_no_zeros_back(monkeypatch):
    blocks = [ConvBlock(nn.Conv2d(3, 3, 3, 1, 1), nn.LeakyReLU(0.2, True)) for _ in range(2)]
    net, kinds, run, results = BlockChain(*blocks), [], cpu.run, []
    monkeypatch.setattr(cpu, "run", lambda job, *rest: kinds.append(job.kind) or run(job, *rest))
    x = torch.randn(2, 3, 6, 5, requires_grad=True)
    for net.kernels in ("cpu", "torch"):
        (slope,) = torch.autograd.grad(net(x, twice=True).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [*net.parameters()], materialize_grads=True))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (kinds.count("up"), kinds.count("weight")) == (2, 2)


@pytest.mark.parametrize("conv", [nn.Conv2d(3, 5, 4, 2, 1), nn.ConvTranspose2d(3, 2, 4, 2, 1, 1)])
def test_a_block_in_training_equals_its_layers(conv):
    block, x = ConvBlock(conv, nn.Tanh()), torch.randn(2, 3, 6, 5, requires_grad=True)
    results = [
        (out, *torch.autograd.grad(out.sin().sum(), [x, *conv.parameters()]))
        for out in (block(x), conv(x).tanh())
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
@pytest.mark.parametrize("conv", [nn.Conv2d(3, 64, 1, 2), nn.ConvTranspose2d(64, 4, 1, 2, 0, 1)])
def test_a_narrow_strided_shortcut_has_the_right_gradient(conv, kernels):
    block = ConvBlock(conv)
    block.kernels, x = kernels, torch.randn(8, 32, 32, conv.in_channels).permute(0, 3, 1, 2)
    found, truth = (
        torch.autograd.grad(net(each).square().sum(), [*net.parameters()])[0]
        for net, each in ((block, x), (copy.deepcopy(conv).double(), x.double()))
    )
    assert (found - truth).norm() < 1e-5 * truth.norm()
