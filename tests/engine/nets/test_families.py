import random

import pytest
import torch

from bench import workload
from ganforge.config.tasks import network_names
from ganforge.nets.families import FAMILIES, discriminator, generator


def test_the_layers_are_radfords():
    g, d = generator(workload.config()), discriminator(workload.config())
    widths = [512, 256, 128, 64, 3]
    assert [b[0].weight.shape for b in g.blocks] == [
        (a, b, 4, 4) for a, b in zip([100, *widths], widths, strict=False)
    ]
    assert [b[0].weight.shape[0] for b in d.blocks] == [64, 128, 256, 512, 1]
    assert [sum(p.numel() for p in net.parameters()) for net in (g, d)] == [3_576_704, 2_765_568]
    assert [type(b[-1]).__name__ for b in g.blocks] == ["ReLU"] * 4 + ["Tanh"]
    assert [(len(b), b[-1].negative_slope) for b in list(d.blocks)[:4]] == [
        (2, 0.2),
        (3, 0.2),
        (3, 0.2),
        (3, 0.2),
    ]
    assert g.blocks[1][0].weight.std().item() == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize(
    "size",
    [
        (4, 4),
        (28, 28),
        (100, 100),
        (512, 512),
        (311, 171),
        *(tuple(random.Random(n).sample(range(4, 200), 2)) for n in range(8)),
    ],
)
@pytest.mark.parametrize("network", ["dcgan", "dcgan-3x3", "dcgan-5x5", "resnet"])
def test_any_size(network, size):
    config = workload.config(size=size, channels=1, network=network)
    with torch.device("meta"):
        images = generator(config)(torch.empty(2, config.latent))
        assert images.shape == (2, 1, size[1], size[0])
        assert discriminator(config)(images).shape == (2,)


def test_every_network_of_a_task_has_a_family():
    assert {*FAMILIES, "own"} == {*network_names()}
