"""The task `generate`: images from noise."""

import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.order import in_proportion
from ganforge.export.latents import latents as seeded_latents
from ganforge.metrics import sets
from ganforge.metrics.monitor import Monitor
from ganforge.models.generator import batch_length
from ganforge.runs.checkpoint import Header
from ganforge.tasks.adversarial import Adversarial, Batch
from ganforge.tasks.losses import energy
from ganforge.tasks.shipping import OnnxForm

RANGE_BATCHES, RANGE_SEED = 8, 1  # int8 takes its ranges from other images than those it is checked on


class Pixels(nn.Module):
    """Latents [N, Z], and labels [N] if the model has classes, to uint8 images [N, H, W, C]."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator
        self.eval()

    def forward(self, latent: Tensor, label: Tensor | None = None) -> Tensor:
        levels = (self.generator(latent, label) + 1) * 127.5
        return levels.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _inputs(header: Header, seed: int, batches: int) -> list[tuple[Tensor, ...]]:
    """Returns batches of latents, with labels that are spread over the classes from the last to the first."""
    count = max(5, batch_length(*header.config.size) // 2)
    inputs = [torch.from_numpy(seeded_latents(seed, range(batches * count), header.config.latent))]
    if header.classes:
        inputs.append(torch.linspace(len(header.classes) - 1, 0, batches * count).round().long())
    return list(zip(*(each.split(count) for each in inputs), strict=True))


class Generate(Adversarial):
    def draw_latents(self, rng: torch.Generator) -> None:
        self.latents.normal_(generator=rng)

    def generate(self, real: Tensor, labels: Tensor | None, latents: Tensor, rows: slice) -> Batch:
        fake, weight = self.g(latents, labels).permute(0, 2, 3, 1), self.config.energy_weight
        return Batch(real, fake, labels, rows, weight * energy(real, fake, labels) if weight else 0)

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        if not self.classes:
            return super().calibration(count)
        labels = torch.tensor(in_proportion(self.data.counts, count), device=self.device)
        return *super().calibration(count), labels

    def monitor(self, header: Header) -> Monitor:
        count = None if self.config.fit == "patch" else header.count
        return Monitor(self.batches, count, list(self.data.counts), self.config.flip)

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
