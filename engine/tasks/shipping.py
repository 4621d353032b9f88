"""A trained network on its way to the user: out of a checkpoint, and into a model or an ONNX file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.base.errors import UserError
from ganforge.data.images.shapes import Shape
from ganforge.export.description import Description, OnnxError
from ganforge.models.info import AnyModel, ModelInfo
from ganforge.nets.families import FAMILIES
from ganforge.nets.layers import fold
from ganforge.nets.own import check_fit, own_generator
from ganforge.runs.checkpoint import GENERATOR, MODEL, Header
from ganforge.runs.folder import Run
from ganforge.runtime.host import true_fp32

if TYPE_CHECKING:
    from ganforge.export.convert import Converted


@dataclass(frozen=True)
class OnnxForm:
    """What a task's ONNX file takes and gives, and the batches that `export.convert` needs."""

    inputs: dict[str, str]  # name: the values that it takes
    outputs: dict[str, str]
    cases: Sequence[Sequence[Tensor]]  # to check the file on
    typical: Sequence[Sequence[Tensor]] = ()  # for the ranges of int8
    any_size: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    unit: str = "grey levels"  # of its error


def scenes(count: int, height: int, width: int, channels: int) -> list[Tensor]:
    """Returns a case of smooth images with some grain, as uint8 [N, H, W, C]."""
    rng = torch.Generator().manual_seed(0)
    coarse = F.interpolate(torch.rand(count, channels, 5, 5, generator=rng), (height, width), mode="bilinear")
    images = 224 * coarse + 32 * torch.rand(coarse.shape, generator=rng)
    return [images.byte().permute(0, 2, 3, 1).contiguous()]


def restore(run: Run, which: str | int, generator: bool | nn.Module = False) -> tuple[nn.Module, Header]:
    """Returns the network in a run's checkpoint, on the CPU. `generator` is as in `export`."""
    config = run.load(which, None)[0].config
    if (config.network == "own") != isinstance(generator, nn.Module):
        raise UserError(
            f"{run.path} trained built-in networks; leave generator= out"
            if isinstance(generator, nn.Module)
            else f"{run.path} trained your own networks, and holds no code. In Python, give generator= to "
            "`load` or `export`; every command takes the exported file"
        )
    unshipped_g = generator is True and config.task_spec.ships != "g"
    if unshipped_g and not config.adversarial_weight:
        raise UserError(f"{run.path} trained no generator, since its adversarial_weight is 0")
    header, weights = run.load(which, GENERATOR if unshipped_g else MODEL)
    net: Any
    if isinstance(generator, nn.Module):
        net = own_generator(generator, config, len(header.classes))[0].eval()
        check_fit(net.state_dict(), weights)
    else:
        build = FAMILIES[config.network].builder("g" if unshipped_g else config.task_spec.ships)
        with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's seed
            net = build(config, len(header.classes))
    net.load_state_dict(weights)
    fold(net)
    if unshipped_g:  # it is used as any other generator is
        header = replace(
            header, classes=(), config=replace(config, task="generate", latent=net.noise_shape[0])
        )
    return net, header


def as_model(net: nn.Module, header: Header, device: torch.device) -> AnyModel:
    config = header.config
    module = config.task_spec.load().shipped(net, config).to(device)

    def forward(*inputs: np.ndarray) -> np.ndarray:
        with torch.no_grad(), true_fp32(device):
            return module(*(torch.tensor(each, device=device) for each in inputs)).contiguous().cpu().numpy()

    return ModelInfo(
        config.task, header.step, f"torch on {device}", config.size, config.channels, header.classes,
        config.fitting(), config.latent, config.input_channels, header.mean, header.identity(),
        tuple(map(Shape.from_text, header.shapes)),
    ).model(forward)  # fmt: skip


def as_onnx(net: nn.Module, header: Header, precision: str = "fp32") -> tuple["Converted", str]:
    """Returns the checked file, and a summary of it for the user."""
    from ganforge.export.convert import convert  # it imports the compiler, which training does without

    config, task = header.config, header.config.task_spec.load()
    form = task.onnx_form(header, precision)
    description = Description(
        config.task, form.inputs, form.outputs, header.classes, header.step, config.fitting(), precision,
        form.metadata,
    )  # fmt: skip
    try:
        made = convert(
            task.shipped(net, config), description, form.cases, any_size=form.any_size, typical=form.typical
        )
    except OnnxError as error:
        raise UserError(f"the ONNX model failed its check and was not written: {error}") from None
    gain = "" if precision == "fp32" else f" ({made.rate / made.exact_rate:.1f}x fp32)"
    return made, (
        f"Exported step {header.step:,} in {precision}: {len(made.data) / 1e6:.1f} MB, "
        f"{made.rate:,.0f} images/s on this CPU{gain}\n"
        f"Against the run, its error is {made.mean_error:.2g} {form.unit} on average, "
        f"and {made.worst_error:.3g} at most"
    )
