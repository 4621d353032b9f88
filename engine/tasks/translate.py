"""An image from an image. A training picture holds the target's channels, and then any input's."""

import torch
from torch import Tensor

from ganforge.nets.colour import luma
from ganforge.tasks.adversarial import Adversarial, Seen


def halves(pictures: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """The inputs and the targets of [N, H, W, C]. A photo alone is the target of its own brightness."""
    targets = pictures[..., :channels]
    return pictures[..., channels:] if pictures.shape[3] > channels else luma(targets, 3), targets


class Translate(Adversarial):
    def noise(self, rng: torch.Generator) -> None:
        self.latents.uniform_(generator=rng)

    def answer(self, real: Tensor, labels: Tensor | None, noise: Tensor, part: slice) -> Seen:
        config, (inputs, targets) = self.config, halves(real, self.config.channels)
        fake = self.g(inputs.permute(0, 3, 1, 2), noise).permute(0, 2, 3, 1)
        error = (fake - targets).to(self.metrics.dtype)
        terms = ((config.l1_weight, torch.abs), (config.l2_weight, torch.square))
        cost = sum(weight * measure(error).mean() for weight, measure in terms if weight)
        if config.judged_channels() > config.channels:
            return Seen(real, torch.cat([fake, inputs], 3), None, part, cost)
        return Seen(targets, fake, None, part, cost)

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        return (halves(self.first(count) / 127.5 - 1, self.config.channels)[0].permute(0, 3, 1, 2),)
