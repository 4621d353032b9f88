"""The job that benchmarks and checks share: `dcgan-2015` on seeded random images."""

from dataclasses import replace
from typing import Any

import torch

from ganforge.config import recipe
from ganforge.config.settings import Config
from ganforge.data.loaders.resident import ResidentBatches
from ganforge.kernels.blocks import Kernels
from ganforge.runtime.ranks import ALONE, Ranks
from ganforge.tasks.task import Task
from ganforge.training.stepper import TASKS, Stepper

CLASSES = 2


def config(**changes: Any) -> Config:
    return replace(of_recipe("dcgan-2015", batch=128), **changes)


def of_recipe(name: str, kind: str = "cuda", /, **changes: Any) -> Config:
    """Another recipe's settings, as they would be resolved on colour images in classes."""
    settings = recipe.read(name)[kind]
    resolved = {"size": 64, "channels": 3, "input_channels": 1, "conditional": True}
    return settings.updated({k: v for k, v in resolved.items() if getattr(settings, k) == "auto"} | changes)


def batches(settings: Config, device: str | torch.device) -> ResidentBatches:
    """Smooth blobs, not white noise, so that the discriminator has something to learn."""
    (width, height), rng = settings.size, torch.Generator().manual_seed(0)
    depth = settings.channels + settings.input_channels * (settings.reads == "pairs")
    coarse = torch.rand(4 * settings.batch, depth, 6, 6, generator=rng)
    images = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear").mul(255).byte()
    images, labels = images.permute(0, 2, 3, 1).contiguous().to(device), torch.arange(len(images)) % CLASSES
    return ResidentBatches(images, settings.batch, settings.seed, labels)


def counts(settings: Config) -> list[int]:
    return [2] * CLASSES * bool(settings.conditional or settings.reads == "labelled")


def stepper(settings: Config, data: ResidentBatches) -> Stepper:
    """Returns one that is planned as `train` would plan it, from the recipe's own budget."""
    known, steps = counts(settings), settings.total_steps(len(data.images))
    seconds = None if settings.minutes is None else 60 * settings.minutes
    return Stepper(
        settings, data, known, examples=data.images[: sum(known)], steps_left=steps, seconds_left=seconds,
        say=lambda _: None,
    )  # fmt: skip


def task(
    settings: Config, device: str | torch.device, dtype: torch.dtype, kernels: Kernels, ranks: Ranks = ALONE
) -> Task:
    data, known = batches(settings, device), counts(settings)
    made = TASKS[settings.task](settings, data, dtype, kernels, known, data.images[: sum(known)], ranks=ranks)
    made.batches.prepare(0)
    return made
