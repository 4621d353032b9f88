"""What every task has: two networks, their optimisers, and a step that keeps to the rules of capture."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.batches import Batches, take
from ganforge.kernels.blocks import BlockChain, ConvBlock, Kernels
from ganforge.kernels.fusing import Fused
from ganforge.nets.families import BUILT_IN, Nets
from ganforge.runtime.optimizer import Optimizer
from ganforge.runtime.ranks import ALONE, Ranks

METRICS = ("loss_d", "loss_g", "d_real", "d_fake")
CALIBRATION_PIXELS = 2**20  # in each of the batches that give a finished network its BN statistics
CALIBRATION_BATCHES = 2


class Variant(NamedTuple):
    """How one step differs from another. Each variant is compiled and captured on its own."""

    penalise: bool = False
    update_g: bool = True
    aided: bool = False


class Task(ABC):
    """`counts` holds the number of training images in each of the model's classes.

    A classifier counts only its labelled images, and has them as `examples`: uint8 [N, H, W, C], by class.
    `batches` are this rank's. Every rank draws the random numbers of the whole batch and uses its own part,
    so that they all have one state, and their number changes neither the data nor the noise.
    """

    def __init__(
        self, config: Config, batches: Batches, dtype: torch.dtype, kernels: Kernels,
        counts: Sequence[int] = (), examples: Tensor | None = None, nets: Nets = BUILT_IN,
        ranks: Ranks = ALONE,
    ) -> None:  # fmt: skip
        self.config, self.batches, self.dtype, self.nets = config, batches, dtype, nets
        self.counts, self.classes, self.examples = counts, len(counts), examples
        self.ranks = ranks
        self.device = device = batches.images.device
        with torch.random.fork_rng([]):  # drawn on the CPU, so that a seed starts alike on every device
            torch.default_generator.manual_seed(config.seed)
            self.g = nets.generator(config, self.classes).to(device)
            self.d = nets.discriminator(config, self.classes).to(device)
        for module in (*self.g.modules(), *self.d.modules()):
            if isinstance(module, BlockChain | ConvBlock | Fused):
                module.kernels = kernels
        betas = config.beta1, config.beta2 if config.optimizer == "adam" else None
        triton, steps = kernels == "triton", config.ema_half_life_images / config.batch
        of_g, of_d = steps * config.g_updates / config.d_updates, steps * (config.task == "classify")
        optimizer = partial(Optimizer, cap=config.gradient_cap, joined=ranks.joined)
        self.optimizers = {
            "g": optimizer(self.g, config.lr_g, betas, dtype, triton, of_g),
            "d": optimizer(
                self.d, config.lr_d, betas, dtype, triton, of_d, config.clip, muon_gain=config.muon
            ),
        }
        self.steps = torch.zeros(1, dtype=torch.int64, device=device)
        self.metrics = torch.zeros(len(METRICS), device=device)
        self._first = batches.images[:0]
        self.allocate()

    @abstractmethod
    def allocate(self) -> None:
        """Makes the tensors that `draw` fills."""

    @abstractmethod
    def draw(self, rng: torch.Generator) -> None:
        """The step's random numbers. Never compiled: Inductor would draw other ones."""

    @abstractmethod
    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        """Fixed shapes, no random numbers and no host reads: it runs eagerly, compiled or captured."""

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        """G's arguments for `count` typical images, the same on every call."""
        rng = torch.Generator().manual_seed(self.config.seed)
        return (torch.randn(count, *self.g.noise_shape, generator=rng).to(self.device),)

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

    def rows(self) -> Tensor:
        """Of `batches.images`, for this step."""
        return self.batches.order[self.steps % len(self.batches.order)][0]

    def first(self, count: int) -> Tensor:
        """So many images, in training order. They are kept: taking them sets a streaming loader back."""
        if len(self._first) < count:
            self._first = take(self.batches, 0, count)[0]
        return self._first[:count]

    def tensors(self) -> dict[str, Tensor]:
        """Everything that `step` changes, by name, live."""
        owned = {
            f"{net}.{name}": t for net, each in self.optimizers.items() for name, t in each.tensors().items()
        }
        return owned | {"steps": self.steps, "metrics": self.metrics}

    def model(self) -> nn.Module:
        """The network that users get."""
        return self.generator()

    def generator(self) -> nn.Module:
        return self.finished("g", self.nets.generator, self.calibration)

    @torch.no_grad()
    def finished(
        self,
        name: str,
        build: Callable[[Config, int], nn.Module],
        typical: Callable[[int], tuple[Tensor, ...]],
    ) -> nn.Module:
        """A network in fp32, to ship. Training's BN statistics describe other weights, so it gets its own."""
        with torch.random.fork_rng([]):  # on the meta device, initialising would import the compiler
            net = build(self.config, self.classes).to(self.device)
        optimizer = self.optimizers[name]
        weights = optimizer.row("average" if optimizer.half_life_steps else "master")
        weights |= optimizer.net.named_buffers(remove_duplicate=False)
        for key, tensor in (*net.named_parameters(), *net.named_buffers()):
            tensor.copy_(weights[key])
        norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
        count = min(256, max(16, CALIBRATION_PIXELS // math.prod(self.config.size)))
        arguments = typical(CALIBRATION_BATCHES * count)
        for batch in range(CALIBRATION_BATCHES):
            for norm in norms:
                norm.momentum = 1 / (batch + 1)  # a plain mean over the batches
            net(*(each[batch::CALIBRATION_BATCHES] for each in arguments))
        return net.eval()
