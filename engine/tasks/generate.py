"""The task `generate`: images from noise."""

import functools
import operator
from collections.abc import Iterator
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
from ganforge.nets.augment import WARP_DRAWS, draw_warps
from ganforge.nets.codes import blending, turn
from ganforge.nets.families import discriminator
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.runtime.host import true_fp32
from ganforge.tasks.adversarial import Adversarial, Batch
from ganforge.tasks.losses import energy
from ganforge.tasks.shipping import OnnxForm

PRIOR_IMAGES = 4096  # the most that the coder and the prior are fitted to
VIEWS = 4  # of each image among them, if it is mirrored or warped
LEVEL_IMAGES = 64
# D pulls a blend towards one of its photos, and thin strokes towards a few shapes. To hold against that, the
# thumbnail's weight grows with the blend's turn, and by a power of the levels' gain.
BLEND_PULL, GAIN_PULL = 2.8, 1.5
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
        return levels.round().clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)  # TensorRT has no inner uint8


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
    def allocate(self) -> None:
        super().allocate()
        config, lengths = self.config, {rows.stop - rows.start for rows in self.passes}
        self.turn = turn(config, self.data.count)
        self.blends = {n: blending(n, self.turn).to(self.device, self.dtype) for n in lengths if self.turn}
        dithered = config.standardise and config.critic != "none"
        self.dither = self.latents.new_zeros(*config.size[::-1], config.channels) if dithered else None

    def draw_latents(self, rng: torch.Generator) -> None:
        self.latents.normal_(generator=rng)
        if self.dither is not None:
            self.dither.normal_(generator=rng)

    def generate(self, real: Tensor, labels: Tensor | None, latents: Tensor, rows: slice) -> Batch:
        config, extra_loss = self.config, list[Tensor]()
        dither = None if self.dither is None else self.dither * self.g.levels.dither
        batch = Batch(self.as_judged(real), real, labels, rows, 0, self.blends.get(len(real)), dither)
        codes = [batch.aims(self.d.coder(self.d.describe(real)))] if config.code_length else []
        fake = self.as_judged(self.g(latents, labels, *codes).permute(0, 2, 3, 1))
        if codes and config.thumbnail_weight:
            error = self.d.coder.thumbnail(fake - batch.aims(batch.real)).to(self.metrics.dtype)
            weight = config.thumbnail_weight * (1 + BLEND_PULL * self.turn)
            weight *= self.g.levels.gain**GAIN_PULL if config.standardise else 1
            extra_loss.append(weight * error.square().mean())
        if config.energy_weight:
            extra_loss.append(config.energy_weight * energy(batch.real, fake, labels))
        return batch._replace(
            fake=fake, extra_loss=functools.reduce(operator.add, extra_loss) if extra_loss else 0
        )

    def fit(self, whole: Batches, count: int, inherited: bool) -> None:
        """Fits the levels and the coder, unless G already knows them, and then the prior."""
        config = self.config
        if config.standardise and not inherited:
            self.g.levels.fit(take(whole, 0, min(count, LEVEL_IMAGES))[0] / 127.5 - 1)
        super().fit(whole, count, inherited)
        if not config.code_length:
            return
        rng, count = torch.Generator().manual_seed(config.seed), self.data.count or PRIOR_IMAGES
        parts = [(self.d.describe(images), labels) for images, labels in self._views(whole, count, rng)]
        descriptions, labels = map(torch.cat, zip(*parts, strict=True))
        if not inherited:
            self.d.coder.fit(descriptions)
        self.g.prior.fit(self.d.coder(descriptions), labels if self.classes else None, rng, count)

    def _views(self, whole: Batches, count: int, rng: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields batches of real images and their labels, mirrored and warped as in training."""
        config, length = self.config, batch_length(*self.config.size)
        count = min(count * (VIEWS if config.flip or any(config.warps()) else 1), PRIOR_IMAGES)
        for first in range(0, count, length):
            images, labels = take(whole, first, min(length, count - first))
            mirror = torch.rand(len(images), 1, 1, 1, generator=rng) < 0.5
            draw_warps(warps := torch.empty(len(images), WARP_DRAWS), config.warp_share, rng)
            yield self.viewed(images, mirror.to(self.device), warps.to(self.device)), labels

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        if not self.classes:
            return super().calibration(count)
        labels = torch.tensor(in_proportion(self.data.counts, count), device=self.device)
        return *super().calibration(count), labels

    def monitor(self, header: Header) -> Monitor:
        config, count = self.config, self.data.count
        pretrained = self._pooled if config.code_length and config.critic != "none" else None
        monitor = Monitor(self.batches, count, list(self.data.counts), config.flip, pretrained)
        if config.code_length and count:  # told of each image, G might learn a small set by heart
            monitor.watch_for_copies(self.batches, min(count, WATCHED_IMAGES))
        return monitor

    def _pooled(self, images: Tensor) -> Tensor:
        """Returns the backbone's part of the descriptions of uint8 [N, H, W, C]."""
        descriptions = self.d.describe((images.to(self.device) / 127.5 - 1).to(self.dtype))
        return descriptions[:, self.d.coder.parts[0] :].float().cpu()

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
