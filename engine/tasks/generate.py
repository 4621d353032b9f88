"""The task `generate`: images from noise."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.batches import Batches, take
from ganforge.data.loaders.order import in_proportion
from ganforge.export.latents import latents as seeded_latents
from ganforge.metrics import sets
from ganforge.metrics.monitor import Monitor
from ganforge.models.generator import Codec, batch_length
from ganforge.nets.families import discriminator
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.runtime.host import true_fp32
from ganforge.tasks.adversarial import Adversarial, Batch
from ganforge.tasks.losses import energy
from ganforge.tasks.shipping import OnnxForm

PRIOR_IMAGES = 4096  # the most that the coder and the prior are fitted to
WATCHED_IMAGES = 2048  # the most that samples are compared with in training
RANGE_BATCHES, RANGE_SEED = 8, 1  # int8 takes its ranges from other images than those it is checked on


class Pixels(nn.Module):
    """Latents [N, Z], and labels [N] if the model has classes, to uint8 images [N, H, W, C]."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator
        self.eval()

    def forward(self, latent: Tensor, label: Tensor | None = None, **codes: Tensor) -> Tensor:
        levels = (self.generator(latent, label, **codes) + 1) * 127.5
        return levels.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _inputs(header: Header, seed: int, batches: int) -> list[tuple[Tensor, ...]]:
    """Returns batches of latents, with labels that are spread over the classes from the last to the first."""
    count = max(5, batch_length(*header.config.size) // 2)
    inputs = [torch.from_numpy(seeded_latents(seed, range(batches * count), header.config.latent))]
    if header.classes:
        inputs.append(torch.linspace(len(header.classes) - 1, 0, batches * count).round().long())
    return list(zip(*(each.split(count) for each in inputs), strict=True))


def codec(net: nn.Module, header: Header, run: Run, device: torch.device) -> Codec:
    """Returns a run's way from photos to codes, and from codes to pictures."""

    @functools.cache
    def d() -> Any:
        with torch.random.fork_rng([]):
            built = discriminator(header.config, len(header.classes))
        built.load_state_dict(run.load("last", "d.buffer.")[1], strict=False)  # the coder never changes
        return built

    @torch.no_grad()
    def encode(images: np.ndarray) -> np.ndarray:
        return d().coder(d().describe(torch.tensor(images) / 127.5 - 1)).numpy()

    @torch.no_grad()
    def draw(*arrays: np.ndarray) -> np.ndarray:
        codes, *inputs = (torch.tensor(each, device=device) for each in arrays)
        with true_fp32(device):
            return Pixels(net)(*inputs, codes=codes).contiguous().cpu().numpy()

    return Codec(encode, draw)


class Generate(Adversarial):
    def draw_latents(self, rng: torch.Generator) -> None:
        self.latents.normal_(generator=rng)

    def generate(self, real: Tensor, labels: Tensor | None, latents: Tensor, rows: slice) -> Batch:
        config, extra_loss = self.config, list[Tensor]()
        codes = [self.d.coder(self.d.describe(real))] if config.code_length else []
        fake = self.g(latents, labels, *codes).permute(0, 2, 3, 1)
        if codes and config.thumbnail_weight:
            error = self.d.coder.thumbnail(fake - real).to(self.metrics.dtype)
            extra_loss.append(config.thumbnail_weight * error.square().mean())
        if config.energy_weight:
            extra_loss.append(config.energy_weight * energy(real, fake, labels))
        return Batch(
            real, fake, labels, rows, functools.reduce(operator.add, extra_loss) if extra_loss else 0
        )

    def fit(self, whole: Batches, count: int, inherited: bool) -> None:
        """Fits the coder, unless G already knows its codes, and then the prior."""
        super().fit(whole, count, inherited)
        config, descriptions, labels = self.config, [], []
        if not config.code_length:
            return
        count = PRIOR_IMAGES if config.fit == "patch" else min(count, PRIOR_IMAGES)
        length = batch_length(*config.size)
        for first in range(0, count, length):
            images, classes = take(whole, first, min(length, count - first))
            images = (images / 127.5 - 1).to(self.dtype)
            for each in (images, images.flip(2)) if config.flip else (images,):
                descriptions.append(self.d.describe(each))
                labels.append(classes)
        if not inherited:
            self.d.coder.fit(torch.cat(descriptions))
        rng = torch.Generator().manual_seed(config.seed)
        self.g.prior.fit(
            self.d.coder(torch.cat(descriptions)), torch.cat(labels) if self.classes else None, rng
        )

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        if not self.classes:
            return super().calibration(count)
        labels = torch.tensor(in_proportion(self.data.counts, count), device=self.device)
        return *super().calibration(count), labels

    def monitor(self, header: Header) -> Monitor:
        count = None if self.config.fit == "patch" else header.count
        monitor = Monitor(self.batches, count, list(self.data.counts), self.config.flip)
        if self.config.code_length and count:  # told of each image, G soon learns a small set by heart
            monitor.watch_for_copies(self.batches, min(count, WATCHED_IMAGES))
        return monitor

    @staticmethod
    def shipped(net: nn.Module, config: Config) -> nn.Module:
        return Pixels(net)

    @staticmethod
    def onnx_form(header: Header, precision: str) -> OnnxForm:
        inputs = {"latent": "normal(0, 1)"}
        if header.classes:
            inputs["label"] = f"0..{len(header.classes) - 1}"
        typical = _inputs(header, RANGE_SEED, RANGE_BATCHES) if precision == "int8" else []
        return OnnxForm(inputs, {"image": "0..255"}, _inputs(header, 0, 1), typical)

    evaluate = staticmethod(sets.evaluate)
