"""The same networks, data and update rule on stock PyTorch, from the example to its fastest form."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.data.loaders.batches import Batches
from ganforge.kernels.replay import capture
from ganforge.tasks.generate import Generate
from ganforge.tasks.task import TrainingData


@dataclass(frozen=True)
class Level:
    tuned: bool = False  # AMP, channels-last, fused Adam, and no wasted gradients or host reads
    compile: str | None = None  # a mode of torch.compile
    graph: bool = False


def plain_layers(net: nn.Module) -> nn.Sequential:
    """A copy that holds nothing but torch.nn layers."""
    return copy.deepcopy(nn.Sequential(*(layer for layer in net.modules() if not list(layer.children()))))


class Stock:
    """`dtype` is the type for AMP. Latents are drawn in it at every level, so that all see the same ones."""

    def __init__(self, level: Level, config: Config, batches: Batches, dtype: torch.dtype) -> None:
        self.level, self.batches, self.device, self.steps = level, batches, batches.images.device, 0
        self.layout = torch.channels_last if level.tuned else torch.contiguous_format
        source, betas = (
            Generate(config, TrainingData(batches), torch.get_default_dtype(), "torch"),
            (config.beta1, config.beta2),
        )
        self.g, self.d = (plain_layers(net).to(memory_format=self.layout) for net in (source.g, source.d))  # type: ignore[call-overload]
        self.optimizers = {
            name: torch.optim.Adam(
                net.parameters(), lr, betas, fused=level.tuned or None, capturable=level.graph
            )
            for name, net, lr in (("g", self.g, config.lr_g), ("d", self.d, config.lr_d))
        }
        self.amp = torch.autocast(self.device.type, dtype, enabled=dtype.itemsize == 2, cache_enabled=False)
        self.latents = torch.zeros(config.batch, config.latent, 1, 1, dtype=dtype, device=self.device)
        if level.tuned:  # with the weight's strides, or Inductor expects another layout of cuDNN and fails
            self.latents = self.latents.view(config.batch, 1, 1, -1).permute(0, 3, 1, 2)
        self.position = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.losses = torch.zeros(2, device=self.device)
        self.rng = torch.Generator(self.device)
        self.parts = [self._real, self._fake, self._loss_d, self._loss_g]
        if level.compile:
            self.parts = [torch.compile(part, fullgraph=True, mode=level.compile) for part in self.parts]  # type: ignore[call-overload]
        self._run = self._tuned_step if level.tuned else self._example_step
        batches.prepare(0)
        if level.graph:
            self._run = capture(self._run, rng=self.rng).replay
            for net, fresh in ((self.g, source.g), (self.d, source.d)):  # undo the warm-up
                net.load_state_dict(plain_layers(fresh).state_dict())
            for optimizer in self.optimizers.values():
                torch._foreach_zero_([t for state in optimizer.state.values() for t in state.values()])
            self.position.zero_()
        self.rng.manual_seed(config.seed + 1)

    def _real(self) -> Tensor:
        order = self.batches.order
        images = self.batches.images[order[self.position % len(order)][0]]
        return (images.permute(0, 3, 1, 2) / 127.5 - 1).contiguous(memory_format=self.layout)

    def _example_step(self) -> None:
        """The order of work in pytorch/examples' DCGAN, with its reads for the log line."""
        ones = torch.ones(len(self.latents), device=self.device)

        def learn(images: Tensor, target: Tensor) -> Tensor:
            verdict = self.d(images).sigmoid().flatten()
            loss = F.binary_cross_entropy(verdict, target.to(verdict.dtype))
            loss.backward()
            verdict.mean().item()
            return loss.detach()

        self.d.zero_grad()
        dtype = next(self.d.parameters()).dtype
        loss_d = learn(self._real().to(dtype), ones)
        fake = self.g(self.latents.normal_(generator=self.rng).to(dtype))
        loss_d = loss_d + learn(fake.detach(), 1 - ones)
        self.optimizers["d"].step()
        self.g.zero_grad()
        self.losses = torch.stack([loss_d, learn(fake, ones)])
        self.optimizers["g"].step()
        self.position += 1

    def _fake(self) -> Tensor:
        with self.amp:
            return self.g(self.latents)

    def _loss_d(self, real: Tensor, fake: Tensor) -> Tensor:
        with self.amp:
            return F.softplus(-self.d(real).float()).mean() + F.softplus(self.d(fake).float()).mean()

    def _loss_g(self, fake: Tensor) -> Tensor:
        with self.amp:
            return F.softplus(-self.d(fake).float()).mean()

    def _tuned_step(self) -> None:
        def update(name: str, loss: Tensor) -> Tensor:
            self.optimizers[name].zero_grad()
            loss.backward()
            self.optimizers[name].step()
            return loss.detach()

        real, make_fake, loss_d, loss_g = self.parts
        self.latents.normal_(generator=self.rng)
        fake = make_fake()  # type: ignore[operator]
        first = update("d", loss_d(real(), fake.detach()))  # type: ignore[operator]
        self.d.requires_grad_(False)
        self.losses = torch.stack([first, update("g", loss_g(fake))])  # type: ignore[operator]
        self.d.requires_grad_(True)
        self.position += 1

    def step(self) -> None:
        self.batches.prepare(self.steps)
        self._run()
        self.steps += 1

    def moments(self, name: str) -> list[Tensor]:
        """Adam's first moments: after one step, the gradients times a constant."""
        optimizer = self.optimizers[name]
        return [optimizer.state[weight]["exp_avg"] for weight in optimizer.param_groups[0]["params"]]
