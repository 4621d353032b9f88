"""A trained network as users meet it, with pixels going in or out: run by torch, or written as ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.checkpoint import GENERATOR, MODEL, Header
from ganforge.classifier import Classifier
from ganforge.errors import UserError
from ganforge.export.description import Description, OnnxError
from ganforge.export.latents import latents
from ganforge.model import Model
from ganforge.nets import pair
from ganforge.nets.any_size import AnySize
from ganforge.nets.classifiers import Probabilities
from ganforge.nets.layers import fold
from ganforge.run import Run
from ganforge.translator import Translator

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


def restore(run: Run, which: str | int, of_generator: bool = False) -> tuple[nn.Module, Header]:
    """The model in a run's checkpoint, on the CPU; or a classifier's generator, as a model of its own."""
    header = run.load(which, None)[0]
    classifying = header.config.task == "classify"
    if of_generator and classifying and not header.config.adversarial_weight:
        raise UserError(f"{run.path} trained no generator, since its adversarial_weight is 0")
    header, weights = run.load(which, GENERATOR if of_generator and classifying else MODEL)
    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's seed
        build = pair.discriminator if classifying and not of_generator else pair.generator
        net = build(header.config, len(header.classes))
    net.load_state_dict(weights)
    fold(net)
    if classifying and isinstance(net, pair.Generator):
        header = replace(
            header, classes=(), config=replace(header.config, task="generate", latent=net.noise_shape[0])
        )
    return net, header


def _run(module: nn.Module, device: torch.device, *inputs: np.ndarray) -> np.ndarray:
    with torch.no_grad(), true_fp32(device):
        return module(*(torch.tensor(each, device=device) for each in inputs)).contiguous().cpu().numpy()


def _paired(header: Header) -> dict[str, Any]:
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
    return Translator(forward, config.task, *channels, step, backend, config.fitting(), **_paired(header))


def _scenes(count: int, height: int, width: int, channels: int) -> Tensor:
    """Smooth images with some grain, as uint8 [N, H, W, C]."""
    rng = torch.Generator().manual_seed(0)
    coarse = F.interpolate(torch.rand(count, channels, 5, 5, generator=rng), (height, width), mode="bilinear")
    return (
        (224 * coarse + 32 * torch.rand(coarse.shape, generator=rng)).byte().permute(0, 2, 3, 1).contiguous()
    )


def as_onnx(net: nn.Module, header: Header) -> bytes:
    from ganforge.export.convert import convert

    config, others = header.config, list[Tensor]()
    describe = partial(
        Description, config.task, classes=header.classes, step=header.step, fitting=config.fitting()
    )
    if config.task == "generate":
        inputs, examples = {"latent": "normal(0, 1)"}, [torch.from_numpy(latents(0, range(5), config.latent))]
        if classes := len(header.classes):
            inputs["label"] = f"0..{classes - 1}"
            examples.append(torch.arange(-1, 4) % classes)
        module: nn.Module = Pixels(net)
        description = describe(inputs, {"image": "0..255"})
    elif config.task == "classify":
        module, examples = Probabilities(net), [_scenes(5, *config.size[::-1], config.channels)]
        description = describe({"image": "0..255"}, {"probabilities": "0..1"})
    else:
        (width, height), module = config.size, AnySize(net, config)
        shapes = ((5, height + 67, width + 131), (1, 7, 7), (1, 2 * height + 1, width))
        first, *others = (_scenes(*shape, config.input_channels) for shape in shapes)
        examples = [first]
        description = describe({"image": "0..255"}, {"output": "0..255"}, more=_paired(header))
    try:
        return convert(module, description, examples, others)
    except OnnxError as error:
        raise UserError(f"the ONNX model failed its check and was not written: {error}") from None
