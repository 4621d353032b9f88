"""Any recipe's step on stock PyTorch: `torch.nn` layers under autocast, channels-last, and `torch.optim`.

It shares the recipe's losses, augmentation and folded filters, which a stock program would not have for free.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn

from bench import workload
from bench.speed.stock import Level
from ganforge.config.settings import Config
from ganforge.kernels.replay import capture
from ganforge.runtime import muon
from ganforge.runtime.optimizer import Optimizer
from ganforge.tasks import adversarial, classify, generate
from ganforge.tasks.task import Variant

# What is compiled besides the networks.
AROUND = [
    (generate, "energy"),
    *((task, name) for task in (adversarial, classify) for name in ("augment", "warp")),
]


class StockOptimizer(Optimizer):
    """Takes the place of an fp32 one. `torch.optim.Muon` takes no filters, so those steps stay ours."""

    def __init__(self, ours: Optimizer, dtype: torch.dtype, graph: bool) -> None:
        vars(self).update(vars(ours))
        self.named, beta1, beta2 = dict(self.net.named_parameters()), self.rule.beta1, self.rule.beta2
        rest, lr = (
            [w for name, w in self.named.items() if name not in self.momenta],
            float(self.scalars["lr"]),
        )
        self.averages = list(self.row("average").values()) if self.rule.ema_half_life_steps else []
        self.inner: torch.optim.Optimizer = (
            torch.optim.SGD(rest, lr, beta1, beta1, fused=True)
            if beta2 is None
            else torch.optim.Adam(rest, lr, (beta1, beta2), fused=True, capturable=graph)
        )
        self.dtype, self.first = dtype, dict[str, Tensor]()

    def backward(self, loss: Tensor, retain: bool = False) -> None:
        loss.backward(inputs=self.weights, retain_graph=retain)

    @torch.no_grad()
    def update(self) -> None:
        grads = {name: w.grad for name, w in self.named.items() if w.grad is not None}
        self.first = self.first or grads
        if self.rule.gradient_cap:
            nn.utils.clip_grad_norm_(self.weights, self.rule.gradient_cap)
        for name, momentum in self.momenta.items():
            rate = self.scalars["lr"] * self.rule.muon_gain
            muon.step(self.named[name], momentum, grads[name], rate, self.rule.beta1, self.dtype)
        self.inner.step()
        self.net.zero_grad()
        if self.averages:
            torch._foreach_lerp_(self.averages, self.weights, 1 - 0.5 ** (1 / self.rule.ema_half_life_steps))

    def moments(self) -> dict[str, Tensor]:
        """As they would be after the first update."""
        first = {name: (1 - self.rule.beta1) * grad for name, grad in self.first.items()}
        return {name: first.get(name, torch.zeros_like(w)) for name, w in self.named.items()}


def _tuned(forward: Callable[..., Any], amp: torch.autocast, mode: str | None) -> Callable[..., Any]:
    plain = amp(forward)
    fast = torch.compile(plain, mode=mode, dynamic=False) if mode else plain
    # A compiled network has no second derivative.
    return lambda *inputs, **how: (plain if how.get("twice") else fast)(*inputs, **how)


class StockTask:
    def __init__(self, level: Level, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        torch._functorch.config.donated_buffer = False  # or one pass could not serve both D and G
        torch._dynamo.config.recompile_limit = 32
        task = self.task = workload.task(config, device, torch.float32, "torch")
        amp = torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2, cache_enabled=False)
        for name, ours in task.optimizers.items():
            task.optimizers[name] = StockOptimizer(ours, dtype, level.graph)
            ours.net.forward = _tuned(ours.net.forward, amp, level.compile)  # type: ignore[method-assign]
            for fixed in (each for each in ours.net.buffers() if each.dim() > 1):
                fixed.data = fixed.data.to(dtype)
        for module, name in AROUND if level.compile else ():  # each contender has a process to itself
            setattr(module, name, torch.compile(getattr(module, name), mode=level.compile, dynamic=False))
        if level.compile:  # the frozen backbone, and all around it, runs outside D's `forward`
            for owner, method in ((getattr(task.d, "critic", None), "features"), (task.d, "describe")):
                if hasattr(owner, method):
                    setattr(
                        owner,
                        method,
                        torch.compile(getattr(owner, method), mode=level.compile, dynamic=False),
                    )
        task.dtype = dtype
        task.allocate()  # its noise in that type, as ours is
        self.graph, self.steps, self.rng = (
            level.graph,
            0,
            torch.Generator(device).manual_seed(config.seed + 1),
        )
        self._runs: dict[Variant, Callable[[], None]] = {}

    def _run(self, variant: Variant) -> None:
        self.task.draw(self.rng)
        self.task.step(*variant)

    def step(self) -> None:
        """A variant is captured at its second use, so that warming up cannot spoil the first."""
        run = self._runs.get(variant := self.task.variant(self.steps))
        if run is None:
            run = self._runs[variant] = partial(self._run, variant)
        elif self.graph and isinstance(run, partial):
            run = self._runs[variant] = capture(run, rng=self.rng).replay
        run()
        self.steps += 1
