"""The pretrained networks that turn pictures into feature vectors."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ganforge.base import hub
from ganforge.base.errors import UserError
from ganforge.metrics.dino import class_token
from ganforge.runtime.host import true_fp32
from ganforge.runtime.plan import native_precision

DINO = hub.HubModel(
    "dinov2",
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
INCEPTION_CHECKSUM = "sha256:6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
SMALL_SIDE, SIDE = 112, 224  # DINOv2's input. Enlarging a small picture further adds cost but no detail.


class Network(NamedTuple):
    name: str
    stamp: str  # with the name, all that decides the features
    run: Callable[[Tensor], Tensor]  # uint8 [N, 3, H, W] on its device -> [N, D]
    standard: bool = False  # it is the network of FID


def as_colour(images: Tensor) -> Tensor:
    """Returns uint8 [N, H, W, 1, 3 or 4] as [N, 3, H, W], with transparency on white."""
    if images.shape[3] == 4:
        images = (255 - (255 - images[..., :3]) * (images[..., 3:] / 255)).round().byte()
    return images.expand(-1, -1, -1, 3).permute(0, 3, 1, 2)


def _dino(name: str, file: Path, size: tuple[int, int], device: torch.device) -> Network:
    precision = "bf16" if native_precision(device) == "bf16" else "fp32"
    side = SMALL_SIDE if max(size) <= SMALL_SIDE else SIDE

    def run(images: Tensor) -> Tensor:
        images = F.interpolate(images / 255, (side, side), mode="bicubic", antialias=True).clamp(0, 1)
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            return class_token(weights, images)

    try:
        weights = {key: value.float() for key, value in load_file(file, str(device)).items()}
        run(torch.zeros(1, 3, 1, 1, device=device))
    except (SafetensorError, KeyError):
        raise UserError(f"{file} is not a DINOv2 model in the layout of {DINO.repository}") from None
    stamp = str(zlib.crc32(file.read_bytes()))
    return Network(f"{name} at {side} px in {precision}", stamp, run)


def _inception(device: torch.device) -> Network:
    try:
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3
    except ImportError:
        raise UserError("--features inception needs torch-fidelity: pip install torch-fidelity") from None
    folder = Path(torch.hub.get_dir(), "checkpoints")  # where torch-fidelity keeps them too
    # It unpickles the file, so only the checksum makes that safe.
    file = hub.download(URL_INCEPTION_V3, INCEPTION_CHECKSUM, folder, f"Try again, or copy it into {folder}.")
    net = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(file)).to(device)

    def run(images: Tensor) -> Tensor:
        with true_fp32(device):
            return net(images)[0]

    return Network("torch-fidelity's Inception v3", "", run, standard=True)


def network(features: str, size: tuple[int, int], device: torch.device) -> Network:
    """Returns the judging network. `features` is dinov2, inception, or a folder that holds a DINOv2 model."""
    if features == "inception":
        return _inception(device)
    file = hub.weights(features, DINO, "--features", other="inception")
    return _dino(DINO.repository if features == DINO.name else str(features), file, size, device)
