"""The table of network families, and the generator and discriminator that most of them share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ganforge.config.settings import Config
from ganforge.nets import dcgan, lsgan, resnet, unet
from ganforge.nets.aid import Aid
from ganforge.nets.classifiers import Classifier, published_generator
from ganforge.nets.codes import Coder, Prior
from ganforge.nets.critic import Critic
from ganforge.nets.layers import ClassVectors, SpectralNorm
from ganforge.nets.levels import Levels
from ganforge.nets.painter import Painter

PROJECTION = 63  # D's outputs that the class weighs; with the plain score they fill a tile of 64
# G's class vectors start small. All images of a class pull its weights one way, while latents pull every way,
# so vectors as long as a latent soon drown it, and G draws one picture for each class.
CLASS_START = 0.03
CODE_GAIN, NOISE_GAIN = 1.3, 0.5  # of the two parts of G's input
CODE_BLUR = 0.2  # the noise on a real image's code
Builder = Callable[[Config, int], Any]  # makes a module from the settings and a count of classes or channels


class Generator(nn.Module):
    """latents: [N, Z] -> images: [N, C, H, W], where -1 is black and 1 white.

    A size that doubling overshoots is cropped. `conditioning` is what the classes add to the latent: a
    learned vector for each image's label, one more random value for each class, or nothing.
    """

    def __init__(
        self, blocks: Builder, config: Config, classes: int = 0,
        conditioning: Literal["vector", "noise", "none"] = "vector",
    ) -> None:  # fmt: skip
        super().__init__()
        self.width, self.height = config.size
        self.noise_shape = (config.latent + (classes if conditioning == "noise" else 0),)
        classes = classes if conditioning == "vector" else 0
        self.blocks = blocks(config, self.noise_shape[0] * (2 if classes else 1))
        self.classes = ClassVectors(classes, config.latent, CLASS_START) if classes else None
        self.prior = Prior(config.code_length, config.latent, classes) if config.code_length else None
        self.levels = Levels() if config.standardise else None

    def forward(self, latents: Tensor, labels: Tensor | None = None, codes: Tensor | None = None) -> Tensor:
        """Training gives the `codes` of real images. Otherwise the prior makes them of the latents."""
        if self.prior:
            draws, noise = latents[:, : self.prior.length], latents[:, self.prior.length :]
            codes = self.prior(latents, labels) if codes is None else codes + CODE_BLUR * draws
            latents = torch.cat([CODE_GAIN * codes, NOISE_GAIN * noise], 1)
        if self.classes:
            latents = torch.cat([latents, self.classes(labels)], 1)
        # With the strides of channels-last, as the weight has, or Inductor expects another layout of cuDNN.
        images = self.blocks(latents[:, None, None].permute(0, 3, 1, 2))
        spare_h, spare_w = images.shape[2] - self.height, images.shape[3] - self.width
        if spare_h or spare_w:
            images = images.narrow(2, spare_h // 2, self.height).narrow(3, spare_w // 2, self.width)
        return self.levels(images) if self.levels else images


class Discriminator(nn.Module):
    """images: [N, C, H, W] -> scores: [N], or [N, P] of patches.

    `groups` and `twice` are those of `BlockChain`.
    With `classes`, the score gains the product of further outputs and the label's vector
    (Miyato and Koyama 2018). An `aided` call gives [N, 4]: its own score and the `Aid`'s three.
    Given the `maps` of its `Critic`, it adds that one's scores.
    """

    def __init__(self, blocks: Builder, config: Config, classes: int = 0) -> None:
        super().__init__()
        outputs = 1 + (PROJECTION if classes else 0)
        self.blocks = blocks(
            replace(config, width=max(1, round(config.width * config.d_width_share))), outputs
        )
        self.aid = None if config.aid == "none" else Aid(config, outputs)
        self.classes = ClassVectors(classes, PROJECTION, PROJECTION**-0.5) if classes else None
        if config.d_norm == "spectral":
            for conv in [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]:
                if list(conv.parameters()):
                    register_parametrization(conv, "weight", SpectralNorm(conv.weight))
        self.critic = None if config.critic == "none" else Critic(config, outputs)
        self.coder = Coder(config) if config.code_length else None
        self.bounded = config.d_norm == "spectral"
        self.channels = config.channels

    def forward(
        self, images: Tensor, labels: Tensor | None = None, groups: int = 1, twice: bool = False,
        aided: bool = False, maps: Sequence[Tensor] = (),
    ) -> Tensor:  # fmt: skip
        out = self.blocks(images, groups, twice).flatten(2)  # [N, outputs, scores]
        if aided and self.aid:
            out = torch.cat([out, self.aid(images[:, : self.channels], groups)], 2)
        if maps and self.critic:  # its scores weigh as much in all as those on the pixels
            scores = self.critic(list(maps))
            out = torch.cat([out.repeat(1, 1, max(1, scores.shape[2] // out.shape[2])), scores], 2)
        if not self.classes:
            return out.squeeze(1, 2)
        vectors = self.classes(labels)[..., None]
        return (
            out[:, 0] + (out[:, 1:] * (F.normalize(vectors) if self.bounded else vectors)).sum(1)
        ).squeeze(1)

    def describe(self, images: Tensor) -> Tensor:
        """Returns what the coder makes a code of, for images [N, H, W, C]."""
        assert self.coder
        return self.coder.describe(images, self.critic.backbone if self.critic else None)


class Family:
    """A generator and its discriminator. Every generator has the `noise_shape` of one image's noise.

    The rest describes the built-in ones, and `own.Own` overrides it for a user's modules.
    """

    foreign = False  # its layers may draw random numbers, share weights or fail under capture
    uncapturable: str | None = None  # why it is known that they cannot be captured
    notes: tuple[str, ...] = ()  # the other speed-ups that they cannot take

    def __init__(self, generator: Builder, discriminator: Builder) -> None:
        self.generator, self.discriminator = generator, discriminator

    def builder(self, net: str) -> Builder:
        """Returns the builder of "g" or "d"."""
        return self.generator if net == "g" else self.discriminator

    def check_classes(self, classes: int) -> None:
        """Raises if the networks cannot take so many classes."""

    def check_state(self, live: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
        """Raises if a stored run is of other networks."""

    def hand_back(self, trained: Callable[[], tuple[nn.Module, nn.Module]]) -> None:
        """Gives the trained G and D to whoever supplied the networks."""


def _gan(g_blocks: Builder, d_blocks: Builder) -> Family:
    return Family(partial(Generator, g_blocks), partial(Discriminator, d_blocks))


def _image_to_image(net: Callable[[Config], nn.Module], d_blocks: Builder) -> Family:
    return Family(lambda config, _: net(config), partial(Discriminator, d_blocks))


FAMILIES = {
    "dcgan": _gan(dcgan.generator, dcgan.discriminator),
    "dcgan-3x3": _gan(dcgan.generator, dcgan.discriminator_3x3),
    "dcgan-5x5": _gan(dcgan.generator_5x5, dcgan.discriminator_5x5),
    "resnet": _gan(resnet.generator, resnet.discriminator),
    "unet": _image_to_image(unet.UNet, unet.discriminator),
    "lsgan": _image_to_image(lsgan.Shallow, lsgan.discriminator),
    "painter": Family(Painter, partial(Discriminator, unet.discriminator)),
    "semi": Family(partial(Generator, dcgan.generator, conditioning="none"), Classifier),
    "semi-relu": Family(partial(Generator, dcgan.generator, conditioning="none"), Classifier),
    "ss-dcgan": Family(partial(Generator, published_generator, conditioning="noise"), Classifier),
}


def generator(config: Config, classes: int = 0) -> Any:
    return FAMILIES[config.network].generator(config, classes)


def discriminator(config: Config, classes: int = 0) -> Any:
    return FAMILIES[config.network].discriminator(config, classes)
