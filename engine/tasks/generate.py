"""Images from noise."""

import torch
from torch import Tensor

from ganforge.data.loaders.order import in_proportion
from ganforge.tasks.adversarial import Adversarial, Seen
from ganforge.tasks.losses import energy


class Generate(Adversarial):
    def noise(self, rng: torch.Generator) -> None:
        self.latents.normal_(generator=rng)

    def answer(self, real: Tensor, labels: Tensor | None, noise: Tensor, part: slice) -> Seen:
        fake, weight = self.g(noise, labels).permute(0, 2, 3, 1), self.config.energy_weight
        return Seen(real, fake, labels, part, weight and weight * energy(real, fake, labels))

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        labels = torch.tensor(in_proportion(self.counts, count), device=self.device)
        return (*super().calibration(count), *[labels] * bool(self.classes))
