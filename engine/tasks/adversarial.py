"""The adversarial step, whatever G draws from. A task gives it networks, and says what D sees."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ganforge.config import Config
from ganforge.data.batches import Batches
from ganforge.kernels.blocks import BlockChain, ConvBlock, Kernels
from ganforge.nets.pair import Discriminator, generator
from ganforge.runtime.optimizer import Optimizer
from ganforge.tasks.augment import DRAWS, WARP_DRAWS, augment, warp
from ganforge.tasks.losses import LOSSES, penalty

METRICS = ("loss_d", "loss_g", "d_real", "d_fake")
CALIBRATION_PIXELS = 2**20  # in each of the batches that give a finished generator its BN statistics
CALIBRATION_BATCHES = 2


class Variant(NamedTuple):
    """How one step differs from another. Each variant is compiled and captured on its own."""

    penalise: bool = False
    update_g: bool = True
    aided: bool = False


class Seen(NamedTuple):
    """A part of the batch, [N, H, W, C]. Generated images take the real ones' labels."""

    real: Tensor
    fake: Tensor
    labels: Tensor | None
    part: slice
    cost: Tensor | float  # what G pays besides D's verdict


class Adversarial:
    """`counts` holds the number of training images in each class of a conditional model."""

    def __init__(
        self, config: Config, batches: Batches, dtype: torch.dtype, kernels: Kernels,
        counts: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self.config, self.batches, self.dtype, self.counts = config, batches, dtype, counts
        self.classes = classes = len(counts)
        self.device = device = batches.images.device
        with torch.random.fork_rng([]):  # drawn on the CPU, so that a seed starts alike on every device
            torch.default_generator.manual_seed(config.seed)
            self.g, self.d = generator(config, classes).to(device), Discriminator(config, classes).to(device)
        for module in (*self.g.modules(), *self.d.modules()):
            if isinstance(module, BlockChain | ConvBlock):
                module.kernels = kernels
        triton, n, self.loss = kernels == "triton", config.batch, LOSSES[config.loss]
        betas = config.beta1, config.beta2 if config.optimizer == "adam" else None
        self.parts = [
            slice(*ends) for ends in pairwise(n * i // config.passes() for i in range(config.passes() + 1))
        ]
        half_life = config.ema_half_life_images / n * config.g_updates / config.d_updates
        self.optimizers = {
            "g": Optimizer(self.g, config.lr_g, betas, dtype, triton, half_life, cap=config.gradient_cap),
            "d": Optimizer(self.d, config.lr_d, betas, dtype, triton, 0, config.clip, config.gradient_cap),
        }
        self.steps = torch.zeros(1, dtype=torch.int64, device=device)
        self.metrics = torch.zeros(len(METRICS), device=device)
        fakes = config.g_updates + config.g_first  # batches that G draws in a step. D learns from the first.
        self.latents = torch.zeros(fakes, n, *self.g.noise_shape, dtype=dtype, device=device)
        self.mirror = torch.zeros(n, 1, 1, 1, dtype=torch.bool, device=device)
        self.warps = torch.zeros(n, WARP_DRAWS, device=device) if any(config.warps()) else None
        self.changes = torch.zeros(1 + fakes, n, DRAWS, device=device)  # of the reals, then the fakes
        self.flipped = torch.zeros(n, dtype=torch.bool, device=device) if config.label_flip else None
        draws = (1 + fakes, n, *config.size[::-1], config.judged_channels())
        self.spared = torch.zeros(draws, dtype=torch.bool, device=device) if config.dropout else None
        self.mix = torch.zeros(n, 1, 1, 1, dtype=dtype, device=device)

    def noise(self, rng: torch.Generator) -> None:
        """Fills `latents`."""
        raise NotImplementedError

    def answer(self, real: Tensor, labels: Tensor | None, noise: Tensor, part: slice) -> Seen:
        """G's images for these real ones, before D's augmentation."""
        raise NotImplementedError

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        """G's arguments for `count` typical images, the same on every call."""
        raise NotImplementedError

    def variant(self, step: int) -> Variant:
        config = self.config
        penalise = config.penalty != "none" and step % config.penalty_every == 0
        aided = config.aid != "none" and step * config.batch >= config.aid_after_images
        return Variant(penalise, (step + 1) % config.d_updates == 0, aided)

    def variants(self) -> list[Variant]:
        config = self.config
        period = range(math.lcm(config.penalty_every, config.d_updates))
        return sorted(
            {self.variant(start + step) for start in (0, config.aid_after_images) for step in period}
        )

    def draw(self, rng: torch.Generator) -> None:
        """The step's random numbers. Never compiled: Inductor would draw other ones."""
        self.noise(rng)
        if self.config.flip:
            self.mirror.bernoulli_(0.5, generator=rng)
        if self.warps is not None:
            self.warps.uniform_(-1, 1, generator=rng)
        if self.config.augment:
            self.changes.uniform_(generator=rng)
        if self.flipped is not None:
            self.flipped.bernoulli_(self.config.label_flip, generator=rng)
        if self.spared is not None:
            self.spared.bernoulli_(1 - self.config.dropout, generator=rng)
        if self.config.penalty == "gp":
            self.mix.uniform_(generator=rng)

    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        """Fixed shapes, no random numbers and no host reads: it runs eagerly, compiled or captured."""
        config, (g, d) = self.config, (self.optimizers[net] for net in "gd")
        draws = range(config.g_first, len(self.latents)) if update_g else range(0)  # one for each update of G
        shown, loss_g = torch.zeros_like(self.metrics), self.metrics[1]
        if config.g_first:
            for draw in draws:
                loss_g = self._update_g(draw, aided)
            draws = range(0)

        together = bool(draws) and config.simultaneous
        # G's update reuses the fakes that D saw. A split batch draws them again, which frees their memory.
        keep = bool(draws) and len(self.parts) == 1
        for part in self.parts:
            with torch.set_grad_enabled(keep or together):
                seen = self._seen(part, 0)
            shown += self._teach_d(seen, penalise, together, aided)
        d.update()

        for draw in draws:
            if together and not draw:
                loss_g = shown[1].clone()
                g.update()
            else:
                loss_g = self._update_g(draw, aided, seen if keep and not draw else None)
        shown[1] = loss_g
        self.metrics.copy_(shown)
        self.steps += 1

    def _teach_d(self, seen: Seen, penalise: bool, together: bool, aided: bool) -> Tensor:
        """Adds D's gradients, and G's too if they go `together`. Returns this part's share of `METRICS`."""
        (real, fake, labels, part, cost), config, loss = seen, self.config, self.loss
        judge = partial(self._scores, aided=aided)
        with parametrize.cached():  # one spectral norm for all of an update's passes
            if together:  # two calls, so that G's gradient does not cross the real half
                scores = torch.cat([judge(real, labels), on_fake := judge(fake, labels)])
            else:
                both = torch.cat([real, fake.detach()])
                scores = judge(both, None if labels is None else labels.repeat(2), groups=2)
            flipped = None if self.flipped is None else self.flipped[part]
            total = loss_d = loss.of_d(scores[: len(real)], scores[len(real) :], flipped)
            if penalise:
                d = partial(self._scores, labels=labels, twice=True)
                weight = config.penalty_weight * config.penalty_every
                total = loss_d + weight * penalty(config.penalty, d, real, fake.detach(), self.mix[part])
        share, loss_g = len(real) / config.batch, torch.zeros_like(loss_d)
        if together:
            loss_g = loss.of_g(on_fake, lambda: scores[: len(real)].detach()) + cost
            self.optimizers["g"].add(share * loss_g, retain=True)
        self.optimizers["d"].add(share * total)
        with torch.no_grad():
            return share * torch.stack([loss_d, loss_g, *loss.chance(scores).view(2, -1).mean(1)])

    def _update_g(self, draw: int, aided: bool, kept: Seen | None = None) -> Tensor:
        """Returns G's loss."""
        judge, total = partial(self._scores, aided=aided), torch.zeros_like(self.metrics[1])
        with self.optimizers["d"].frozen():
            for part in self.parts:
                real, fake, labels, _, cost = kept or self._seen(part, draw)
                with parametrize.cached():
                    loss = self.loss.of_g(judge(fake, labels), partial(judge, real, labels)) + cost
                self.optimizers["g"].add(loss := len(real) / self.config.batch * loss)
                total = total + loss.detach()
        self.optimizers["g"].update()
        return total

    def _seen(self, part: slice, draw: int) -> Seen:
        order, config = self.batches.order, self.config
        rows = order[self.steps % len(order)][0, part]
        real, labels = self.batches.images[rows], self.batches.labels[rows] if self.classes else None
        if config.flip:
            real = torch.where(self.mirror[part], real.flip(2), real)
        real = real / 127.5 - 1
        if self.warps is not None:
            real = warp(real, self.warps[part], *config.warps())
        seen = self.answer(real.to(self.dtype), labels, self.latents[draw, part], part)

        def changed(images: Tensor, row: int) -> Tensor:
            images = augment(images, self.changes[row, part], config.augment, min(config.channels, 3))
            return images if self.spared is None else images * self.spared[row, part] / (1 - config.dropout)

        return seen._replace(real=changed(seen.real, 0), fake=changed(seen.fake, 1 + draw))

    def _scores(self, images: Tensor, labels: Tensor | None, **how: int) -> Tensor:
        return self.d(images.permute(0, 3, 1, 2), labels, **how).to(self.metrics.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """Everything that `step` changes, by name, live."""
        owned = {
            f"{net}.{name}": t for net, each in self.optimizers.items() for name, t in each.tensors().items()
        }
        return owned | {"steps": self.steps, "metrics": self.metrics}

    @torch.no_grad()
    def generator(self) -> nn.Module:
        """The model to ship, in fp32. Training's BN statistics describe other weights, so it gets its own."""
        with torch.device("meta"):
            net = generator(self.config, self.classes)
        net.to_empty(device=self.device)
        weights = self.optimizers["g"].row("average" if self.config.ema_half_life_images else "master")
        net.load_state_dict(weights | dict(self.g.named_buffers()))
        norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
        count = min(256, max(16, CALIBRATION_PIXELS // math.prod(self.config.size)))
        arguments = self.calibration(CALIBRATION_BATCHES * count)
        for batch in range(CALIBRATION_BATCHES):
            for norm in norms:
                norm.momentum = 1 / (batch + 1)  # a plain mean over the batches
            net(*(each[batch::CALIBRATION_BATCHES] for each in arguments))
        return net.eval()
