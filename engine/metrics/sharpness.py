"""Three measures of sharpness, per pixel and without a threshold. All three also reward noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ganforge.nets import colour as colours

NAMES = ("smd", "tenengrad", "laplacian")


def luma(colour: Tensor) -> Tensor:
    """uint8 [N, 3, H, W] as BT.601 grey levels from 0 to 255, [N, H, W]."""
    return colours.luma(colour, 1)[:, 0]


def sharpness(grey: Tensor) -> Tensor:
    """[N, 3]: |dx| + |dy| of neighbours; the Sobel magnitude; the absolute 4-neighbour Laplacian."""
    sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1]))
    laplace = torch.tensor([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])
    across, down, curve = F.conv2d(grey[:, None], torch.stack([sobel, sobel.T, laplace])[:, None]).unbind(1)
    smd = sum(grey.diff(dim=axis).abs().mean((1, 2)) for axis in (1, 2))
    return torch.stack([smd, across.hypot(down).mean((1, 2)), curve.abs().mean((1, 2))], 1)  # type: ignore[list-item]
