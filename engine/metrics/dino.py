"""DINOv2's forward pass (Oquab et al. 2023), on weights in the layout of the Hugging Face hub.

`transformers` would add seconds to every start, and cannot load it from a folder that has a `kernels/` in it.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ganforge.nets.colour import IMAGENET_MEAN, IMAGENET_STD

HEAD_DIM = 64  # channels of each attention head, in every size of the model


def class_token(weights: dict[str, Tensor], images: Tensor) -> Tensor:
    """Return [N, D] for images [N, 3, S, S] in [0, 1], where S is a multiple of the patch size."""

    def affine(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *affine(name), 1e-6)

    mean, std = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    filters, bias = affine("embeddings.patch_embeddings.projection")
    patches = F.conv2d((images - mean) / std, filters, bias, stride=filters.shape[-1])
    positions = weights["embeddings.position_embeddings"]
    grid = positions[:, 1:].mT.unflatten(2, (math.isqrt(positions.shape[1] - 1), -1))
    patches = patches + F.interpolate(grid, patches.shape[2:], mode="bicubic")
    token = (weights["embeddings.cls_token"] + positions[:, :1]).expand(len(images), -1, -1)
    x = torch.cat([token, patches.flatten(2).mT], 1)  # [N, tokens, D]

    layers = (f"encoder.layer.{number}." for number in itertools.count())
    for layer in itertools.takewhile(lambda name: f"{name}norm1.weight" in weights, layers):
        h = norm(x, layer + "norm1")
        q, k, v = (
            F.linear(h, *affine(f"{layer}attention.attention.{name}"))
            .unflatten(2, (-1, HEAD_DIM))
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        h = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        h = F.linear(h, *affine(layer + "attention.output.dense"))
        x = x.addcmul(h, weights[layer + "layer_scale1.lambda1"])
        h = F.gelu(F.linear(norm(x, layer + "norm2"), *affine(layer + "mlp.fc1")))
        x = x.addcmul(F.linear(h, *affine(layer + "mlp.fc2")), weights[layer + "layer_scale2.lambda1"])
    return norm(x[:, 0], "layernorm")
