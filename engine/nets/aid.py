"""Help for a discriminator that has few images: three small ones, on a pretrained ResNet-18's features.

They know edges and textures from the start, and give G its detail (Sauer et al. 2021; Kumari et al. 2022).
Alone, or from the first step, they leave it grey and repetitive.
"""

from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ganforge.config import Config
from ganforge.errors import UserError
from ganforge.hub import WEIGHTS, download
from ganforge.kernels import BlockChain, ConvBlock
from ganforge.nets.parts import Residual, Stack, halved, initialised, judging

RESNET = "timm/resnet18.a1_in1k"
STAGES = (64, 128, 256)  # channels, at 1/4, 1/8 and 1/16 of the image
HEAD = 128
PULL = 0.02  # of their gradient reaches G: it is far steeper than D's own, and cares little for colour
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's pixels, from 0 to 1


def _fixed(a: int, b: int, k: int, stride: int, relu: bool = False) -> ConvBlock:
    """A convolution with its BatchNorm folded in. Buffers are saved with the run, and never trained."""
    conv = nn.Conv2d(a, b, k, stride, (k - 1) // 2)
    block = ConvBlock(conv, *[nn.ReLU(True)] * relu)
    for name, value in list(conv.named_parameters()):
        delattr(conv, name)
        conv.register_buffer(name, value.detach())
    return block


def _basic(a: int, b: int) -> Residual:
    stride = 1 if a == b else 2
    main = BlockChain(_fixed(a, b, 3, stride, relu=True), _fixed(b, b, 3, 1))
    return Residual(main, None if a == b else _fixed(a, b, 1, 2), 0.0)


def _head(config: Config, channels: int, size: tuple[int, int], outputs: int) -> nn.Module:
    halvings = (min(size) // 4).bit_length() - 1
    blocks = [judging(config, HEAD if level else channels, HEAD, 4, 2, 1) for level in range(halvings)]
    left = (size[0] >> len(blocks), size[1] >> len(blocks))
    blocks = blocks or [judging(config, channels, HEAD, 3, 1, 1)]
    return initialised(BlockChain(*blocks, ConvBlock(nn.Conv2d(HEAD, outputs, left))))


class Aid(nn.Module):
    """images: [N, C, H, W] -> [N, outputs, 3]. Its ResNet is random until it is given `pretrained`."""

    def __init__(self, config: Config, outputs: int) -> None:
        super().__init__()
        self.stem = _fixed(
            3, STAGES[0], 8, 2, relu=True
        )  # k7 and a zero edge: even filters have faster forms
        self.stages = nn.ModuleList(
            Stack(_basic(a, b), _basic(b, b)) for a, b in zip((STAGES[0], *STAGES), STAGES, strict=False)
        )
        sizes = ([-(-side >> (1 + level)) for side in halved(config, 1)] for level in range(len(STAGES)))
        self.heads = nn.ModuleList(
            _head(config, channels, (h, w), outputs) for channels, (h, w) in zip(STAGES, sizes, strict=True)
        )

    def forward(self, x: Tensor, groups: int = 1) -> Tensor:
        x, outputs = x[:, :3].expand(-1, 3, -1, -1), []
        x = x.detach().lerp(x, PULL) if x.requires_grad else x
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        for stage, head in zip(self.stages, self.heads, strict=True):
            outputs.append(head(x := stage(x), groups).flatten(2))
        return torch.cat(outputs, 2)


def _folded(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`Aid`'s buffers, from a ResNet-18 in the layout of timm and torchvision."""
    sources = {"stem": ("conv1", "bn1")}
    for stage in range(len(STAGES)):
        for block in range(2):
            ours, theirs = f"stages.{stage}.{block}", f"layer{stage + 1}.{block}"
            sources |= {
                f"{ours}.main.{n}": (f"{theirs}.conv{n + 1}", f"{theirs}.bn{n + 1}") for n in range(2)
            }
            if stage and not block:
                sources[f"{ours}.skip"] = f"{theirs}.downsample.0", f"{theirs}.downsample.1"
    folded: dict[str, Tensor] = {}
    for name, (conv, norm) in sources.items():
        gain = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + 1e-5).rsqrt()
        weight = weights[f"{conv}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        if name == "stem":  # it takes pixels from -1 to 1
            mean, deviation = torch.tensor([MEAN, DEVIATION])[..., None, None]
            bias = bias + (weight * (0.5 - mean) / deviation).sum((1, 2, 3))
            weight = F.pad(weight * 0.5 / deviation, (0, 1, 0, 1))
        folded |= {f"{name}.0.weight": weight, f"{name}.0.bias": bias}
    return folded


def pretrained(aid: str) -> dict[str, Tensor]:
    """The buffers of the ResNet that the setting `aid` names."""
    named = aid == "resnet18"
    file = download(RESNET, "--set aid=FOLDER") if named else Path(aid, WEIGHTS).expanduser()
    if not file.is_file():
        raise UserError(f"aid must be none, resnet18 or a folder with a {WEIGHTS}, not {aid!r}")
    with torch.device("meta"):
        shapes = {
            name: t.shape for name, t in Aid(Config(), 1).named_buffers() if not name.startswith("heads")
        }
    with suppress(SafetensorError, KeyError, RuntimeError):
        buffers = _folded(load_file(file))
        if {name: t.shape for name, t in buffers.items()} == shapes:
            return buffers
    raise UserError(f"{file} is not a ResNet-18 in the layout of {RESNET}")
