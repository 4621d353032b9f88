"""A trained network as users meet it, with pixels going in or out, and run by torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ganforge.base.errors import UserError
from ganforge.models.classifier import Classifier
from ganforge.models.generator import Model
from ganforge.models.translator import Translator
from ganforge.nets import families
from ganforge.nets.any_size import AnySize
from ganforge.nets.classifiers import Probabilities
from ganforge.nets.layers import fold
from ganforge.nets.own import check_fit, own_generator
from ganforge.runs.checkpoint import GENERATOR, MODEL, Header
from ganforge.runs.folder import Run

Trained = Model | Translator | Classifier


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


def restore(run: Run, which: str | int, generator: bool | nn.Module = False) -> tuple[nn.Module, Header]:
    """The model in a run's checkpoint, on the CPU. `generator` is as in `export`."""
    header = run.load(which, None)[0]
    classifying, of_generator = header.config.task == "classify", generator is True
    if (header.config.network == "own") != isinstance(generator, nn.Module):
        raise UserError(
            f"{run.path} trained built-in networks; leave generator= out"
            if isinstance(generator, nn.Module)
            else f"{run.path} trained your own networks, and holds no code. In Python, give generator= to "
            "`load` or `export`; every command takes the exported file"
        )
    if of_generator and classifying and not header.config.adversarial_weight:
        raise UserError(f"{run.path} trained no generator, since its adversarial_weight is 0")
    header, weights = run.load(which, GENERATOR if of_generator and classifying else MODEL)
    net: nn.Module
    if isinstance(generator, nn.Module):
        check_fit(
            (net := own_generator(generator, header.config, len(header.classes))[0].eval()).state_dict(),
            weights,
        )
    else:
        with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's seed
            build = families.discriminator if classifying and not of_generator else families.generator
            net = build(header.config, len(header.classes))
    net.load_state_dict(weights)
    fold(net)
    if classifying and isinstance(net, families.Generator):
        header = replace(
            header, classes=(), config=replace(header.config, task="generate", latent=net.noise_shape[0])
        )
    return net, header


def _run(module: nn.Module, device: torch.device, *inputs: np.ndarray) -> np.ndarray:
    with torch.no_grad(), true_fp32(device):
        return module(*(torch.tensor(each, device=device) for each in inputs)).contiguous().cpu().numpy()


def paired_facts(header: Header) -> dict[str, Any]:
    """What a `Translator` knows of its training."""
    config = header.config
    return {"size": config.size, "mean": header.mean, "identity": header.identity()}


def as_model(net: nn.Module, header: Header, device: torch.device) -> Trained:
    config, step, backend = header.config, header.step, f"torch on {device}"
    if config.task == "generate":
        draw = partial(_run, Pixels(net).to(device), device)
        return Model(
            draw, config.latent, config.size, config.channels, step, backend, header.classes, config.fitting()
        )
    if config.task == "classify":
        forward = partial(_run, Probabilities(net).to(device), device)
        return Classifier(
            forward, config.size, config.channels, header.classes, step, backend, config.fitting()
        )
    forward = partial(_run, AnySize(net, config).to(device), device)
    channels = config.input_channels, config.channels
    return Translator(
        forward, config.task, *channels, step, backend, config.fitting(), **paired_facts(header)
    )
