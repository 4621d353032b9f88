"""The faithful recipes' networks and update rules, against their descriptions written in plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench import workload
from ganforge.config import recipe
from ganforge.nets.families import discriminator, generator
from ganforge.runtime.optimizer import Optimizer, UpdateRule


def layers(net, x):
    """Each convolution's filter side, stride and output [C, H, W], and the layers after it."""
    rows = []

    def note(layer, _, out):
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            rows.append(f"{'T' * layer.transposed}k{layer.kernel_size[0]}s{layer.stride[0]} ")
            rows[-1] += "x".join(map(str, out.shape[1:]))
        else:
            rows[-1] += f" {type(layer).__name__}{getattr(layer, 'negative_slope', '')}"

    for layer in net.modules():
        layer.kernels = "torch"
        if isinstance(
            layer, nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d | nn.ReLU | nn.LeakyReLU | nn.Tanh
        ):
            layer.register_forward_hook(note)
    net(x)
    return [row.replace("BatchNorm2d", "BN").replace("LeakyReLU", "leaky") for row in rows]


def pair_layers(name):
    config = workload.of_recipe(name)
    with torch.device("meta"):
        return (
            layers(generator(config), torch.empty(2, config.latent)),
            layers(discriminator(config), torch.empty(2, 3, *config.size)),
        )


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("dcgan-5x5", dict(size=(64, 64), fit="stretch", flip=True, latent=100, dropout=0.5, label_flip=0.35,
                           lr_g=8e-5, lr_d=8e-5, beta1=0.5, beta2=0.999, batch=128, epochs=500, grid=25,
                           grid_every_steps=100, simultaneous=True, loss="non-saturating")),
        ("dcgan-3x3", dict(size=(64, 64), channels=3, latent=100, optimizer="adam", loss="non-saturating",
                           epochs=1000, flip=False)),
        ("resnet-wgan", dict(size=(512, 512), latent=120, loss="wasserstein", optimizer="sgd", lr_g=1e-3,
                             lr_d=1e-3, beta1=0, batch=64, steps=1000, grid=25)),
    ],
)  # fmt: skip
def test_the_settings_are_the_published_ones_on_every_device(name, published):
    cpu, cuda = recipe.read(name).values()
    assert cpu == cuda and {key: getattr(cpu, key) for key in published} == published


def test_the_5x5_layers():
    g, d = pair_layers("dcgan-5x5")
    assert g == [
        "k1s1 8192x1x1",
        "Tk5s1 256x8x8 BN ReLU",
        "Tk5s2 128x16x16 BN ReLU",
        "Tk5s2 64x32x32 BN ReLU",
        "Tk5s2 3x64x64 Tanh",
    ]
    assert d == [
        "k5s2 64x32x32 leaky0.2",
        "k5s2 128x16x16 BN leaky0.2",
        "k5s2 256x8x8 BN leaky0.2",
        "k5s2 512x4x4 BN leaky0.2",
        "k4s1 1x1x1",
    ]
    dense = generator(workload.of_recipe("dcgan-5x5")).blocks[0].dense[0]
    assert dense.weight.abs().max().item() == pytest.approx((6 / (100 + 8192)) ** 0.5, rel=1e-3)  # Glorot
    assert not dense.bias.any()


def test_the_3x3_layers():
    g, d = pair_layers("dcgan-3x3")
    assert g == pair_layers("dcgan-2015")[0]
    halving = [f"k3s2 {4096 // side}x{side}x{side} BN leaky0.2" for side in (32, 16, 8, 4)]
    assert d == ["k3s1 64x64x64 leaky0.2", *halving, "k4s1 1x1x1"]


def test_the_residual_layers():
    g, d = (
        [row.split()[0] + " " + row.split()[1].split("x")[1] for row in net]
        for net in pair_layers("resnet-wgan")
    )
    up = [f"{layer} {8 << n}" for n in range(7) for layer in ("Tk4s2", "k3s1", "Tk1s2")]
    assert g == ["Tk4s1 4", *up, "k3s1 512"]
    down = [row for n in range(6) for row in (f"k3s1 {256 >> n}", f"k4s2 {128 >> n}", f"k2s2 {128 >> n}")]
    assert d == ["k4s2 256", *down, "k4s1 1"]


def test_the_residual_blocks_k4_layers_are_k3_ones_with_upsampling_or_pooling(float64):
    config = workload.of_recipe("resnet-wgan", size=16, width=4)
    up, down = generator(config).blocks[2], discriminator(config).blocks[1]

    def k3(block):
        weight = block[0].parametrizations.weight.original
        assert weight.shape[2:] == (3, 3)
        return weight

    x = torch.randn(3, 8, 5, 6)
    main = F.conv2d(F.interpolate(x, scale_factor=2), k3(up.main[0]).transpose(0, 1).flip(2, 3), padding=1)
    main = up.main[1][1](up.main[1][0](up.main[0][1](main).relu()))
    torch.testing.assert_close(up(x), (main + up.skip[0](x)).relu())
    x, last = torch.randn(3, 4, 8, 6), down.main[1]
    nn.init.normal_(last[0].bias)
    main = F.conv2d(F.leaky_relu(down.main[0][0](x), 0.2), k3(last), last[0].bias, padding=1)
    torch.testing.assert_close(down(x), F.leaky_relu(F.avg_pool2d(main, 2) + down.skip[0](x), 0.2))


