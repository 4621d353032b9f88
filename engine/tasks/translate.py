"""The tasks `colorize` and `translate`: an image from an image.

A training picture holds the target's channels, and then any input's.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.metrics import paired
from ganforge.metrics.pair_monitor import PairMonitor
from ganforge.models.translator import untrained
from ganforge.nets.any_size import AnySize
from ganforge.nets.colour import luma
from ganforge.runs.checkpoint import Header
from ganforge.tasks.adversarial import Adversarial, Batch
from ganforge.tasks.shipping import OnnxForm, scenes


def halves(pictures: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """Returns the inputs and targets of [N, H, W, C]. A photo alone is the target of its own brightness."""
    targets = pictures[..., :channels]
    return pictures[..., channels:] if pictures.shape[3] > channels else luma(targets, 3), targets


class Translate(Adversarial):
    def draw_latents(self, rng: torch.Generator) -> None:
        self.latents.uniform_(generator=rng)

    def generate(self, real: Tensor, labels: Tensor | None, latents: Tensor, rows: slice) -> Batch:
        config = self.config
        inputs, targets = halves(real, config.channels)
        fake = self.g(inputs.permute(0, 3, 1, 2), latents).permute(0, 2, 3, 1)
        error = (fake - targets).to(self.metrics.dtype)
        terms = ((config.l1_weight, torch.abs), (config.l2_weight, torch.square))
        pixel_loss = sum(weight * measure(error).mean() for weight, measure in terms if weight)
        if config.judged_channels() > config.channels:
            return Batch(real, torch.cat([fake, inputs], 3), None, rows, pixel_loss)
        return Batch(targets, fake, None, rows, pixel_loss)

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        inputs, _ = halves(self.first_images(count) / 127.5 - 1, self.config.channels)
        return (inputs.permute(0, 3, 1, 2),)

    def monitor(self, header: Header) -> PairMonitor:
        both = halves(torch.from_numpy(np.stack(self.data.validation)).float(), self.config.channels)
        inputs, targets = (each.round().byte().contiguous().numpy() for each in both)
        return PairMonitor(
            inputs, targets, untrained(inputs, header.mean, self.config.task).values(), self.device
        )

    @staticmethod
    def shipped(net: nn.Module, config: Config) -> nn.Module:
        return AnySize(net, config)

    @staticmethod
    def onnx_form(header: Header, precision: str) -> OnnxForm:
        config = header.config
        width, height = config.size
        shapes = ((5, height + 67, width + 131), (1, 7, 7), (1, 2 * height + 1, width))
        cases = [scenes(*shape, config.input_channels) for shape in shapes]
        facts = {"size": config.size, "mean": header.mean, "identity": header.identity()}
        return OnnxForm({"image": "0..255"}, {"output": "0..255"}, cases, any_size=True, metadata=facts)

    evaluate = staticmethod(paired.evaluate)
