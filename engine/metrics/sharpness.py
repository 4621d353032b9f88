"""Three measures of sharpness, per pixel and without a threshold. All three also reward noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

NAMES = ("smd", "tenengrad", "laplacian")


def sharpness(grey: Tensor) -> Tensor:
    """Return [N, 3] for [N, H, W]: the means of |dx| + |dy|, the Sobel magnitude and |Laplacian|."""
    sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1]))
    laplace = torch.tensor([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])
    across, down, curve = F.conv2d(grey[:, None], torch.stack([sobel, sobel.T, laplace])[:, None]).unbind(1)
    smd = sum(grey.diff(dim=axis).abs().mean((1, 2)) for axis in (1, 2))
    return torch.stack([smd, across.hypot(down).mean((1, 2)), curve.abs().mean((1, 2))], 1)  # type: ignore[list-item]
