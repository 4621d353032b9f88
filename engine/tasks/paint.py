"""The task `paint`: a defect under a mask. A training picture is a crop of a photo, and then its mask.

G is given a real defect's mask and code, and its surface with the defect erased. D compares what it draws
with that very crop, so the two differ only in the defect and its seam.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.batches import Batches, take
from ganforge.export.latents import latents as seeded_latents
from ganforge.metrics import detection
from ganforge.metrics.paint_monitor import PaintMonitor
from ganforge.models.generator import batch_length
from ganforge.nets.painter import erased
from ganforge.runs.checkpoint import Header
from ganforge.tasks.adversarial import Adversarial, Batch
from ganforge.tasks.shipping import OnnxForm, scenes

PRIOR_IMAGES = 1024  # that the prior is fitted to
MONITOR_IMAGES = 64
THUMBNAIL_CELL = 2  # pixels


def _parts(pictures: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the photos [N, C, H, W] and the masks of pictures [N, H, W, C + 1] in [-1, 1]."""
    planes = pictures.permute(0, 3, 1, 2)
    return planes[:, :-1], planes[:, -1:] > 0


class Painted(nn.Module):
    """Takes uint8 images [N, H, W, C] and masks [N, H, W, 1], latents and labels to uint8 images."""

    def __init__(self, painter: nn.Module) -> None:
        super().__init__()
        self.painter = painter
        self.eval()

    def forward(self, image: Tensor, mask: Tensor, latent: Tensor, label: Tensor) -> Tensor:
        surface, marked = (each.float().permute(0, 3, 1, 2) for each in (image, mask))
        levels = (self.painter(surface / 127.5 - 1, marked > 0, latent, label) + 1) * 127.5
        return levels.permute(0, 2, 3, 1).round().clamp(0, 255).to(torch.uint8)


class Paint(Adversarial):
    def draw_latents(self, rng: torch.Generator) -> None:
        self.latents.normal_(generator=rng)

    def generate(self, real: Tensor, labels: Tensor | None, latents: Tensor, rows: slice) -> Batch:
        photos, masks = _parts(real)
        surfaces, codes, _ = erased(photos, masks)
        fake = self.g(surfaces, masks, latents, labels, codes)
        error = F.avg_pool2d(fake - photos, THUMBNAIL_CELL).square().mean()
        loss = self.config.thumbnail_weight * error / masks.float().mean().clamp(min=0.01)
        fake = torch.cat([fake.permute(0, 2, 3, 1).to(real.dtype), real[..., -1:]], 3)
        return Batch(real, fake, labels, rows, loss.to(self.metrics.dtype))

    def fit(self, whole: Batches, count: int, inherited: bool) -> None:
        """Fits the critic, and then the prior to the codes of real defects."""
        super().fit(whole, count, inherited)
        count, length = min(count, PRIOR_IMAGES), batch_length(*self.config.size)
        batches = (take(whole, first, min(length, count - first)) for first in range(0, count, length))
        parts = [(*erased(*_parts(pictures / 127.5 - 1))[1:], labels) for pictures, labels in batches]
        self.g.fit(*map(torch.cat, zip(*parts, strict=True)), torch.Generator().manual_seed(self.config.seed))

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        photos, masks = _parts(self.first_images(count) / 127.5 - 1)
        surfaces, codes, _ = erased(photos, masks)
        return surfaces, masks, *super().calibration(count), self.first_labels(count), codes

    def monitor(self, header: Header) -> PaintMonitor:
        pictures = self.first_images(MONITOR_IMAGES)
        surfaces = (erased(*_parts(pictures / 127.5 - 1))[0].permute(0, 2, 3, 1) + 1) * 127.5
        arrays = pictures, surfaces.round().clamp(0, 255).byte(), self.first_labels(MONITOR_IMAGES)
        return PaintMonitor(*(each.contiguous().cpu().numpy() for each in arrays), device=self.device)

    @staticmethod
    def shipped(net: nn.Module, config: Config) -> nn.Module:
        return Painted(net)

    @staticmethod
    def onnx_form(header: Header, precision: str) -> OnnxForm:
        config, last, cases = header.config, len(header.classes) - 1, []
        for count, height, width in ((3, 75, 131), (1, 7, 7), (1, 129, 64)):
            mask = (scenes(count, height, width, 1)[0] > 150).byte() * 255
            latent = torch.from_numpy(seeded_latents(0, range(count), config.latent))
            label = torch.linspace(last, 0, count).round().long()
            cases.append([*scenes(count, height, width, config.channels), mask, latent, label])
        inputs = {"image": "0..255", "mask": "0 or 255", "latent": "normal(0, 1)", "label": f"0..{last}"}
        facts = {"size": config.size, "shapes": header.shapes}
        return OnnxForm(inputs, {"output": "0..255"}, cases, any_size=True, metadata=facts)

    evaluate = staticmethod(detection.evaluate)
