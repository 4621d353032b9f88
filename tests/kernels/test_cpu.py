import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

from ganforge.kernels import BlockChain, ConvBlock, ConvBNLeakyReLU, blocks, cpu, passes, race, winograd
from ganforge.kernels.shapes import Geometry, Pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(30))
def test_every_form_matches_float64(seed, dtype, monkeypatch):
    monkeypatch.setattr(winograd, "AVX2_ALONE", True)
    pick = random.Random(seed).choice
    h, w, c, k = pick(range(4, 14)), pick(range(4, 14)), pick([1, 3, 4, 8, 8]), pick([1, 3, 6])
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
        found, truth = cpu.run(job, a, b)[0], passes.reference(job, a.double(), b.double())
        assert found.shape == truth.shape and found.is_contiguous()
        assert (found - truth).norm() < max(torch.finfo(dtype).eps, 1e-5) * truth.norm(), job


@pytest.mark.parametrize("seed", range(40))
def test_winograd_and_its_gradients_match_float64_for_any_layer(seed, monkeypatch):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    taps, stride, pad = pick(
        [(4, 2, 1), (3, 1, 1), (5, 2, 2), (3, 2, 1), ((3, 4), 1, 0), (5, 3, 1), (2, 3, 0)]
    )
    channels, tile = (pick([1, 5]), pick([2, 7])), (pick([1, 3]), pick([2, 3]))
    monkeypatch.setattr(winograd, "POINTS_AT_ONCE", pick([1, 2**21]))
    monkeypatch.setattr(winograd, "best_tile", lambda job: tile)
    monkeypatch.setattr(blocks, "has_forms", lambda *_: True)
    conv = pick([nn.Conv2d, partial(nn.ConvTranspose2d, output_padding=stride - 1)])(
        *channels, taps, stride, pad
    )
    x = torch.randn(pick([1, 5]), channels[0], pick([5, 8, 9, 19]), pick([6, 14, 17]), requires_grad=True)
    wanted, results = pick([[0], [1], [0, 1, 2]]), []
    for net, each in ((ConvBlock(conv), x), (copy.deepcopy(conv).double(), x.double())):
        out, inputs = net(each), [each, *net.parameters()]
        results.append([out, *torch.autograd.grad(out.sin().sum(), [inputs[n] for n in wanted])])
    for found, truth in zip(*results, strict=True):
        assert found.shape == truth.shape and (found - truth).norm() < 1e-5 * truth.norm()


@pytest.mark.parametrize("filters", [(4, 4, 2, 1), (3, 3, 1, 1), (5, 5, 2, 2)])
def test_winograd_is_chosen_for_wide_fp32_layers_alone(filters, monkeypatch):
    monkeypatch.setattr(winograd, "AVX2_ALONE", True)
    monkeypatch.setattr(winograd, "best_tile", winograd.best_tile.__wrapped__)
    wide, thin = (Geometry(16, 16, c, 128, *filters) for c in (128, 3))
    assert not winograd.best_tile(Pass("down", thin, 64, torch.float32))
    assert not winograd.best_tile(Pass("down", wide, 64, torch.bfloat16))
    for kind in ("down", "up", "weight"):
        a, b, _ = race.example(job := Pass(kind, wide, 64, torch.float32), torch.device("cpu"))
        found, truth = cpu.run(job, a, b)[0], passes.reference(job, a.double(), b.double())
        assert found.shape == truth.shape and found.is_contiguous()
        assert winograd.best_tile(job) == (4, 4) and (found - truth).norm() < 1e-5 * truth.norm()


def test_a_gradient_penalty_is_right_and_sends_no_zeros_back(monkeypatch):
    two = [ConvBlock(nn.Conv2d(3, 3, 3, 1, 1), nn.LeakyReLU(0.2, True)) for _ in range(2)]
    net, kinds, run, results = BlockChain(*two), [], cpu.run, []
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
@pytest.mark.parametrize("training", [True, False])
def test_a_narrow_strided_shortcut_has_the_right_gradient(conv, kernels, training):
    block = ConvBlock(conv).train(training)
    block.kernels, x = kernels, torch.randn(8, 32, 32, conv.in_channels).permute(0, 3, 1, 2)
    found, truth = (
        torch.autograd.grad(net(each).square().sum(), [*net.parameters()])[0]
        for net, each in ((block, x), (copy.deepcopy(conv).double(), x.double()))
    )
    assert (found - truth).norm() < 1e-5 * truth.norm()


def test_groups_that_share_a_convolution_keep_their_own_statistics():
    block, x = ConvBNLeakyReLU(8, 16), torch.randn(6, 8, 4, 4, requires_grad=True)
    results = []
    for block.kernels in ("cpu", "torch"):
        out = block(x, groups=2)
        results.append((out, *torch.autograd.grad(out.sin().sum(), [x, *block.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_weight_that_a_hook_makes_is_refused():
    with pytest.raises(ValueError, match="parametrizations"):
        ConvBlock(nn.utils.spectral_norm(nn.Conv2d(3, 4, 3)))


def test_winograd_stays_in_fp32_under_autocast_and_forgets_old_sizes(monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda job: (2, 2))
    for side in range(4, 24):
        a, b, _ = race.example(
            job := Pass("weight", Geometry(side, 5, 9, 7, 3, 3, 1, 1), 2, torch.float32), torch.device("cpu")
        )
        with torch.autocast("cpu", torch.bfloat16):
            found = cpu.run(job, a, b)[0]
        torch.testing.assert_close(found, passes.reference(job, a, b), rtol=1e-4, atol=1e-4)
    assert winograd._of_layer(9, 7, 3, 3, 1).cache_info().currsize == winograd.SIZES_KEPT
