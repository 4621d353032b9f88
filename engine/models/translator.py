"""A trained colouriser or translator, from a run or an ONNX file, behind one torch-free interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_array, as_image, luma, pixels_of
from ganforge.data.images.decode import MODES, ImageSpec, viewed

NATIVE_PIXELS = 50_000_000  # for a model trained on patches, whose network runs on every pixel


def one_image(given: np.ndarray) -> np.ndarray:
    """Return a caller's image as uint8 [H, W, C], or refuse it."""
    image = np.atleast_3d(as_array(given, "images"))
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in MODES or not image.size:
        raise UserError(f"expected a uint8 image, [H, W] or [H, W, C], not {image.dtype} {image.shape}")
    return image


@dataclass(frozen=True)
class Translator:
    forward: Callable[[np.ndarray], np.ndarray]  # uint8 [N, H, W, input_channels] -> [N, H, W, channels]
    task: str
    input_channels: int
    channels: int
    step: int
    backend: str
    fitting: dict[str, Any]  # the data settings that shaped its training images
    size: tuple[int, int]  # of its training images: width, height
    mean: tuple[float, ...]  # of their targets' channels
    identity: str

    def translate(self, image: np.ndarray) -> np.ndarray:
        """Return uint8 [H, W, channels] for uint8 [H, W] or [H, W, C] of any size."""
        image = one_image(image)
        if self.fitting["fit"] == "patch" and image.shape[0] * image.shape[1] > NATIVE_PIXELS:
            raise UserError(f"over the limit of {NATIVE_PIXELS:,} pixels for a model trained on patches")
        if image.shape[2] != self.input_channels:
            image = pixels_of(viewed(image, self.spec(self.input_channels), False)[0])
        return self.forward(np.ascontiguousarray(image)[None])[0]

    def spec(self, channels: int) -> ImageSpec:
        """Return the spec that reads an image as training did, but keeps its size."""
        return ImageSpec(
            (1, 1), channels, "patch", "smooth", self.fitting["background"], self.fitting["white_level"]
        )


def untrained(inputs: np.ndarray, mean: tuple[float, ...], task: str) -> dict[str, np.ndarray]:
    """Return two baselines that need no network, for uint8 [..., H, W, C]. A model should beat both."""
    levels = np.array(mean, np.float32)
    if task == "colorize":
        tinted = (inputs + (levels - luma(levels))).round().clip(0, 255).astype(np.uint8)
        return {"grey": inputs.repeat(3, -1), "tint": tinted}
    shape = (*inputs.shape[:-1], len(mean))
    same = np.array(as_image(inputs.reshape(-1, *inputs.shape[-2:])).convert(MODES[len(mean)])).reshape(shape)
    return {"input": same, "mean": np.broadcast_to(levels.round().astype(np.uint8), shape).copy()}
