"""DINOv2's forward pass (Oquab et al. 2023), on weights in the layout of the Hugging Face hub.

`transformers` would add seconds to every start, and cannot load it from a folder that has a `kernels/` in it.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD = 64  # channels of each attention head, in every size of the model
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def class_token(weights: dict[str, Tensor], images: Tensor) -> Tensor:
    """images: [N, 3, S, S] in [0, 1], for S a multiple of the patch size -> [N, D]."""

    def pair(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *pair(name), 1e-6)

    mean, deviation = images.new_tensor([MEAN, DEVIATION])[..., None, None]
    filters, bias = pair("embeddings.patch_embeddings.projection")
    patches = F.conv2d((images - mean) / deviation, filters, bias, stride=filters.shape[-1])
    places = weights["embeddings.position_embeddings"]
    grid = places[:, 1:].mT.unflatten(2, (math.isqrt(places.shape[1] - 1), -1))
    patches = patches + F.interpolate(grid, patches.shape[2:], mode="bicubic")
    first = (weights["embeddings.cls_token"] + places[:, :1]).expand(len(images), -1, -1)
    x = torch.cat([first, patches.flatten(2).mT], 1)  # [N, tokens, D]

    layers = (f"encoder.layer.{number}." for number in itertools.count())
    for layer in itertools.takewhile(lambda name: f"{name}norm1.weight" in weights, layers):
        h = norm(x, layer + "norm1")
        q, k, v = (
            F.linear(h, *pair(f"{layer}attention.attention.{name}")).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        h = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        h = F.linear(h, *pair(layer + "attention.output.dense"))
        x = x.addcmul(h, weights[layer + "layer_scale1.lambda1"])
        h = F.gelu(F.linear(norm(x, layer + "norm2"), *pair(layer + "mlp.fc1")))
        x = x.addcmul(F.linear(h, *pair(layer + "mlp.fc2")), weights[layer + "layer_scale2.lambda1"])
    return norm(x[:, 0], "layernorm")
