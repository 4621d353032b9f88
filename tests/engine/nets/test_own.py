"""Training a user's own networks."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import ganforge
from ganforge import UserError
from ganforge.config.settings import Config
from ganforge.export.latents import latents
from ganforge.kernels import Fused, fuse
from ganforge.nets.own import Own
from ganforge.runs.folder import Run

SETTINGS = dict(latent=6, batch=4, device="cpu", threads=1)


def example():
    """Written as pytorch/examples writes them."""
    torch.manual_seed(0)
    up, down = nn.ConvTranspose2d, nn.Conv2d
    g = nn.Sequential(up(6, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), up(8, 3, 4, 2, 1), nn.Tanh())
    d = nn.Sequential(
        down(3, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, True), down(8, 1, 4), nn.Sigmoid()
    )
    return dict(generator=g, discriminator=d)


class Unusual(nn.Module):
    """Labels, tied and frozen weights, odd buffers, both spectral norms, dropout, and `view` on a map."""

    def __init__(self):
        super().__init__()
        self.labels, self.first = nn.Embedding(2, 6), parametrizations.spectral_norm(nn.Linear(6, 6))
        self.second, self.tied, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight, _ = self.second.weight, self.frozen.requires_grad_(False)
        self.last = nn.Sequential(
            nn.BatchNorm1d(6), nn.Dropout(0.3), nn.utils.spectral_norm(nn.Linear(6, 48))
        )
        self.register_buffer("mask", torch.ones(1, 48, dtype=torch.bool), persistent=False)

    def forward(self, z, label):
        x = self.frozen(self.tied(self.second(self.first(z + self.labels(label)))))
        return (self.last(x) * self.mask).view(-1, 1, 6, 8).tanh()


class Judge(nn.Module):
    def __init__(self, peek=False):
        super().__init__()
        self.peek, self.body, self.head = peek, nn.Sequential(nn.Conv2d(1, 4, 3)), nn.Linear(96, 2)

    def forward(self, x, label):
        x = x / x.abs().max().item() if self.peek else x
        return self.head(self.body(x).view(len(x), -1)).gather(1, label[:, None])


def unusual(peek=False):
    torch.manual_seed(0)
    return dict(generator=Unusual(), discriminator=Judge(peek))


@pytest.mark.parametrize(("make", "precision"), [(example, "fp32"), (unusual, "bf16")])
def test_they_resume_exactly_and_ship_what_they_draw(make, precision, classes, tmp_path):
    settings, nets, fresh = SETTINGS | dict(conditional=make is unusual, precision=precision), make(), make()
    before, stream = copy.deepcopy(nets["generator"].state_dict()), torch.get_rng_state()
    whole = ganforge.train(classes, tmp_path / "whole", steps=6, **nets, **settings)
    broken = ganforge.train(classes, tmp_path / "broken", steps=3, **make(), **settings)
    ganforge.resume(broken, steps=6, **make())
    trained = [
        {n: t for n, t in Run(r).load()[1].items() if not n.startswith("model.")} for r in (broken, whole)
    ]
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())

    g, labels = nets["generator"].eval(), np.arange(3) % 2
    for name, weight in g.named_parameters():
        assert (
            torch.equal(weight, before[name]) == name.startswith("frozen") and weight.dtype == torch.float32
        )
    z = torch.from_numpy(latents(0, range(3), 6))
    with torch.no_grad():
        drawn = g(z, torch.from_numpy(labels)) if make is unusual else g(z[:, :, None, None])
    drawn = (drawn.permute(0, 2, 3, 1) + 1) * 127.5
    file = ganforge.export(whole, generator=fresh["generator"])
    for model in (ganforge.load(whole, generator=fresh["generator"]), ganforge.load(file)):
        np.testing.assert_allclose(model.sample(3), drawn, atol=1)


def test_a_last_sigmoid_is_not_applied_twice(pictures, tmp_path):
    bare = example()
    del bare["discriminator"][-1]
    runs = (
        ganforge.train(pictures, tmp_path / str(n), steps=2, **nets, **SETTINGS)
        for n, nets in enumerate((example(), bare))
    )
    torch.testing.assert_close(*(Run(run).load()[1] for run in runs), rtol=0, atol=0)


@pytest.mark.triton
@pytest.mark.parametrize("penalty", ["none", "r1"])
def test_plain_layers_reach_the_triton_kernels(penalty, pictures, kernel_device, tmp_path):
    settings = SETTINGS | dict(device=kernel_device.type, precision="fp16", penalty=penalty, graph=False)
    with torch.profiler.profile() as profile:
        ganforge.train(pictures, tmp_path, steps=1, kernels="triton", **example(), **settings)
    assert {"ganforge::chain_forward", "ganforge::chain_backward"} <= {
        event.name for event in profile.events()
    }


def test_what_cannot_be_captured_runs_eagerly_and_says_why(classes, tmp_path, capsys):
    ganforge.train(classes, tmp_path, steps=1, compile=True, conditional=True, **unusual(True), **SETTINGS)
    said = capsys.readouterr().err
    assert "run eagerly: the discriminator cannot be captured" in said and "compiled" not in said


def test_fusing_keeps_the_state_the_result_and_the_hooks():
    net, calls = example()["generator"], []
    net.insert(3, nn.Upsample(scale_factor=2))
    net[5].register_forward_hook(lambda *_: calls.append(1))
    fused, z = fuse(copy.deepcopy(net)), torch.randn(4, 6, 1, 1)
    assert isinstance(fused, Fused) and [isinstance(p, list) for p in fused.parts] == [
        True,
        False,
        True,
        False,
    ]
    torch.testing.assert_close(fused(z), net(z))
    torch.testing.assert_close(fused.state_dict(), net.state_dict())
    torch.testing.assert_close(fused[:3](z), net[:3](z))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"discriminator": None}, "give generator= and discriminator="),
        ({"latent": 7}, "cannot be called on latents; check latent="),
        ({"size": 16}, r"have size = \(8, 8\), not \(16, 16\)"),
        ({"width": 8}, "width shapes the built-in networks"),
        ({"recipe": "semi"}, "can only generate from noise"),
        ({"discriminator": nn.Linear(5, 1)}, r"cannot be called on images of \[3, 3, 8, 8\]"),
        ({"generator": nn.Linear(6, 9)}, r"must give \[N, 1, 3 or 4, H, W\]"),
        ({"generator": nn.Sequential(nn.ConvTranspose2d(6, 3, 8), nn.Sigmoid())}, "end it in tanh"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(change, message, pictures, tmp_path):
    with pytest.raises(UserError, match=message):
        ganforge.train(pictures, tmp_path / "run", steps=1, **example() | SETTINGS | change)
    assert not (tmp_path / "run").exists()


def test_a_run_asks_for_its_own_networks_and_no_others(pictures, trained_copy, tmp_path):
    run, other = ganforge.train(pictures, tmp_path / "run", steps=1, **example(), **SETTINGS), example()
    other["generator"][3] = nn.ConvTranspose2d(8, 3, 4, 2, 1, bias=False)
    for call, message in (
        (lambda: ganforge.sample(run), "holds no code"),
        (lambda: ganforge.resume(run, steps=2), "give generator= and discriminator="),
        (lambda: ganforge.load(run, generator=other["generator"]), r"3.bias is absent, and was \[3\]"),
        (lambda: ganforge.resume(run, steps=2, **other), r"3.bias is absent, and was \[3\]"),
        (lambda: ganforge.resume(trained_copy, steps=99, **other), "trained built-in networks"),
    ):
        with pytest.raises(UserError, match=message):
            call()
    child = ganforge.train(pictures, tmp_path / "child", from_run=run, steps=0, **example(), **SETTINGS)
    torch.testing.assert_close(*(Run(each).load("last", "d.master.")[1] for each in (child, run)))


class Habit(nn.Module):
    """A discriminator whose output goes through `habit(self, logits)`."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls, self.sigmoid, self.conv = habit, 0, nn.Sigmoid(), nn.Conv2d(3, 1, 4)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        return self.habit(self, self.conv(x.mul_(2)))


