"""A trained generator, from a run or an ONNX file, behind one torch-free interface."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ganforge.errors import UserError
from ganforge.export.latents import LIMIT, latents
from ganforge.pictures import png, sheet

BATCH_PIXELS = 64 * 64 * 64  # bounds the memory of one forward pass
GRID_PIXELS = 8192 * 8192


@dataclass(frozen=True)
class Model:
    draw: Callable[[np.ndarray], np.ndarray]  # float32 latents [N, latent] -> uint8 [N, H, W, C]
    latent: int
    size: tuple[int, int]  # width, height
    channels: int
    step: int
    backend: str  # what computes the pictures

    def sample(self, count: int = 16, *, seed: int = 0) -> np.ndarray:
        """Images 0 to `count - 1` of a seed, as uint8 [count, H, W, C]."""
        _check(count, seed)
        return np.concatenate(list(self._batches(count, seed)))

    def save(self, out: str | Path, count: int = 16, *, seed: int = 0, grid: bool = False) -> list[Path]:
        """Write those images into the folder `out`, one PNG each or one sheet. Replaces no file."""
        _check(count, seed)
        out = Path(out).expanduser()
        if grid:
            if count * self.size[0] * self.size[1] > GRID_PIXELS:
                raise UserError(f"{count} images are too many for one sheet; lower --count or drop --grid")
            paths = [out if out.suffix.lower() == ".png" else out / f"seed{seed}-grid.png"]
        else:
            digits = max(6, len(str(count - 1)))
            paths = [out / f"seed{seed}-{index:0{digits}d}.png" for index in range(count)]
        if taken := next(filter(os.path.lexists, paths), None):
            raise UserError(f"{taken} exists and will not be replaced; choose another --out or --seed")
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        batches = [[sheet(self.sample(count, seed=seed))]] if grid else self._batches(count, seed)
        for path, image in zip(paths, (image for batch in batches for image in batch), strict=True):
            data = png(image)
            with path.open("xb") as file:
                file.write(data)
        return paths

    def _batches(self, count: int, seed: int) -> Iterator[np.ndarray]:
        batch = max(1, BATCH_PIXELS // max(64 * 64, self.size[0] * self.size[1]))
        for start in range(0, count, batch):
            yield self.draw(latents(seed, range(start, min(start + batch, count)), self.latent))


def _check(count: int, seed: int) -> None:
    for name, value, low in (("count", count, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or not low <= value < LIMIT:
            raise UserError(f"{name} must be a whole number from {low} to {LIMIT - 1}, not {value!r}")


def from_onnx(path: Path, device: str | None) -> Model:
    from ganforge.export.description import OnnxError
    from ganforge.export.session import Session

    try:
        session = Session(path, device)
    except OnnxError as error:
        raise UserError(f"cannot run {path}: {error}") from None
    height, width, channels = session.output_shape
    step, backend = int(session.metadata["step"]), f"ONNX Runtime's {session.provider}"
    return Model(session, session.inputs["latent"][0], (width, height), channels, step, backend)
