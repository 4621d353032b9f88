"""A small classifier, trained from nothing, by which generated images are judged and put to use."""

from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.dataset import open_dataset
from ganforge.export.latents import latents
from ganforge.models.generator import Model

SIDE, BATCH = 64, 64


class Labelled(NamedTuple):
    images: Tensor  # uint8 [N, H, W, C]
    labels: Tensor


def real(data: str | Path, config: Config, classes: tuple[str, ...]) -> Labelled:
    """As a run with these settings sees it. A label is a place in `classes`."""
    with closing(
        open_dataset(data, config.updated({"loader": "resident"}), device="cpu", say=print)
    ) as found:
        batches = found.batches(1, 0)
        return Labelled(batches.images, torch.tensor(list(map(classes.index, found.classes)))[batches.labels])


def generated(model: Model, labels: Tensor, seed: int) -> Labelled:
    parts = model.render(latents(seed, range(len(labels)), model.latent), labels.numpy())
    return Labelled(torch.from_numpy(np.concatenate(list(parts))), labels)


def _inputs(images: Tensor) -> Tensor:
    x = images.permute(0, 3, 1, 2) / 127.5 - 1
    return F.avg_pool2d(x, -(-max(x.shape[2:]) // SIDE))


def _moved(x: Tensor, flip: bool) -> Tensor:
    """The usual augmentation, which generated images must improve on: small affine maps, and a mirror."""
    maps = torch.eye(2, 3) + 0.12 * (2 * torch.rand(len(x), 2, 3) - 1)
    maps[:, :, 0] *= 1 - 2 * flip * torch.randint(2, (len(x), 1))
    grid = F.affine_grid(maps, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


class Classifier:
    """Each of `sets` gives an equal part of every batch."""

    def __init__(self, sets: list[Labelled], classes: int, steps: int, seed: int, flip: bool = False) -> None:
        torch.manual_seed(seed)
        blocks = (
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in pairwise((sets[0].images.shape[3], 16, 32, 64, 128, 128))
        )
        self.body = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(128, classes)
        net = nn.Sequential(self.body, self.head).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps)
        inputs = [Labelled(_inputs(each.images), each.labels) for each in sets]
        for _ in range(steps):
            rows = [torch.randint(len(each.labels), (BATCH // len(sets),)) for each in sets]
            x, y = (torch.cat([each[i][at] for each, at in zip(inputs, rows, strict=True)]) for i in (0, 1))
            optimizer.zero_grad()
            F.cross_entropy(net(_moved(x, flip)), y).backward()
            optimizer.step()
            schedule.step()
        net.eval().requires_grad_(False)

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([self.body(_inputs(part)) for part in images.split(256)])

    def right(self, judged: Labelled) -> Tensor:
        return (self.head(self.features(judged.images)).argmax(1) == judged.labels).float()