def owned(habit):
    return Own(example()["generator"], Habit(habit), Config(latent=6), {})


@pytest.mark.parametrize(
    ("habit", "captured"),
    [
        (lambda net, x: x + net.seen.add_(1).clone() * torch.randn_like(x), True),
        (lambda net, x: setattr(net, "seen", net.seen + 1) or x, False),
        (lambda net, x: setattr(net.seen, "data", net.seen + 1) or x, False),
        (lambda net, x: setattr(net, "calls", net.calls + 1) or x, False),
        (lambda net, x: x * random.random(), False),
        (lambda net, x: x * np.random.rand(), False),
        (lambda net, x: x + torch.randn(x.shape), False),
    ],
)
def test_what_a_graph_would_freeze_is_found(habit, captured):
    assert (owned(habit).uncapturable is None) == captured


@pytest.mark.parametrize(
    "habit", [lambda _, x: x.sigmoid().mean((2, 3)), lambda net, x: net.sigmoid(x * net.sigmoid(x))]
)
def test_a_sigmoid_that_cannot_be_left_out_is_refused(habit):
    with pytest.raises(UserError, match="must give logits"):
        owned(habit)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_and_a_change_in_place(pictures, tmp_path):
    g = nn.Sequential(nn.utils.weight_norm(nn.ConvTranspose2d(6, 3, 8)), nn.Tanh())
    ganforge.train(pictures, tmp_path, steps=2, generator=g, discriminator=Habit(lambda _, x: x), **SETTINGS)
    drawn = (g(torch.from_numpy(latents(0, range(2), 6))[:, :, None, None]).permute(0, 2, 3, 1) + 1) * 127.5
    np.testing.assert_allclose(ganforge.load(tmp_path, generator=g).sample(2), drawn.detach(), atol=1)


