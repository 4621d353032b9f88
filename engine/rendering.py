"""The generator as users meet it, latents in and pixels out: run by torch, or written as ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ganforge.checkpoint import MODEL, Header
from ganforge.errors import UserError
from ganforge.export.description import Description, OnnxError
from ganforge.export.latents import latents
from ganforge.model import Model
from ganforge.nets.layers import fold
from ganforge.nets.pair import Generator
from ganforge.run import Run


class Pixels(nn.Module):
    """Latents [N, Z], and labels [N] if the model has classes, to uint8 images [N, H, W, C]."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator
        self.eval()

    def forward(self, latent: Tensor, label: Tensor | None = None) -> Tensor:
        levels = (self.generator(latent, label) + 1) * 127.5
        return levels.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """No TF32 or autocast, so that a seed gives one picture on every device and from the ONNX file."""
    backends: Any = torch.backends
    operators = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul)
    previous = [operator.fp32_precision for operator in operators]
    try:
        for operator in operators:
            operator.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for operator, precision in zip(operators, previous, strict=True):
            operator.fp32_precision = precision


def restore(run: Run, which: str | int) -> tuple[nn.Module, Header]:
    """The generator in one of a run's checkpoints, on the CPU."""
    header, weights = run.load(which, MODEL)
    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's seed
        generator = Generator(header.config, len(header.classes))
    generator.load_state_dict(weights)
    fold(generator)
    return generator, header


def as_model(generator: nn.Module, header: Header, device: torch.device) -> Model:
    pixels = Pixels(generator).to(device)

    def draw(latent: np.ndarray, label: np.ndarray | None = None) -> np.ndarray:
        noise = torch.tensor(latent, dtype=torch.float32, device=device)
        labels = None if label is None else torch.tensor(label, device=device)
        with torch.no_grad(), true_fp32(device):
            return pixels(noise, labels).contiguous().cpu().numpy()

    config, backend = header.config, f"torch on {device}"
    return Model(
        draw,
        config.latent,
        config.size,
        config.channels,
        header.step,
        backend,
        header.classes,
        config.fitting(),
    )


def as_onnx(generator: nn.Module, header: Header) -> bytes:
    from ganforge.export.convert import convert

    inputs, examples = (
        {"latent": "normal(0, 1)"},
        [torch.from_numpy(latents(0, range(5), header.config.latent))],
    )
    if classes := len(header.classes):
        inputs["label"] = f"0..{classes - 1}"
        examples.append(torch.arange(-1, 4) % classes)
    description = Description(
        "generate", inputs, {"image": "0..255"}, header.classes, header.step, header.config.fitting()
    )
    try:
        return convert(Pixels(generator), description, examples)
    except OnnxError as error:
        raise UserError(f"the ONNX model failed its check and was not written: {error}") from None
