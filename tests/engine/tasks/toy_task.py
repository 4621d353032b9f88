"""A whole new task in one file: it learns the negative of each photo."""

from torch import nn

from ganforge.tasks.generate import Generate, Pixels


class Negative(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, latent, label=None):
        return -self.net(latent, label)


class Negatives(Generate):
    """G learns the negatives, and the shipped model turns them back."""

    def generate(self, real, labels, latents, rows):
        return super().generate(-real, labels, latents, rows)

    @staticmethod
    def shipped(net, config):
        return Pixels(Negative(net))
