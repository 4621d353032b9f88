"""An ImageNet ResNet-18 that is never trained: D's aid, and the U-Net's encoder."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ganforge.base import hub
from ganforge.base.errors import UserError, first_line
from ganforge.kernels import BlockChain, ConvBlock
from ganforge.nets import convnext
from ganforge.nets.colour import IMAGENET_MEAN, IMAGENET_STD
from ganforge.nets.parts import Residual, Stack

RESNET = hub.HubModel(
    "resnet18",
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
)
STAGES = (64, 128, 256, 512)  # channels, from 1/4 to 1/32 of the image


def _frozen(a: int, b: int, k: int, stride: int, relu: bool = False) -> ConvBlock:
    """Return a convolution with its BatchNorm folded in. Its weights are buffers: saved, but not trained."""
    conv = nn.Conv2d(a, b, k, stride, (k - 1) // 2)
    block = ConvBlock(conv, nn.ReLU(True)) if relu else ConvBlock(conv)
    for name, value in list(conv.named_parameters()):
        delattr(conv, name)
        conv.register_buffer(name, value.detach())
    return block


def _basic_block(a: int, b: int) -> Residual:
    stride = 1 if a == b else 2
    main = BlockChain(_frozen(a, b, 3, stride, relu=True), _frozen(b, b, 3, 1))
    return Residual(main, None if a == b else _frozen(a, b, 1, 2), 0.0)


class ResNet(nn.Module):
    """Holds the first `stages` of a ResNet-18, which are random until given the buffers of `pretrained`."""

    def __init__(self, stages: int = len(STAGES)) -> None:
        super().__init__()
        self.stem = _frozen(3, STAGES[0], 8, 2, relu=True)  # k7 and a zero edge: even filters are faster
        sizes = zip((STAGES[0], *STAGES), STAGES[:stages], strict=False)
        self.stages = nn.ModuleList(Stack(_basic_block(a, b), _basic_block(b, b)) for a, b in sizes)

    def maps(self, x: Tensor) -> Iterator[Tensor]:
        """Yield the feature maps of [N, C, H, W] in [-1, 1]: the stem's at half size, then each stage's."""
        yield (x := self.stem(x[:, :3].expand(-1, 3, -1, -1)))
        x = F.max_pool2d(x, 3, 2, 1)
        for stage in self.stages:
            yield (x := stage(x))


def _folded(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `ResNet`'s buffers, from a ResNet-18 in the layout of timm and torchvision."""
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
            mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
            bias = bias + (weight * (0.5 - mean) / std).sum((1, 2, 3))
            weight = F.pad(weight * 0.5 / std, (0, 1, 0, 1))
        folded |= {f"{name}.0.weight": weight, f"{name}.0.bias": bias}
    return folded


BACKBONES = {  # a setting: its network, where that comes from, and how its file becomes buffers
    "aid": (ResNet, RESNET, _folded),
    "encoder": (ResNet, RESNET, _folded),
    "critic": (convnext.ConvNeXt, convnext.CONVNEXT, convnext.folded),
}


def pretrained(setting: str, value: str) -> dict[str, Tensor]:
    """Return the buffers of the backbone that a setting names."""
    net, model, folded = BACKBONES[setting]
    file = hub.weights(value, model, setting, other="none")
    with torch.random.fork_rng([]):
        shapes = {name: t.shape for name, t in net().named_buffers()}
    refusal = f"{file} does not hold a network in the layout of {model.repository}"
    try:
        buffers = folded(load_file(file))
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise UserError(f"{refusal} ({first_line(error)})") from None
    if {name: t.shape for name, t in buffers.items()} != shapes:
        raise UserError(refusal)
    return buffers
