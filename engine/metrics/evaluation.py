"""Compares generated pictures with real ones: distances, coverage, copies and sharpness."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ganforge.base.errors import UserError
from ganforge.base.files import create, write_atomic
from ganforge.base.pixels import png, sheet
from ganforge.config.data import Say
from ganforge.data.sources.cache_folder import writing
from ganforge.metrics import copies, distances
from ganforge.metrics.features import Network, as_colour
from ganforge.metrics.sharpness import NAMES, sharpness
from ganforge.nets.colour import luma

FEWEST, MOST = 10, 50_000  # images in either set. Standard FID takes 50,000.
MAX_PAIRWISE = 10_000  # of either set, for the measures that take every pair
BATCH = 32
LAYOUT_SIDE = 8
PAIRS = 16  # in the picture of nearest neighbours
UNREADABLE = OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile  # a damaged .npz


@dataclass(frozen=True)
class Pictures:
    count: int
    read: Callable[[int, int], np.ndarray]  # (first, how many) -> uint8 [N, H, W, C]

    def batches(self) -> Iterator[Tensor]:
        for first in range(0, self.count, BATCH):
            yield torch.from_numpy(self.read(first, min(BATCH, self.count - first)))


@dataclass(frozen=True)
class Evaluation:
    features: str
    generated: int
    real: int
    frechet: float
    fid: float | None  # the Frechet distance again, only if it was taken in the standard way
    kernel: float
    layout: float  # the Frechet distance between 8x8 colour thumbnails, over the real ones' variance
    precision: float
    recall: float
    copies: int
    redrawn: float  # the share that are loose copies
    sharpness: dict[str, dict[str, float]]  # measure -> generated and real
    picture: str | None = None

    def lines(self) -> list[str]:
        verdict = (
            f"{self.copies:,} of {self.generated:,} repeat a real image" if self.copies else "none found"
        )
        rows = {
            "Images": f"{self.generated:,} generated, {self.real:,} real",
            "Features": self.features,
            "Frechet distance" if self.fid is None else "FID": f"{self.frechet:.1f}  (lower is better)",
            "Kernel distance": f"{self.kernel:.4f}  (lower is better)",
            "Colour and layout": f"{self.layout:.3f}  (lower is better)",
            "Precision": f"{self.precision:.3f}  (share of generated images that look real)",
            "Recall": f"{self.recall:.3f}  (share of real images that are covered)",
            "Copies": verdict,
            "Redrawn": f"{self.redrawn:.1%}  (share that loosely repeat a real image)",
        }
        for title, pair in zip(("SMD", "Tenengrad", "Laplacian"), self.sharpness.values(), strict=True):
            rows[title] = f"{pair['generated']:.2f}  (real {pair['real']:.2f})"
        if self.picture:
            rows["Nearest pairs"] = self.picture
        return [f"{title:<18}{text}" for title, text in rows.items()]


class Summary(NamedTuple):
    """Holds all that the measures need of a set of pictures."""

    features: Tensor
    thumbnails: Tensor
    sharpness: Tensor
    layouts: Tensor


def _coarse(thumbnails: Tensor) -> Tensor:
    side = copies.REDRAW_SIDE
    return F.adaptive_avg_pool2d(thumbnails.view(-1, 3, side, side) / 255, LAYOUT_SIDE).flatten(1)


def _cached(entry: Path) -> Tensor | None:
    """Return the features in `entry`, unless it is missing, cut or fails the zip format's checksum."""
    with suppress(*UNREADABLE), entry.open("rb") as file:
        return torch.from_numpy(np.load(file)["features"])
    return None


class Judge:
    """Scores generated sets against a real one, whose features are cached under a hash of its pixels."""

    def __init__(self, real: Pictures, network: Network, device: torch.device, cache: Path, say: Say) -> None:
        self.pictures, self.network, self.device, self.say = real, network, device, say
        key = hashlib.sha256(f"{network.name} {network.stamp} {device.type}".encode())
        for batch in real.batches():
            key.update(str(batch.shape).encode() + batch.numpy().tobytes())
        entry = cache / f"{key.hexdigest()[:32]}.npz"
        with writing(entry, say):
            cached = _cached(entry)
            self.real = self._summarise(real, "real", cached)
            if cached is None:
                np.savez(buffer := io.BytesIO(), features=self.real.features.cpu().numpy())
                write_atomic(entry, buffer.getvalue())

    @torch.no_grad()
    def _summarise(self, pictures: Pictures, kind: str, cached: Tensor | None = None) -> Summary:
        if cached is None:
            self.say(f"Taking the features of {pictures.count:,} {kind} images on {self.device}")
        features, thumbnails, sharp, layouts = [], [], [], []
        for batch in map(as_colour, pictures.batches()):
            if cached is None:
                features.append(self.network.run(batch.to(self.device)).float())
            grey = luma(batch, 1)[:, 0]
            thumbnails.append(copies.thumbnails(grey))
            sharp.append(sharpness(grey))
            layouts.append(copies.colour_thumbnails(batch))
        found = torch.cat(features) if cached is None else cached.to(self.device)
        return Summary(found, torch.cat(thumbnails), torch.cat(sharp).mean(0), torch.cat(layouts))

    def __call__(self, pictures: Pictures, out: Path | None = None) -> Evaluation:
        """Return the scores. With `out`, also draw the images nearest to real ones, left of their match."""
        fake = self._summarise(pictures, "generated")
        real = self.real
        frechet = distances.frechet(*(distances.Gaussian.of(each.features) for each in (fake, real)))
        layouts = [distances.Gaussian.of(_coarse(each.layouts)) for each in (fake, real)]
        a, b = fake.features[:MAX_PAIRWISE], real.features[:MAX_PAIRWISE]
        even = min(len(a), len(b))  # a larger set would have smaller neighbourhoods
        matches = copies.match(fake.features, fake.thumbnails, real.features, real.thumbnails)
        if out:
            self._draw(pictures, matches, out)
        levels = zip(NAMES, fake.sharpness.tolist(), real.sharpness.tolist(), strict=True)
        return Evaluation(
            features=self.network.name,
            generated=pictures.count,
            real=self.pictures.count,
            frechet=frechet,
            fid=frechet if self.network.standard and pictures.count == MOST else None,
            kernel=distances.kernel(a, b),
            layout=distances.frechet(*layouts) / max(layouts[1].variance, 1e-3),
            precision=distances.covered(a, b[:even]),
            recall=distances.covered(b, a[:even]),
            copies=int(matches.copied.sum()),
            redrawn=copies.redrawn(fake.layouts[:MAX_PAIRWISE], real.layouts[:MAX_PAIRWISE]),
            sharpness={name: {"generated": ours, "real": theirs} for name, ours, theirs in levels},
            picture=str(out) if out else None,
        )

    def _draw(self, pictures: Pictures, matches: copies.Matches, out: Path) -> None:
        order = (matches.correlation + 2 * matches.copied).argsort(descending=True).tolist()  # copies first
        pairs = [(pictures.read(i, 1), self.pictures.read(int(matches.source[i]), 1)) for i in order[:PAIRS]]
        create(out, png(sheet(np.concatenate([np.concatenate(pair, 2) for pair in pairs]))))


def check_count(count: int, what: str) -> int:
    if not isinstance(count, int) or not FEWEST <= count <= MOST:
        raise UserError(f"eval takes from {FEWEST} to {MOST:,} {what}, not {count!r}")
    return count
