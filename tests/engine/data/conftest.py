import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from ganforge.config.data import DataSettings
from ganforge.data.loaders.dataset import open_dataset
from ganforge.data.loaders.inspection import inspect


class User:
    """Builds a user's data under `root`, and opens it."""

    def __init__(self, folder):
        self.folder, self.root, self.cache = folder, folder / "photos", folder / "cache"
        self.said, self.opened = [], []
        self.root.mkdir()

    @staticmethod
    def scene(seed=0, size=(48, 32)):
        """Smooth and colourful, so that lossy formats keep it, and different for each seed."""
        coarse = np.random.default_rng(seed).integers(40, 216, (3, 4, 3), np.uint8)
        return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)

    @staticmethod
    def encoded(image, format, **options):
        file = io.BytesIO()
        image.save(file, format, **options)
        return file.getvalue()

    def put(self, name, content=None, **options):
        """Write bytes, an image or an array; by default, a scene."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            image = Image.fromarray(content) if isinstance(content, np.ndarray) else content or self.scene()
            image.save(path, **({"quality": 98, "subsampling": 0} if path.suffix == ".jpg" else {}) | options)
        return path

    def numbered(self, count, name="{:03}.png", side=8):
        """Flat images, each of the grey level that is its number."""
        for number in range(count):
            self.put(name.format(number), np.full((side, side), number, np.uint8))

    def zipped(self, members, method=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(self.folder / "set.zip", "w", method) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return self.folder / "set.zip"

    def open(self, data=None, device="cpu", barred=(), **settings):
        data = self.root if data is None else data
        dataset = open_dataset(
            data, DataSettings(**settings), device=device, exclude=barred, say=self.said.append
        )
        self.opened.append(dataset)
        return dataset

    def inspect(self, data=None, out=None, **settings):
        return inspect(self.root if data is None else data, DataSettings(**settings), out)

    def pixels(self, data=None, **settings):
        """Every picture, in name order."""
        return self.open(data, **settings).batches(1, 0).images.numpy().astype(int)

    @staticmethod
    def batch(batches, step):
        """What the training step gathers: images and labels."""
        batches.prepare(step)
        rows = batches.order[step % len(batches.order)]
        return batches.images[rows].cpu().numpy().astype(int), batches.labels[rows].cpu().numpy()

    @property
    def told(self):
        return "\n".join(self.said)


@pytest.fixture
def user(tmp_path, monkeypatch):
    made = User(tmp_path)
    monkeypatch.setenv("GANFORGE_CACHE", str(made.cache))
    yield made
    for dataset in made.opened:
        dataset.close()
