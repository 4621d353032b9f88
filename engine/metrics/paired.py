"""`eval` of a paired model: its outputs against their targets, beside what needs no network."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import median_low
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ganforge.base.errors import UserError
from ganforge.base.files import create
from ganforge.base.pixels import as_image, pixels_of, png
from ganforge.data.images.decode import ImageSpec, Pair, decode, viewed
from ganforge.data.loaders.decoding import probe
from ganforge.data.sources import Source
from ganforge.data.sources.selection import lot
from ganforge.metrics.distances import Gaussian, frechet
from ganforge.metrics.evaluation import FEWEST, check_count
from ganforge.metrics.features import SIDE, as_colour, network
from ganforge.metrics.fidelity import Fidelity
from ganforge.metrics.pair_monitor import triplets
from ganforge.metrics.sets import COUNT, Request, unseen
from ganforge.models.translator import Translator, untrained

LONGEST = 1024  # a larger target is scaled down to this side
SHOWN = 12
TITLES = {
    "model": "The model",
    "grey": "The grey input",
    "tint": "Grey + mean tint",
    "input": "The input itself",
    "mean": "The mean colour",
}


@dataclass(frozen=True)
class PairEvaluation:
    images: int
    split: str
    features: str | None  # None: too few images for a Frechet distance
    psnr: float
    colour_spread: float | None  # over the targets'; None if they are grey
    frechet: float | None
    baselines: dict[str, dict[str, float | None]]  # those three, of each
    picture: str

    def lines(self) -> list[str]:
        own = {"psnr": self.psnr, "colour_spread": self.colour_spread, "frechet": self.frechet}
        table = [
            f"{TITLES[name]:<18}" + "".join(f"{'-' if v is None else f'{v:.2f}':>18}" for v in row.values())
            for name, row in ({"model": own} | self.baselines).items()
        ]
        return [
            f"{'Images':<18}{self.images:,}: {self.split}",
            f"{'Features':<18}{self.features or f'none, with under {FEWEST} images'}",
            " " * 18 + "".join(f"{title:>18}" for title in ("PSNR, dB", "Colour spread", "Frechet distance")),
            *table,
            f"{'Picture':<18}{self.picture}  (input, target, output)",
        ]


def _pairs(
    model: Translator, source: Source, spec: ImageSpec, skipped: dict[str, str]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields whole inputs and targets, in a fixed, shuffled order."""
    for name in sorted(source.names, key=lambda name: lot(source.key(name))):
        try:
            decode(raw := source.read(name), spec, name in source.maybe_masks)  # skips what training would
            whole = raw.target if isinstance(raw, Pair) else raw
            target = viewed(whole, model.spec(model.channels), False)[0]
            target.thumbnail((LONGEST, LONGEST))
            given = target.convert("L")
            if isinstance(raw, Pair):
                given = viewed(raw.input, model.spec(model.input_channels), False)[0].resize(target.size)
            yield pixels_of(given), pixels_of(target)
        except UserError as error:
            skipped[name] = str(error)


def evaluate(model: Translator, request: Request) -> PairEvaluation:
    count = COUNT if request.count is None else check_count(request.count, "images")
    source, split, config = unseen(request, {"channels": model.channels} | model.fitting)
    say, picture = request.say, request.picture
    model = replace(model, fitting=config.fitting())
    say(f"Evaluating step {model.step:,} with {model.backend}")
    skipped: dict[str, str] = {}
    pairs = islice(_pairs(model, source, probe(source, config.updated({"size": 32}))[0], skipped), count)
    if not (first := list(islice(pairs, FEWEST))):
        raise source.nothing_usable(skipped)
    side = min(median_low(min(target.shape[:2]) for _, target in first), SIDE)
    net = network(request.features, (side, side), request.device) if len(first) == FEWEST else None
    fidelities, features, shown = defaultdict[str, Fidelity](Fidelity), [], list[tuple[np.ndarray, ...]]()
    for inputs, target in chain(first, pairs):
        versions = {"model": model.translate(inputs), "real": target}
        versions |= untrained(inputs, model.mean, model.task)
        for name, image in versions.items():
            fidelities[name].add(image, target)
        squares = np.array([_square(image, side) for image in versions.values()])
        if len(shown) < SHOWN:
            shown.append((_square(inputs, side), squares[1], squares[0]))
        if net:
            with torch.no_grad():
                features.append(net.run(as_colour(torch.from_numpy(squares)).to(request.device)).float())
    for line in source.remarks([], skipped, most=10):
        say(line)
    create(picture, png(triplets(*map(np.array, zip(*shown, strict=True)))))
    sets = torch.stack(features, 1) if features else ()
    gaussians, judged = (
        dict(zip(fidelities, map(Gaussian.of, sets), strict=False)),
        len(fidelities["real"].errors),
    )
    real = fidelities.pop("real").spread
    found: dict[str, Any] = {
        name: {
            "psnr": each.psnr,
            "colour_spread": each.spread / real if real > 1 else None,
            "frechet": frechet(gaussians[name], gaussians["real"]) if net else None,
        }
        for name, each in fidelities.items()
    }
    own = found.pop("model")
    return PairEvaluation(judged, split, net and net.name, **own, baselines=found, picture=str(picture))


def _square(image: np.ndarray, side: int) -> np.ndarray:
    return pixels_of(ImageOps.fit(as_image(image), (side, side), Image.Resampling.BICUBIC))
