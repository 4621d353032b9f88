"""Trains a generator and a discriminator of your own, and ships the generator.

python own_networks.py DATA RUN [STEPS]
"""

import sys

from torch import Tensor, nn

import ganforge


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense = nn.Linear(64, 128 * 4 * 4)
        self.body = nn.Sequential(
            *(nn.ConvTranspose2d(128, 64, 4, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()),
        )

    def forward(self, latents: Tensor) -> Tensor:  # [N, 64] -> [N, 3, 32, 32], from -1 to 1
        return self.body(self.dense(latents).view(-1, 128, 4, 4))


def discriminator() -> nn.Module:  # [N, 3, 32, 32] -> a logit each
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(32, 64, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(64, 128, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(128 * 4 * 4, 1)),
    )


def main(data: str, out: str, steps: str = "3000") -> None:
    g, d = Generator(), discriminator()
    run = ganforge.train(data, out, generator=g, discriminator=d, latent=64, steps=int(steps))
    file = ganforge.export(run, generator=g)
    ganforge.load(file, ganforge.Model).save(run / "sheet.png", 64, grid=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
