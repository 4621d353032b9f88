"""The generator and the discriminator: what every family shares, around the blocks of the one chosen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ganforge.config.settings import Config
from ganforge.nets import classifiers, dcgan, lsgan, resnet, unet
from ganforge.nets.aid import Aid
from ganforge.nets.layers import ClassVectors, SpectralNorm

PROJECTION = 63  # D's outputs that the class weighs; with the plain score they fill a tile of 64
# G's class vectors start small. All images of a class pull its weights one way, while latents pull every way,
# so vectors as long as a latent soon drown it, and G draws one picture for each class.
CLASS_START = 0.03
FAMILIES = {
    "dcgan": (dcgan.generator, dcgan.discriminator),
    "dcgan-3x3": (dcgan.generator, dcgan.discriminator_3x3),
    "dcgan-5x5": (dcgan.generator_5x5, dcgan.discriminator_5x5),
    "resnet": (resnet.generator, resnet.discriminator),
}
# A `Classifier` judges these.
SEMI = {"semi": dcgan.generator, "semi-relu": dcgan.generator, "ss-dcgan": classifiers.published_generator}
PAIRED = {"unet": (unet.UNet, unet.discriminator), "lsgan": (lsgan.Shallow, lsgan.discriminator)}


class Generator(nn.Module):
    """latents: [N, Z] -> images: [N, C, H, W] in [-1, 1]. A size that doubling overshoots is cropped.

    With `classes`, a learned vector for each image's label is appended to its latent. A classifier's
    generator takes no labels, but that of `ss-dcgan` has one more latent value for each class.
    """

    def __init__(self, config: Config, classes: int = 0) -> None:
        super().__init__()
        self.width, self.height = config.size
        self.noise_shape = (config.latent + classes * (config.network == "ss-dcgan"),)
        classes *= config.network not in SEMI
        blocks = SEMI.get(config.network) or FAMILIES[config.network][0]
        self.blocks = blocks(config, self.noise_shape[0] * (2 if classes else 1))
        self.classes = ClassVectors(classes, config.latent, CLASS_START) if classes else None

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.classes:
            latents = torch.cat([latents, self.classes(labels)], 1)
        # With the strides of channels-last, as the weight has, or Inductor expects another layout of cuDNN.
        images = self.blocks(latents[:, None, None].permute(0, 3, 1, 2))
        spare_h, spare_w = images.shape[2] - self.height, images.shape[3] - self.width
        if spare_h or spare_w:
            images = images.narrow(2, spare_h // 2, self.height).narrow(3, spare_w // 2, self.width)
        return images


def generator(config: Config, classes: int = 0) -> Generator | unet.UNet | lsgan.Shallow:
    """Each has the `noise_shape` of one image's random numbers."""
    return PAIRED[config.network][0](config) if config.network in PAIRED else Generator(config, classes)  # type: ignore[return-value]


class Discriminator(nn.Module):
    """images: [N, C, H, W] -> scores: [N], or [N, P] of patches.

    `groups` and `twice` are those of `BlockChain`.
    With `classes`, the score gains the product of further outputs and the label's vector
    (Miyato and Koyama 2018). An `aided` call gives [N, 4]: its own score and the `Aid`'s three.
    """

    def __init__(self, config: Config, classes: int = 0) -> None:
        super().__init__()
        outputs = 1 + PROJECTION * bool(classes)
        self.blocks = (FAMILIES | PAIRED)[config.network][1](config, outputs)
        self.aid = None if config.aid == "none" else Aid(config, outputs)
        self.classes = ClassVectors(classes, PROJECTION, PROJECTION**-0.5) if classes else None
        if config.d_norm == "spectral":
            for conv in [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]:
                if list(conv.parameters()):
                    register_parametrization(conv, "weight", SpectralNorm(conv.weight))
        self.bounded, self.channels = config.d_norm == "spectral", config.channels

    def forward(
        self, images: Tensor, labels: Tensor | None = None, groups: int = 1, twice: bool = False,
        aided: bool = False,
    ) -> Tensor:  # fmt: skip
        out = self.blocks(images, groups, twice).flatten(2)  # [N, outputs, scores]
        if aided and self.aid:
            out = torch.cat([out, self.aid(images[:, : self.channels], groups)], 2)
        if not self.classes:
            return out.squeeze(1, 2)
        vectors = self.classes(labels)[..., None]
        return (
            out[:, 0] + (out[:, 1:] * (F.normalize(vectors) if self.bounded else vectors)).sum(1)
        ).squeeze(1)


def discriminator(config: Config, classes: int = 0) -> nn.Module:
    return (classifiers.Classifier if config.network in SEMI else Discriminator)(config, classes)


class Nets(NamedTuple):
    """Each makes a new network from the settings and the number of classes."""

    generator: Callable[[Config, int], Any]
    discriminator: Callable[[Config, int], nn.Module]


BUILT_IN = Nets(generator, discriminator)
