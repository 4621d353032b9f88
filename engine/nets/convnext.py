"""An ImageNet ConvNeXt-atto (Liu et al. 2022) that is never trained: the critic's backbone.

Maps are [N, H, W, C]. Every scale and shift that can be is folded into the layer beside it, and each tensor
is a buffer of two or more dimensions, so that the optimiser holds it in the step's precision.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.base import hub
from ganforge.nets.colour import IMAGENET_MEAN, IMAGENET_STD

CONVNEXT = hub.HubModel(
    "convnext",
    "timm/convnext_atto.d2_in1k",
    "435c0a8d02d5b872e90c8cde36887465982cb399",
    "0f70bc49f1896c8c15af857d2d1d418abfaf097a62b4e29a35e6e65b752f5953",
)
STAGES, DEPTHS = (40, 80, 160, 320), (2, 2, 6, 2)  # channels and blocks, from 1/4 to 1/32 of the image
EPS = 1e-6


def _normalised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS)


class Dense(nn.Module):
    """A frozen layer that takes each `patch` x `patch` pixels to one."""

    weight: Tensor
    bias: Tensor

    def __init__(self, inputs: int, outputs: int, patch: int = 1) -> None:
        super().__init__()
        self.patch = patch
        self.register_buffer("weight", torch.randn(outputs, inputs * patch**2) / (inputs * patch**2) ** 0.5)
        self.register_buffer("bias", torch.zeros(1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        if (patch := self.patch) > 1:
            n, h, w, c = x.shape
            x = x.reshape(n, h // patch, patch, w // patch, patch * c).transpose(2, 3).flatten(3)
        return F.linear(x, self.weight, self.bias[0])


class Block(nn.Module):
    filters: Tensor
    bias: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(channels, 1, 7, 7) / 7)
        self.register_buffer("bias", torch.zeros(1, channels))
        self.expand, self.project = Dense(channels, 4 * channels), Dense(4 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        mixed = F.conv2d(x.permute(0, 3, 1, 2), self.filters, self.bias[0], padding=3, groups=x.shape[3])
        return x + self.project(F.gelu(self.expand(_normalised(mixed.permute(0, 2, 3, 1)))))


class ConvNeXt(nn.Module):
    """RGB in [-1, 1], with sides that 32 divides, to each stage's map. It is random until it is loaded."""

    affine: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = Dense(3, STAGES[0], 4)
        self.register_buffer(
            "affine", torch.tensor([[1.0], [0.0]]).repeat(1, STAGES[0])
        )  # of the stem's norm
        self.downsamples = nn.ModuleList(Dense(a, b, 2) for a, b in pairwise(STAGES))
        self.stages = nn.ModuleList(
            nn.Sequential(*(Block(channels) for _ in range(depth)))
            for channels, depth in zip(STAGES, DEPTHS, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stages[0](torch.addcmul(self.affine[1], _normalised(self.stem(images)), self.affine[0]))]
        for downsample, stage in zip(self.downsamples, self.stages[1:], strict=True):
            maps.append(stage(downsample(_normalised(maps[-1]))))
        return maps


def folded(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns `ConvNeXt`'s buffers, from weights in timm's layout."""
    buffers = {"affine": torch.stack([weights["stem.1.weight"], weights["stem.1.bias"]])}

    def dense(ours: str, theirs: str, scale: Tensor, shift: Tensor, gain: Tensor | float = 1.0) -> None:
        """Adds a layer that stands for gain * conv(scale * x + shift)."""
        weight = weights[f"{theirs}.weight"].permute(0, 2, 3, 1)
        bias = weights[f"{theirs}.bias"] + (weight * shift).sum((1, 2, 3))
        buffers[f"{ours}.weight"] = ((weight * scale).flatten(1).T * gain).T
        buffers[f"{ours}.bias"] = (bias * gain)[None]

    def affine(norm: str) -> tuple[Tensor, Tensor]:
        return weights[f"{norm}.weight"], weights[f"{norm}.bias"]

    mean, deviation = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])
    dense("stem", "stem.0", 0.5 / deviation, (0.5 - mean) / deviation)
    for stage, depth in enumerate(DEPTHS):
        if stage:
            theirs = f"stages.{stage}.downsample"
            dense(f"downsamples.{stage - 1}", f"{theirs}.1", *affine(f"{theirs}.0"))
        for block in range(depth):
            ours, theirs = f"stages.{stage}.{block}", f"stages.{stage}.blocks.{block}"
            buffers[f"{ours}.filters"] = weights[f"{theirs}.conv_dw.weight"]
            buffers[f"{ours}.bias"] = weights[f"{theirs}.conv_dw.bias"][None]
            dense(f"{ours}.expand", f"{theirs}.mlp.fc1", *affine(f"{theirs}.norm"))
            dense(
                f"{ours}.project",
                f"{theirs}.mlp.fc2",
                torch.ones(1),
                torch.zeros(1),
                weights[f"{theirs}.gamma"],
            )
    return buffers
