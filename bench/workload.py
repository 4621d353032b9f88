"""The job that benchmarks and checks share: `dcgan-2015` on seeded random images."""

from dataclasses import replace
from typing import Any

import torch

from ganforge.config import recipe
from ganforge.config.settings import Config
from ganforge.data.loaders.resident import ResidentBatches
from ganforge.kernels.blocks import Kernels
from ganforge.runtime.ranks import ALONE, Ranks
from ganforge.tasks.task import TrainingData
from ganforge.training.stepper import Start, Stepper

CLASSES = 2


def config(**changes: Any) -> Config:
    return replace(of_recipe("dcgan-2015", batch=128), **changes)


def of_recipe(name: str, kind: str = "cuda", /, **changes: Any) -> Config:
    """Returns a recipe's settings, as they would be resolved on colour images in classes."""
    settings = recipe.read(name)[kind].updated(changes)
    usual = {"size": (64, 64), "channels": 3, "input_channels": 1, "conditional": True}
    return settings.resolved(
        **{key: value for key, value in usual.items() if getattr(settings, key) == "auto"}
    )


def batches(settings: Config, device: str | torch.device) -> ResidentBatches:
    """Smooth blobs, not white noise, so that the discriminator has something to learn."""
    (width, height), rng = settings.size, torch.Generator().manual_seed(0)
    depth = settings.channels + settings.input_channels * (settings.reads in ("pairs", "defects"))
    coarse = torch.rand(4 * settings.batch, depth, 6, 6, generator=rng)
    images = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear").mul(255).byte()
    images, labels = images.permute(0, 2, 3, 1).contiguous().to(device), torch.arange(len(images)) % CLASSES
    return ResidentBatches(images, settings.batch, settings.seed, labels)


def training_data(settings: Config, resident: ResidentBatches) -> TrainingData:
    counts = [2] * CLASSES if settings.conditional or settings.reads in ("labelled", "defects") else []
    return TrainingData(resident, counts, resident.images[: sum(counts)], count=len(resident.images))


def stepper(settings: Config, resident: ResidentBatches) -> Stepper:
    """Returns one that is planned as `train` would plan it, from the recipe's own budget."""
    seconds = None if settings.minutes is None else 60 * settings.minutes
    start = Start(settings.total_steps(len(resident.images)), seconds)
    return Stepper(settings, training_data(settings, resident), start)


def task(
    settings: Config, device: str | torch.device, dtype: torch.dtype, kernels: Kernels, ranks: Ranks = ALONE
) -> Any:
    data = training_data(settings, batches(settings, device))
    data.batches.prepare(0)
    return settings.task_spec.load()(settings, data, dtype, kernels, ranks=ranks)
