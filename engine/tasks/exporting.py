"""A trained network as an ONNX file: what it says of itself, and the inputs that it is checked on."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.base.errors import UserError
from ganforge.export.convert import Batch, Converted, convert
from ganforge.export.description import Description, OnnxError
from ganforge.export.latents import latents
from ganforge.models.generator import batch_length
from ganforge.nets.any_size import AnySize
from ganforge.nets.classifiers import Probabilities
from ganforge.runs.checkpoint import Header
from ganforge.tasks.shipping import Pixels, paired_facts

RANGE_BATCHES, RANGE_SEED = 8, 1  # int8 takes its ranges from other images than those it is checked on


def _scenes(count: int, height: int, width: int, channels: int) -> Batch:
    """Smooth images with some grain, as uint8 [N, H, W, C]."""
    rng = torch.Generator().manual_seed(0)
    coarse = F.interpolate(torch.rand(count, channels, 5, 5, generator=rng), (height, width), mode="bilinear")
    images = 224 * coarse + 32 * torch.rand(coarse.shape, generator=rng)
    return [images.byte().permute(0, 2, 3, 1).contiguous()]


def _draws(header: Header, seed: int, batches: int) -> list[Batch]:
    """Labels are spread over the classes, from the last to the first."""
    count, classes = max(5, batch_length(*header.config.size) // 2), len(header.classes)
    inputs: list[Tensor] = [torch.from_numpy(latents(seed, range(batches * count), header.config.latent))]
    inputs += [torch.linspace(classes - 1, 0, batches * count).round().long()] * bool(classes)
    return list(zip(*(each.split(count) for each in inputs), strict=True))


def as_onnx(net: nn.Module, header: Header, precision: str = "fp32") -> Converted:
    config, classes = header.config, header.classes
    describe = partial(
        Description,
        config.task,
        classes=classes,
        step=header.step,
        fitting=config.fitting(),
        precision=precision,
    )
    width, height = config.size
    try:
        if config.task == "generate":
            inputs = {"latent": "normal(0, 1)"} | ({"label": f"0..{len(classes) - 1}"} if classes else {})
            typical = _draws(header, RANGE_SEED, RANGE_BATCHES) if precision == "int8" else []
            return convert(
                Pixels(net), describe(inputs, {"image": "0..255"}), _draws(header, 0, 1), typical=typical
            )
        if config.task == "classify":
            description = describe({"image": "0..255"}, {"probabilities": "0..1"})
            count = max(5, batch_length(width, height))
            return convert(Probabilities(net), description, [_scenes(count, height, width, config.channels)])
        description = describe({"image": "0..255"}, {"output": "0..255"}, more=paired_facts(header))
        shapes = ((5, height + 67, width + 131), (1, 7, 7), (1, 2 * height + 1, width))
        cases = [_scenes(*shape, config.input_channels) for shape in shapes]
        return convert(AnySize(net, config), description, cases, any_size=True)
    except OnnxError as error:
        raise UserError(f"the ONNX model failed its check and was not written: {error}") from None


def summary(made: Converted, header: Header, precision: str) -> str:
    unit = "in probability" if header.config.task == "classify" else "grey levels"
    gain = "" if precision == "fp32" else f" ({made.rate / made.exact_rate:.1f}x fp32)"
    return (
        f"Exported step {header.step:,} in {precision}: {len(made.data) / 1e6:.1f} MB, "
        f"{made.rate:,.0f} images/s on this CPU{gain}\n"
        f"Against the run, its error is {made.mean_error:.2g} {unit} on average, "
        f"and {made.worst_error:.3g} at most"
    )
