"""What is known of a trained model, wherever it came from, and the one constructor that takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ganforge.config.tasks import TASKS
from ganforge.data.images.shapes import Shape
from ganforge.models.classifier import Classifier
from ganforge.models.generator import Model
from ganforge.models.painter import Painter
from ganforge.models.translator import Translator

AnyModel = Model | Translator | Classifier | Painter


@dataclass(frozen=True)
class ModelInfo:
    task: str
    step: int
    backend: str  # what computes its outputs
    size: tuple[int, int]  # of its training images: width, height
    channels: int
    classes: tuple[str, ...]
    fitting: dict[str, Any]  # the data settings that shaped those images
    latent: int = 0  # a generator's or a painter's
    input_channels: int = 1  # the next three are a translator's
    mean: tuple[float, ...] = ()
    identity: str = ""
    shapes: tuple[Shape, ...] = ()  # a painter's

    def model(self, forward: Callable[..., np.ndarray]) -> AnyModel:
        """Returns the kind of model that the task gives its user, around a run's or a file's `forward`."""
        size, channels, step, backend, fitting = (
            self.size,
            self.channels,
            self.step,
            self.backend,
            self.fitting,
        )
        match TASKS[self.task].model:
            case "generator":
                return Model(forward, self.latent, size, channels, step, backend, self.classes, fitting)
            case "classifier":
                return Classifier(forward, size, channels, self.classes, step, backend, fitting)
            case "painter":
                return Painter(
                    forward, self.latent, size, channels, step, backend, self.classes, fitting, self.shapes
                )
            case "translator":
                return Translator(
                    forward, self.task, self.input_channels, channels, step, backend, fitting, size,
                    self.mean, self.identity,
                )  # fmt: skip