def test_more_classes_than_the_networks_know_are_refused(classes, tmp_path):
    nets = unusual()
    nets["generator"].labels = nn.Embedding(1, 6)
    with pytest.raises(UserError, match="the data has 2 classes, but the generator fails on the last"):
        ganforge.train(classes, tmp_path, steps=1, conditional=True, **nets, **SETTINGS)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_narrow_strided_shortcut_keeps_its_gradient(channels, layout):
    g = nn.Sequential(nn.ConvTranspose2d(6, channels, 32), nn.Tanh())
    d = nn.Sequential(nn.Conv2d(channels, 64, 1, 2), nn.Conv2d(64, 1, 16)).to(memory_format=layout)
    own, x = (
        Own(g, d, Config(latent=6, conditional=False, penalty="r1"), {}),
        torch.randn(8, channels, 32, 32),
    )
    found, truth = (
        torch.autograd.grad(net(each).square().sum(), next(net.parameters()))[0]
        for net, each in ((own.discriminator(own.settings, 0), x), (copy.deepcopy(d).double(), x.double()))
    )
    assert (found - truth).norm() < 1e-4 * truth.norm()


@pytest.mark.parametrize("budget", [{"steps": 3}, {"minutes": 0.01}])
def test_resuming_a_finished_run_hands_its_weights_back(budget, pictures, tmp_path):
    run = ganforge.train(pictures, tmp_path, **budget | SETTINGS | (trained := example()))
    before = Run(run).load()[1]
    ganforge.resume(run, **(fresh := example()))
    torch.testing.assert_close(Run(run).load()[1], before, rtol=0, atol=0)
    for name, net in fresh.items():
        torch.testing.assert_close(net.state_dict(), trained[name].state_dict())
    assert not fresh["generator"][0].weight.equal(example()["generator"][0].weight)