def begun(name, dtype, **changes):
    """A small task with its first draws, plain copies of its networks, and its real images [N, C, H, W]."""
    config = workload.of_recipe(name, **{"size": 16, "width": 4, "batch": 8, "gradient_cap": 0} | changes)
    task, plain = (workload.task(config, "cpu", dtype, kernels) for kernels in ("cpu", "torch"))
    task.draw(torch.Generator().manual_seed(0))
    real = task.batches.images[task.batches.order[0]]
    real = torch.where(task.mirror, real.flip(2), real).permute(0, 3, 1, 2) / 127.5 - 1
    return task, plain.g, plain.d, real


def assert_stepped_to(task, g, d):
    before = copy.deepcopy([list(task.g.parameters()), list(task.d.parameters())])
    task.step(*task.variant(0))
    for old, ours, theirs in zip(before, (task.g, task.d), (g, d), strict=True):
        old, ours, theirs = (
            torch.cat([w.flatten() for w in ws]) for ws in (old, ours.parameters(), theirs.parameters())
        )
        assert (ours - theirs).norm() < 1e-4 * (theirs - old).norm()


def descend(optimizer, loss):
    weights = optimizer.param_groups[0]["params"]
    for weight, grad in zip(weights, torch.autograd.grad(loss, weights, retain_graph=True), strict=True):
        weight.grad = grad
    return optimizer


def test_5x5_updates_both_networks_from_one_pass_with_dropout_and_flipped_labels(float64):
    task, g, d, real = begun("dcgan-5x5", float64)
    kept = task.dropout_mask.permute(0, 1, 4, 2, 3)
    assert kept.double().mean() == pytest.approx(0.5, abs=0.02) and 0 < task.flipped.sum() < 8
    on_real, on_fake = d(2 * kept[0] * real).sigmoid(), d(2 * kept[1] * g(task.latents[0])).sigmoid()
    loss_d = -torch.where(task.flipped, 1 - on_real, on_real).log().mean() - (1 - on_fake).log().mean()
    losses = {d: loss_d, g: -on_fake.log().mean()}
    for each in [
        descend(torch.optim.Adam(net.parameters(), 8e-5, (0.5, 0.999)), losses[net]) for net in losses
    ]:
        each.step()
    assert_stepped_to(task, g, d)
    torch.testing.assert_close(task.metrics, torch.stack([*losses.values(), on_real.mean(), on_fake.mean()]))


def test_3x3_updates_d_and_then_g_through_it(float64):
    task, g, d, real = begun("dcgan-3x3", float64)
    fake = g(task.latents[0])
    loss_d = -d(real).sigmoid().log().mean() - (1 - d(fake).sigmoid()).log().mean()
    descend(torch.optim.Adam(d.parameters(), 2e-4, (0.5, 0.999)), loss_d).step()
    descend(torch.optim.Adam(g.parameters(), 2e-4, (0.5, 0.999)), -d(fake).sigmoid().log().mean()).step()
    assert_stepped_to(task, g, d)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("constraint", [{}, {"penalty": "none", "clip": 0.05}])
def test_the_wgan_takes_sgd_steps_on_the_whole_batch_under_either_constraint(constraint, accumulate, float64):
    task, g, d, real = begun("resnet-wgan", float64, accumulate=accumulate, **constraint)
    fake = torch.cat([g(part) for part in task.latents[0].split([2, 3, 3] if accumulate == 3 else 8)])
    loss_d = d(fake).mean() - d(real).mean()
    if not constraint:
        between = (fake + task.mix * (real - fake)).detach().requires_grad_()
        (slope,) = torch.autograd.grad(d(between).sum(), between, create_graph=True)
        loss_d = loss_d + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()
    descend(torch.optim.SGD(d.parameters(), 1e-3), loss_d).step()
    for weight in d.parameters() if constraint else ():
        weight.data.clamp_(-0.05, 0.05)
    descend(torch.optim.SGD(g.parameters(), 1e-3), loss_g := -d(fake).mean()).step()
    assert_stepped_to(task, g, d)
    torch.testing.assert_close(task.metrics[1], loss_g)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_only_a_gradient_over_the_cap_is_shortened(dtype):
    for length, moved in ((3, 3), (40, 5)):
        layer = nn.Linear(4, 1, bias=False)
        optimizer = Optimizer(layer, UpdateRule(1.0, 0.0, None, gradient_cap=5), dtype, False)
        optimizer.scalars.get("scale", torch.ones(())).fill_(8)
        before = optimizer.flat[0].clone()
        optimizer.backward(layer.weight.float().sum() * length / 2)
        optimizer.update()
        assert (optimizer.flat[0] - before).norm().item() == pytest.approx(moved, rel=1e-4)


