"""Open a user's data for training."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ganforge.data import demo
from ganforge.data.batches import Batches
from ganforge.data.resident import ResidentBatches
from ganforge.data.settings import DataSettings
from ganforge.errors import UserError


@dataclass
class Dataset:
    count: int
    size: tuple[int, int]  # width, height
    channels: int
    classes: tuple[str, ...]
    fingerprint: str
    images: torch.Tensor

    def batches(self, batch: int, seed: int) -> Batches:
        return ResidentBatches(self.images, batch, seed)

    def close(self) -> None:
        """Release the pictures."""
        self.images = torch.empty(0)


def open_dataset(
    data: str | os.PathLike[str] | np.ndarray,
    settings: DataSettings,
    *,
    device: torch.device | str,
    exclude: Iterable[str | os.PathLike[str]] = (),
    say: Callable[[str], None],
) -> Dataset:
    """Decode `data` once and keep it on `device`."""
    size = (64, 64) if settings.size == "auto" else settings.size
    channels = 3 if settings.channels == "auto" else settings.channels
    classes: tuple[str, ...] = ()
    pictures: Iterable[Image.Image]
    if isinstance(data, np.ndarray):
        pictures = (Image.fromarray(a[..., 0] if a.shape[2:] == (1,) else a) for a in data)
    elif data == "demo":
        pictures, classes = map(demo.draw, range(demo.COUNT)), demo.CLASSES
    else:
        root = Path(data).resolve()
        runs = [Path(p).resolve() for p in exclude] + [p.parent for p in root.rglob("checkpoints")]
        found = (p for p in root.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
        paths = sorted(p for p in found if not any(p.is_relative_to(run) for run in runs))
        if not paths:
            raise UserError(f"No images in {data}: expected a folder of JPEG or PNG files.")
        pictures = map(Image.open, paths)
        classes = tuple(sorted({p.relative_to(root).parts[0] for p in paths if p.parent != root}))
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    pixels = np.stack([np.atleast_3d(np.asarray(ImageOps.fit(p.convert(mode), size))) for p in pictures])
    say(f"Data: {len(pixels):,} images at {size[0]}x{size[1]}x{channels}, resident on {device}")
    fingerprint = hashlib.sha256(pixels.data).hexdigest()
    return Dataset(len(pixels), size, channels, classes, fingerprint, torch.from_numpy(pixels).to(device))
