"""The vocabulary that all kernels share. Each class is hashable, and reaches kernels as a constant.

A convolution links a large map to a small one, whichever way the data flows:

    large: [N, H, W, C]     small: [N, P, Q, K]     weight: [K, R, S, C]

The weight's layout is the channels-last memory of both `nn.Conv2d` and `nn.ConvTranspose2d`. Three
passes are each other's derivatives: `down` (large -> small), `up` (small -> large) and `weight`.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from .launch import cdiv, chip_of

# Each pass is the derivative of one trilinear form by the tensor that it returns, which also takes its name.
OPERANDS = {"down": ("up", "weight"), "up": ("down", "weight"), "weight": ("up", "down")}


def large_side(small: int, taps: int, stride: int, pad: int, output_pad: int) -> int:
    """The height or width that a transposed convolution gives."""
    return (small - 1) * stride - 2 * pad + taps + output_pad


@dataclass(frozen=True)
class Geometry:
    H: int
    W: int
    C: int
    K: int
    R: int
    S: int
    stride: int
    pad: int

    def __post_init__(self) -> None:
        if self.dense:
            # With one window the stride is free. This one gives each output pixel of `up` a single tap.
            object.__setattr__(self, "stride", max(self.R, self.S))

    @property
    def dense(self) -> bool:
        """One window covers the large map."""
        return (self.H, self.W, self.pad) == (self.R, self.S, 0)

    @property
    def P(self) -> int:
        return (self.H + 2 * self.pad - self.R) // self.stride + 1

    @property
    def Q(self) -> int:
        return (self.W + 2 * self.pad - self.S) // self.stride + 1

    @property
    def padded_H(self) -> int:
        """The rows that the windows cover, padding included."""
        return (self.P - 1) * self.stride + self.R

    @property
    def padded_W(self) -> int:
        """The columns that they cover, made even so that rows of four channels start at 16 bytes."""
        return cdiv((self.Q - 1) * self.stride + self.S, 2) * 2

    @property
    def window(self) -> int:
        """Weights for each channel of the small map."""
        return self.R * self.S * self.C


@dataclass(frozen=True)
class Tail:
    """What happens to a convolution's result before it leaves the registers: see `tail.py`."""

    kind: Literal["plain", "infer", "moments", "gate", "gate+sums"] = "plain"
    slope: float = 1.0  # of the activation below zero: 0 is ReLU, 1 is none
    tanh: bool = False
    bias: bool = False
    eps: float = 0.0

    @property
    def sums(self) -> bool:
        return self.kind in ("moments", "gate+sums")


@dataclass(frozen=True)
class Tile:
    """A launch configuration: the kernel, and an [m, n] block of the product, summed k at a time."""

    kernel: Literal["gather", "tma", "thin", "padded", "head"]
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 3
    swap: bool = False  # `down` and `up` compute the transposed product
    splits: int = 1  # of the weight gradient's sum over pixels

    def options(self, device: torch.device) -> dict[str, int]:
        """For the launch. Where shared memory limits occupancy, ptxas need not spill to raise it."""
        cramped = self.kernel == "gather" and chip_of(device).shared_bytes < 128 << 10
        return {"num_warps": self.warps, "num_stages": self.stages} | ({"maxnreg": 255} if cramped else {})

    def __str__(self) -> str:
        extras = " swapped" * self.swap + f" split {self.splits}" * (self.splits > 1)
        return f"{self.kernel} {self.m}x{self.n}x{self.k} w{self.warps} s{self.stages}{extras}"


@dataclass(frozen=True)
class Pass:
    """One convolution as the race sees it. The batch is `groups` runs of images, each with its own BN."""

    kind: Literal["down", "up", "weight"]
    g: Geometry
    batch: int
    dtype: torch.dtype
    tail: Tail = Tail()
    groups: int = 1

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the two operands and the result."""
        g = self.g
        large, small, weight = (self.batch, g.H, g.W, g.C), (self.batch, g.P, g.Q, g.K), (g.K, g.R, g.S, g.C)
        return {
            "down": (large, weight, small),
            "up": (small, weight, large),
            "weight": (large, small, weight),
        }[self.kind]

    @property
    def grid(self) -> tuple[int, int, int]:
        """The pixels that make the product's rows: phases, and the height and width of one."""
        g = self.g
        if self.kind == "up":
            return g.stride**2, cdiv(g.H, g.stride), cdiv(g.W, g.stride)
        return 1, g.P, g.Q

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.g.P * self.g.Q * self.g.K * self.g.window

    def __str__(self) -> str:
        g, tail = self.g, self.tail
        large, small = f"{g.H}x{g.W}x{g.C}", f"{g.P}x{g.Q}x{g.K}"
        maps = f"{small}>{large}" if self.kind == "up" else f"{large}>{small}"
        words = [self.kind, f"{self.groups}x{self.batch // self.groups}", maps]
        words += [f"k{g.R}x{g.S}s{g.stride}p{g.pad}", str(self.dtype).removeprefix("torch.")]
        words += ["bias"] * tail.bias + [tail.kind] * (tail.kind != "plain")
        words += ["tanh"] * tail.tanh + [f"relu({tail.slope:g})"] * (tail.slope != 1)
        return " ".join(words)
