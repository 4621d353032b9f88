"""Muon (Jordan et al. 2024): a filter steps along its momentum with the singular values evened out."""

import torch
from torch import Tensor, nn

from ganforge.kernels import ConvBlock
from ganforge.kernels.launch import traced

# x -> ax + bx^3 + cx^5 lifts small singular values fastest. Three rounds even out a range of about 40 to 1.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 3
FADE_UPDATES = 1000


def fade(updates: Tensor) -> Tensor:
    """Returns the share of the rate to use. Long early steps generalise, and short late ones fit.

    A budget may be a time, so it plays no part.
    """
    return (1 + updates / FADE_UPDATES).rsqrt()


def normed_filters(net: nn.Module) -> list[str]:
    """Returns the names of the filters that a BatchNorm follows, so that their length changes nothing."""
    blocks = ((name, each) for name, each in net.named_modules() if isinstance(each, ConvBlock))
    normed = ((name, each[0]) for name, each in blocks if any(isinstance(n, nn.BatchNorm2d) for n in each))
    return [
        f"{name}.0.{part}" for name, conv in normed for part, t in conv.named_parameters() if t.dim() == 4
    ]


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    (a, b, c), x = QUINTIC, (matrix / matrix.norm().clamp(min=1e-30)).to(dtype)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _stepped(master: Tensor, along: Tensor, rate: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the filters after one step. They keep a mean length of 1, so that `rate` is an angle."""
    along = along.permute(0, 2, 3, 1)
    direction = (
        orthogonalised(along.flatten(1), dtype).reshape(along.shape).permute(0, 3, 1, 2).to(master.dtype)
    )
    return (master * (len(master) ** 0.5 / master.norm())).addcmul_(direction, rate, value=-1)


# Compiled, its sums would be tuned on each rank apart, and the ranks' weights would drift.
_op = torch.library.custom_op("ganforge::muon", _stepped, mutates_args=[])
_op.register_fake(lambda master, *_: torch.empty_like(master))


def step(
    master: Tensor, momentum: Tensor, grad: Tensor, rate: Tensor, beta: float, dtype: torch.dtype
) -> None:
    ahead = grad.lerp(momentum.lerp_(grad, 1 - beta), beta)  # Nesterov's
    master.copy_((_op if traced(master) else _stepped)(master, ahead, rate, dtype))