def test_the_lsgan_layers_and_settings():
    config = workload.of_recipe("colorize-lsgan")
    assert (config.size, config.batch, config.epochs, config.lr_g, config.lr_d) == (
        (256, 256),
        12,
        50,
        2e-4,
        2e-4,
    )
    with torch.device("meta"):
        g, d = generator(config), discriminator(config)
        assert layers(g, torch.empty(2, 1, 256, 256)) == [
            "k3s1 64x256x256 BN leaky0.1",
            "k3s1 128x128x128 BN leaky0.1",
            "Tk4s2 64x256x256 BN leaky0.2",
            "k1s1 64x256x256 BN leaky0.1",
            "k3s1 3x256x256 Tanh",
        ]
        assert layers(d, torch.empty(2, 3, 256, 256)) == [
            "k4s2 64x128x128 leaky0.2",
            "k4s2 128x64x64 BN leaky0.2",
            "k1s1 128x64x64 BN leaky0.2",
            "k4s2 256x32x32 BN leaky0.2",
            "k4s2 512x16x16 BN leaky0.2",
            "k4s2 1024x8x8 BN leaky0.2",
            "k8s1 1024x1x1 leaky0.2",
            "k1s1 256x1x1 leaky0.2",
            "k1s1 1x1x1",
        ]
    biased = [[m.bias is not None for m in net.modules() if hasattr(m, "kernel_size")] for net in (g, d)]
    assert biased == [[True] * 5, [False] * 6 + [True] * 3]


def test_lsgan_updates_g_first_and_then_d_on_fresh_noise(float64):
    task, g, d, real = begun("colorize-lsgan", float64)
    grey = (real * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True)
    later, first = task.latents
    assert 0 <= first.min() < first.max() < 1 and not torch.equal(first, later)
    assert 0 < d(real).min() < d(real).max() < 1
    adam_g, adam_d = (torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999)) for net in (g, d))
    descend(adam_g, (d(g(grey, first)) - 1).square().mean()).step()
    descend(adam_d, (d(real) - 1).square().mean() + d(g(grey, later)).square().mean()).step()
    assert_stepped_to(task, g, d)


@pytest.mark.parametrize("size", [28, 32])
def test_the_ss_dcgan_layers_and_settings(size):
    config = workload.of_recipe("ss-dcgan", size=size)
    assert (config.batch, config.labelled_batch, config.g_updates) == (32, 32, 3)
    assert (config.optimizer, config.lr_g, config.lr_d) == ("adam", 1e-4, 1e-4)
    with torch.device("meta"):
        g = layers(generator(config, 10), torch.empty(2, 100 + 10))
        d = layers(discriminator(config, 10), torch.empty(2, 3, size, size))
    dense = ["x1x1" in row for row in g + d]
    assert dense == [True] * 2 + [False] * 5 + [False] * 7 + [True] * 2
    assert all(row.startswith("T") for row in g[2:]) and g[-1].endswith(f" 3x{size}x{size} Tanh")
    assert d[-1] == "k1s1 11x1x1"


def test_ss_dcgan_updates_the_classifier_once_and_then_g_three_times(float64):
    config = workload.of_recipe("ss-dcgan", size=16, width=4, batch=8, labelled_batch=6)
    task, plain = (workload.task(config, "cpu", float64, kernels) for kernels in ("cpu", "torch"))
    task.draw(torch.Generator().manual_seed(0))
    g, d = plain.g, plain.d
    images = task.examples[task.picks], task.batches.images[task.batches.order[0]]
    labelled, unlabelled = (each.permute(0, 3, 1, 2) / 127.5 - 1 for each in images)
    known, real, fake = (
        d(torch.cat([labelled, unlabelled, g(task.latents[0])]))[1].softmax(1).split([6, 8, 6])
    )
    loss_d = F.nll_loss(known.log(), task.labels[task.picks])
    loss_d = loss_d - (1 - real[:, -1]).log().mean() - fake[:, -1].log().mean()
    adam_g, adam_d = (torch.optim.Adam(net.parameters(), 1e-4, (0.5, 0.999)) for net in (g, d))
    descend(adam_d, loss_d).step()
    assert len(task.latents) == 3
    for latents in task.latents:
        generated = d(torch.cat([unlabelled[:6], g(latents)]))[1].softmax(1)[6:, -1]
        descend(adam_g, -(1 - generated).log().mean()).step()
    assert_stepped_to(task, g, d)
