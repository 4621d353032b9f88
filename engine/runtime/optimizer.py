"""Adam, SGD or Muon over fp32 master weights, with everything that changes held in tensors."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ganforge.kernels.adam import adam, starts, views
from ganforge.runtime import muon
from ganforge.runtime.ranks import averaged

ROWS = ("master", "m", "v", "average")
AVERAGE_RAMP = 0.05  # the average's half-life is at most this share of the run so far
SCALE_START, SCALE_GROWTH_STEPS = 2.0**16, 2000  # fp16 loss scaling, as in torch.amp.GradScaler
SCALE_RANGE = (2.0**-14, 2.0**24)


@dataclass(frozen=True)
class UpdateRule:
    lr: float
    beta1: float
    beta2: float | None  # None is SGD, with beta1 as its momentum
    ema_half_life_steps: float = 0  # 0 keeps no average
    clip: float = 0.0  # the bound on every weight; 0 sets none
    gradient_cap: float = 0.0  # the bound on the gradient's norm; 0 sets none
    muon_gain: float = 0.0  # filters that a BatchNorm follows take Muon's steps, at so many times `lr`


class Optimizer:
    """Takes over a network: its filters become working copies in `dtype`, so no pass has to cast them.

    With `all_reduce`, each update first averages the gradients over the ranks.
    """

    def __init__(
        self, net: nn.Module, rule: UpdateRule, dtype: torch.dtype, triton: bool, all_reduce: bool = False
    ) -> None:
        self.net, self.rule, self.triton, self.all_reduce = net, rule, triton, all_reduce
        self.grads: list[Tensor] = []
        self.weights: list[Tensor] = list(net.parameters())
        device = self.weights[0].device
        self.flat = torch.zeros(4 if rule.ema_half_life_steps else 3, starts(self.weights)[-1], device=device)
        with torch.no_grad():
            torch._foreach_copy_(views(self.flat[0], self.weights), self.weights)
            self.flat[3:] = self.flat[0]
        for weight in (*self.weights, *net.buffers()):
            if weight.dim() > 1 and not getattr(net, "autocasts", False):
                weight.data = weight.data.to(dtype)
        masters = self.row("master")
        self.momenta = {
            name: torch.zeros_like(masters[name]) for name in muon.normed_filters(net) if rule.muon_gain
        }
        start = {"updates": 0.0, "lr": rule.lr}
        if dtype == torch.float16:
            start |= {"scale": SCALE_START, "calm": 0.0}  # calm counts the steps since the last overflow
        self.scalars = {name: torch.full((), value, device=device) for name, value in start.items()}

    def backward(self, loss: Tensor, retain: bool = False) -> None:
        """Adds a loss's gradients to the next update. Only those that lead to these weights are computed."""
        scale = self.scalars.get("scale")
        grads = torch.autograd.grad(
            loss if scale is None else loss * scale, self.weights, retain_graph=retain, materialize_grads=True
        )
        summed = (total.to(self.flat.dtype) + grad for total, grad in zip(self.grads, grads, strict=True))
        self.grads = list(summed if self.grads else grads)

    @torch.no_grad()
    def update(self) -> None:
        """Applies the gradients that were added, and moves the EMA."""
        grads = averaged(self.grads, self.weights) if self.all_reduce else self.grads
        self.grads = []
        rule, updates, ema_rate = self.rule, self.scalars["updates"], None
        divisor = self._rescale(grads) if "scale" in self.scalars else None
        updates += 1 if divisor is None else divisor != 0
        if rule.gradient_cap:
            norms = torch.stack(torch._foreach_norm(grads, dtype=self.flat.dtype))
            scale = torch.ones_like(updates) if divisor is None else divisor
            divisor = torch.where(scale == 0, 0, (norms.norm() / rule.gradient_cap).maximum(scale))
        if rule.ema_half_life_steps:
            ema_rate = 1 - torch.exp2(-1 / (updates * AVERAGE_RAMP).clamp(max=rule.ema_half_life_steps))
        lr = self.scalars["lr"]
        if self.momenta:
            grads = self._after_muon(grads, divisor)
        betas = rule.beta1, rule.beta2
        adam(grads, self.weights, self.flat, updates, lr, ema_rate, divisor, *betas, self.triton, rule.clip)

    def _after_muon(self, grads: list[Tensor], divisor: Tensor | None) -> list[Tensor]:
        """Takes Muon's steps. Their gradients are returned as zeros, which move nothing more."""
        rate = self.scalars["lr"] * self.rule.muon_gain * muon.fade(self.scalars["updates"])
        left = []
        for (name, master), weight, grad in zip(self.row("master").items(), self.weights, grads, strict=True):
            if (momentum := self.momenta.get(name)) is not None:
                wide = grad.to(master.dtype)
                if divisor is not None:
                    wide, rate = torch.where(divisor == 0, momentum, wide / divisor), rate * (divisor != 0)
                muon.step(master, momentum, wide, rate, self.rule.beta1, weight.dtype)
            left.append(grad if momentum is None else torch.zeros_like(grad))
        return left

    def moments(self) -> dict[str, Tensor]:
        """Returns the first moments. After one update, they are the gradients times a constant."""
        return self.row("m") | self.momenta

    def _rescale(self, grads: list[Tensor]) -> Tensor:
        """Adapts the loss scale. Returns the one that these gradients carry, or 0 if they overflowed."""
        scale, calm = self.scalars["scale"], self.scalars["calm"]
        finite = torch.stack([grad.sum(dtype=torch.float32) for grad in grads]).sum().isfinite()
        # At the lowest scale, skipping would go on for ever: the update goes through, and training stops.
        divisor = scale * (finite | (scale <= SCALE_RANGE[0]))
        calm.copy_((calm + 1) % SCALE_GROWTH_STEPS * finite)
        scale.copy_((scale * torch.where(finite, 1 + (calm == 0), 0.5)).clamp(*SCALE_RANGE))
        return divisor

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Passes made inside will not compute this network's weight gradients."""
        self.net.requires_grad_(False)
        try:
            yield
        finally:
            self.net.requires_grad_(True)

    def row(self, name: str) -> dict[str, Tensor]:
        names = (name for name, _ in self.net.named_parameters())
        return dict(zip(names, views(self.flat[ROWS.index(name)], self.weights), strict=True))

    def tensors(self) -> dict[str, Tensor]:
        """Returns all live state by name. It is the same in every precision, but for the loss scale."""
        rows = {f"{row}.{name}": t for row in ROWS[: len(self.flat)] for name, t in self.row(row).items()}
        rows |= {f"momentum.{name}": t for name, t in self.momenta.items()}
        return rows | {f"buffer.{name}": t for name, t in self.net.named_buffers()} | self.scalars

    @torch.no_grad()
    def refresh(self) -> None:
        """Remakes the working copies after the state was written from outside."""
        torch._foreach_copy_(self.weights, views(self.flat[0], self.weights))
