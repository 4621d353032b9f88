"""What every task has: two networks, their optimisers, a step, and a model to score, ship and evaluate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.batches import Batches, take
from ganforge.kernels.blocks import BlockChain, ConvBlock, Kernels
from ganforge.kernels.fusing import Fused
from ganforge.nets.families import FAMILIES, Family
from ganforge.runs.checkpoint import MODEL, Header
from ganforge.runtime.optimizer import Optimizer, UpdateRule
from ganforge.runtime.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from ganforge.metrics.sets import Request
    from ganforge.tasks.shipping import OnnxForm

METRICS = ("loss_d", "loss_g", "d_real", "d_fake")
LOSS_D, LOSS_G = 0, 1  # their places in it
CALIBRATION_PIXELS = 2**20  # in each of the batches that give a finished network its BN statistics
CALIBRATION_BATCHES = 2
BRIEF_STEPS = 1000


class Variant(NamedTuple):
    """How one step differs from another. Each variant is compiled and captured on its own."""

    penalise: bool = False
    update_g: bool = True
    aided: bool = False


@dataclass(frozen=True)
class TrainingData:
    batches: Batches  # this rank's
    counts: Sequence[int] = ()  # of the images in each of the model's classes; a classifier's labelled ones
    examples: Tensor | None = None  # those labelled images: uint8 [N, H, W, C], by class
    validation: Sequence[np.ndarray] = ()  # the pictures that a paired task is scored on
    count: int | None = None  # of the images; None if they are endless, as patches are


class Task(ABC):
    """A row of `config.tasks.TASKS` names its subclass, which fills in the abstract methods.

    Every rank draws the random numbers of the whole batch and uses its own rows, so that they all have one
    state, and their number changes neither the data nor the noise.
    """

    def __init__(
        self, config: Config, data: TrainingData, dtype: torch.dtype, kernels: Kernels,
        family: Family | None = None, ranks: Ranks = ALONE,
    ) -> None:  # fmt: skip
        self.config, self.data, self.dtype, self.ranks = config, data, dtype, ranks
        self.family = family or FAMILIES[config.network]
        self.batches = data.batches
        self.classes = len(data.counts)
        self.device = device = data.batches.images.device
        with torch.random.fork_rng([]):  # drawn on the CPU, so that a seed starts alike on every device
            torch.default_generator.manual_seed(config.seed)
            self.g = self.family.generator(config, self.classes).to(device)
            self.d = self.family.discriminator(config, self.classes).to(device)
        for module in (*self.g.modules(), *self.d.modules()):
            if isinstance(module, BlockChain | ConvBlock | Fused):
                module.kernels = kernels
        self.optimizers = {
            name: Optimizer(net, self.update_rule(name), dtype, kernels == "triton", ranks.joined)
            for name, net in (("g", self.g), ("d", self.d))
        }
        self.steps = torch.zeros(1, dtype=torch.int64, device=device)
        self.metrics = torch.zeros(len(METRICS), device=device)
        self._first = data.batches.images[:0], data.batches.labels[:0]
        self.allocate()

    @abstractmethod
    def allocate(self) -> None:
        """Makes the tensors that `draw` fills."""

    @abstractmethod
    def draw(self, rng: torch.Generator) -> None:
        """Draws the step's random numbers. It is never compiled: Inductor would draw other ones."""

    @abstractmethod
    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        """Trains on one batch, with fixed shapes, no random numbers and no host reads."""

    @abstractmethod
    def monitor(self, header: Header) -> Any:
        """Returns what scores the model during training when called with it, and draws its `grid`."""

    @staticmethod
    @abstractmethod
    def shipped(net: nn.Module, config: Config) -> nn.Module:
        """Returns the trained network as users meet it, with uint8 pixels going in or out."""

    @staticmethod
    @abstractmethod
    def onnx_form(header: Header, precision: str) -> "OnnxForm":
        """Returns the inputs and outputs of that module's ONNX file, and the cases that it is checked on."""

    @staticmethod
    @abstractmethod
    def evaluate(model: Any, request: "Request", /) -> Any:
        """Returns what `eval` reports of a model: a dataclass with `lines()`."""

    def update_rule(self, net: str) -> UpdateRule:
        """Returns the rule of "g" or "d". D keeps an EMA only if it is the network that ships."""
        config = self.config
        betas = config.beta1, config.beta2 if config.optimizer == "adam" else None
        half_life = config.ema_half_life_images / config.batch
        if net == "g":
            half_life = half_life * config.g_updates / config.d_updates
            return UpdateRule(config.lr_g, *betas, half_life, 0.0, config.gradient_cap, config.muon_g)
        half_life = half_life if config.task_spec.ships == "d" else 0
        return UpdateRule(config.lr_d, *betas, half_life, config.clip, config.gradient_cap, config.muon)

    def variant(self, step: int) -> Variant:
        config = self.config
        penalise = config.penalty != "none" and step % config.penalty_every == 0
        aided = step * config.batch >= self._aided_from()
        return Variant(penalise, (step + 1) % config.d_updates == 0, aided)

    def variants(self) -> list[Variant]:
        config = self.config
        period = range(math.lcm(config.penalty_every, config.d_updates))
        starts = (0,) if math.isinf(aided_from := self._aided_from()) else (0, int(aided_from))
        return sorted({self.variant(start + step) for start in starts for step in period})

    def is_brief(self, variant: Variant) -> bool:
        """Returns whether the variant only warms up, for too few steps to repay compiling it."""
        return not variant.aided and self._aided_from() <= BRIEF_STEPS * self.config.batch

    def _aided_from(self) -> float:
        """Returns the number of images after which D also judges pretrained features."""
        if self.config.critic != "none":
            return self.config.critic_after_images
        return math.inf if self.config.aid == "none" else self.config.aid_after_images

    def fit(self, whole: Batches, count: int, inherited: bool) -> None:  # noqa: B027
        """Sets what a new run takes from its `count` images, except what `inherited` weights depend on.

        `whole` has the batches of all ranks, so that their number changes nothing.
        """

    def rows(self) -> Tensor:
        """Returns this step's rows of `batches.images`."""
        return self.batches.order[self.steps % len(self.batches.order)][0]

    def first_images(self, count: int) -> Tensor:
        """Returns images in training order. They are kept, since taking them sets a streaming loader back."""
        if len(self._first[0]) < count:
            self._first = take(self.batches, 0, count)
        return self._first[0][:count]

    def first_labels(self, count: int) -> Tensor:
        self.first_images(count)
        return self._first[1][:count]

    def tensors(self) -> dict[str, Tensor]:
        """Returns every live tensor that `step` changes, by name."""
        owned = {
            f"{net}.{name}": t for net, each in self.optimizers.items() for name, t in each.tensors().items()
        }
        return owned | {"steps": self.steps, "metrics": self.metrics}

    def calibration(self, count: int) -> tuple[Tensor, ...]:
        """Returns G's arguments for `count` typical images, the same on every call."""
        rng = torch.Generator().manual_seed(self.config.seed)
        return (torch.randn(count, *self.g.noise_shape, generator=rng).to(self.device),)

    def generator(self) -> nn.Module:
        return self.finished("g", self.calibration)

    def model(self) -> nn.Module:
        """Returns the network that users get."""
        return self.generator()

    def stored_networks(self, model: nn.Module) -> dict[str, nn.Module]:
        """Returns the finished networks that a checkpoint holds, by prefix."""
        return {MODEL: model}

    @torch.no_grad()
    def finished(self, name: str, typical: Callable[[int], tuple[Tensor, ...]]) -> nn.Module:
        """Returns a network in fp32, with BN statistics of its own: training's describe other weights."""
        with torch.random.fork_rng([]):  # on the meta device, initialising would import the compiler
            net = self.family.builder(name)(self.config, self.classes).to(self.device)
        optimizer = self.optimizers[name]
        weights = optimizer.row("average" if optimizer.rule.ema_half_life_steps else "master")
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
