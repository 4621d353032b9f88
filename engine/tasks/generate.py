"""Images from noise: the adversarial step."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ganforge.config import Config
from ganforge.data.batches import Batches
from ganforge.data.order import in_proportion
from ganforge.kernels.blocks import BlockChain, Kernels
from ganforge.nets.dcgan import Discriminator, Generator
from ganforge.runtime.optimizer import Optimizer
from ganforge.tasks.augment import DRAWS, augment
from ganforge.tasks.losses import LOSSES, penalty

METRICS = ("loss_d", "loss_g", "d_real", "d_fake")
CALIBRATION_PIXELS = 2**20  # in each of the batches that give a finished generator its BN statistics
CALIBRATION_BATCHES = 2


class Variant(NamedTuple):
    """How one step differs from another. Each variant is compiled and captured on its own."""

    penalise: bool = False
    update_g: bool = True


class Generate:
    """`counts` holds the number of training images in each class of a conditional model."""

    def __init__(
        self,
        config: Config,
        batches: Batches,
        dtype: torch.dtype,
        kernels: Kernels,
        counts: Sequence[int] = (),
    ) -> None:
        self.config, self.batches, self.dtype, self.counts = config, batches, dtype, counts
        self.classes = classes = len(counts)
        self.device = device = batches.images.device
        with torch.random.fork_rng([]):  # drawn on the CPU, so that a seed starts alike on every device
            torch.default_generator.manual_seed(config.seed)
            self.g, self.d = Generator(config, classes).to(device), Discriminator(config, classes).to(device)
        for module in (*self.g.modules(), *self.d.modules()):
            if isinstance(module, BlockChain):
                module.kernels = kernels
        triton, betas, n = kernels == "triton", (config.beta1, config.beta2), config.batch
        half_life = config.ema_half_life_images / n * config.g_updates / config.d_updates
        self.optimizers = {
            "g": Optimizer(self.g, config.lr_g, betas, dtype, triton, half_life),
            "d": Optimizer(self.d, config.lr_d, betas, dtype, triton),
        }
        self.steps = torch.zeros(1, dtype=torch.int64, device=device)
        self.metrics = torch.zeros(len(METRICS), device=device)
        self.latents = torch.zeros(config.g_updates, n, config.latent, dtype=dtype, device=device)
        self.mirror = torch.zeros(n, 1, 1, 1, dtype=torch.bool, device=device)
        self.changes = torch.zeros(1 + config.g_updates, n, DRAWS, device=device)  # of the reals, then fakes
        self.flipped = torch.zeros(n, dtype=torch.bool, device=device) if config.label_flip else None
        self.mix = torch.zeros(n, 1, 1, 1, dtype=dtype, device=device)

    def variant(self, step: int) -> Variant:
        config = self.config
        penalise = config.penalty != "none" and step % config.penalty_every == 0
        return Variant(penalise, (step + 1) % config.d_updates == 0)

    def variants(self) -> list[Variant]:
        return sorted(
            set(map(self.variant, range(math.lcm(self.config.penalty_every, self.config.d_updates))))
        )

    def draw(self, rng: torch.Generator) -> None:
        """The step's random numbers. Never compiled: Inductor would draw other ones."""
        self.latents.normal_(generator=rng)
        if self.config.flip:
            self.mirror.bernoulli_(0.5, generator=rng)
        if self.config.augment:
            self.changes.uniform_(generator=rng)
        if self.flipped is not None:
            self.flipped.bernoulli_(self.config.label_flip, generator=rng)
        if self.config.penalty == "gp":
            self.mix.uniform_(generator=rng)

    def step(self, penalise: bool = False, update_g: bool = True) -> None:
        """Fixed shapes, no random numbers and no host reads: it runs eagerly, compiled or captured."""
        config, loss = self.config, LOSSES[self.config.loss]
        real, labels = self._real()  # generated images take the same labels
        with torch.set_grad_enabled(update_g):
            fake = self._fake(0, labels)

        with parametrize.cached():  # one spectral norm for all of an update's passes
            both = torch.cat([real, fake.detach()])
            scores = self._scores(both, None if labels is None else labels.repeat(2), groups=2)
            total = loss_d = loss.of_d(scores[: config.batch], scores[config.batch :], self.flipped)
            if penalise:
                d = partial(self._scores, labels=labels, twice=True)
                weight = config.penalty_weight * config.penalty_every
                total = loss_d + weight * penalty(config.penalty, d, real, fake.detach(), self.mix)
        self.optimizers["d"].minimise(total)

        loss_g = self.metrics[1]
        for update in range(config.g_updates * update_g):
            with self.optimizers["d"].frozen(), parametrize.cached():
                on_fake = self._scores(self._fake(update, labels) if update else fake, labels)
                on_fake = on_fake - self._scores(real, labels) if loss.paired else on_fake
            loss_g = loss.fooled(on_fake).mean()
            self.optimizers["g"].minimise(loss_g)

        with torch.no_grad():
            self.metrics.copy_(torch.stack([loss_d, loss_g, *loss.chance(scores).view(2, -1).mean(1)]))
            self.steps += 1

    def _real(self) -> tuple[Tensor, Tensor | None]:
        """The step's images as D sees them, [N, H, W, C], and their labels."""
        order = self.batches.order
        rows = order[self.steps % len(order)][0]
        real = self.batches.images[rows]
        if self.config.flip:
            real = torch.where(self.mirror, real.flip(2), real)
        real = augment((real / 127.5 - 1).to(self.dtype), self.changes[0], self.config.augment)
        return real, self.batches.labels[rows] if self.classes else None

    def _fake(self, update: int, labels: Tensor | None) -> Tensor:
        fake = self.g(self.latents[update], labels).permute(0, 2, 3, 1)
        return augment(fake, self.changes[1 + update], self.config.augment)

    def _scores(self, images: Tensor, labels: Tensor | None, groups: int = 1, twice: bool = False) -> Tensor:
        return self.d(images.permute(0, 3, 1, 2), labels, groups, twice).to(self.metrics.dtype)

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
            net = Generator(self.config, self.classes)
        net.to_empty(device=self.device)
        weights = self.optimizers["g"].row("average" if self.config.ema_half_life_images else "master")
        net.load_state_dict(weights | dict(self.g.named_buffers()))
        norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
        count = min(256, max(16, CALIBRATION_PIXELS // (net.width * net.height)))
        rng = torch.Generator().manual_seed(self.config.seed)
        labels = torch.tensor(in_proportion(self.counts, CALIBRATION_BATCHES * count), device=self.device)
        for batch in range(CALIBRATION_BATCHES):
            for norm in norms:
                norm.momentum = 1 / (batch + 1)  # a plain mean over the batches
            latents = torch.randn(count, self.config.latent, generator=rng).to(self.device)
            net(latents, labels[batch::CALIBRATION_BATCHES] if self.classes else None)
        return net.eval()
