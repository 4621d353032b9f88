"""`eval` of a painter: whether its images train a better segmenter than real ones alone do."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from ganforge.base.errors import UserError
from ganforge.base.files import create
from ganforge.base.pixels import as_image, png, sheet
from ganforge.base.terminal import bar
from ganforge.config.data import DataSettings
from ganforge.data.images.decode import Size
from ganforge.data.images.defects import Defect, union
from ganforge.data.sources import Source, checksum, open_source
from ganforge.data.sources.selection import spread
from ganforge.data.sources.views import crop, near, no_defects, photo_of
from ganforge.metrics import segmenter
from ganforge.models.generator import check_draw
from ganforge.models.painter import Painter, Painting
from ganforge.runtime.host import keep_freed_memory

if TYPE_CHECKING:
    from ganforge.metrics.sets import Request

SEEDS, COUNT = 5, 512  # segmenters of each kind, and photos that are painted
CROPS = 2048  # of each set that they learn from
SHOWN = 32  # crops of each kind in the picture

Paint = Callable[[np.ndarray, list[Defect], int], Painting]  # of a photo, its defects and a number


@dataclass(frozen=True)
class Detection:
    real: list[float]  # pixel average precision for each seed, trained on real defects with augmentation
    painted: list[float]  # and on painted ones as well
    gain: float  # the mean of their differences
    gain_error: float  # its standard error over the seeds
    real_defects: int
    painted_photos: int
    test_photos: int
    boxes: bool  # the test photos have only boxes, so all defects count as theirs
    picture: str

    def lines(self) -> list[str]:
        what = "boxes" if self.boxes else "masks"
        rows = {
            f"{self.real_defects:,} real defects, augmented": self.real,
            f"With {self.painted_photos:,} painted photos": self.painted,
        }
        return [
            f"Pixel average precision against the {what} of {self.test_photos:,} held-out photos, "
            f"over {len(self.real)} seeds:",
            *(
                f"  {name:<34}{statistics.mean(values):.3f}  (from {min(values):.3f} to {max(values):.3f})"
                for name, values in rows.items()
            ),
            f"Gain: {self.gain:+.3f}, with a standard error of {self.gain_error:.3f}",
            f"Real defects above painted ones: {self.picture}",
        ]


class Trial:
    """Training and test photos, on which sets of crops are compared."""

    def __init__(
        self, training: Source, test: Source, settings: DataSettings, size: Size, channels: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        self.training, self.test, self.settings = training, test, settings
        self.size, self.channels, self.device = size, channels, device
        self.boxes = any(each.boxed for found in test.defects.values() for each in found)
        marked = spread([name for name in training.names if training.defects[name]], CROPS)
        self.real = self._crops(((*each, each[1]) for each in self.photos(training, marked)), len(marked))
        every = spread(training.names, CROPS)
        self.sound = self._crops(((*each, []) for each in self.photos(training, every)), len(every))

    def photos(self, source: Source, names: Sequence[str]) -> Iterator[tuple[np.ndarray, list[Defect]]]:
        for name in names:
            try:
                yield photo_of(source, name, self.settings, self.channels), source.defects[name]
            except UserError as error:
                raise UserError(f"{name} is {error}. Mend it, or leave it out with exclude.") from None

    def _mask(self, photo: np.ndarray, defects: list[Defect]) -> np.ndarray:
        if self.boxes:
            defects = [each._replace(mask=np.ones_like(each.mask)) for each in defects]
        return union(defects, *photo.shape[:2])

    def _crops(self, scenes: Iterable[tuple[np.ndarray, list[Defect], list[Defect]]], count: int) -> Tensor:
        """Returns crops of `count` scenes: around the chosen defects, or anywhere if there are none."""
        rng, crops = np.random.default_rng(0), []
        for photo, defects, chosen in scenes:
            image, mask = as_image(photo), as_image(self._mask(photo, defects))
            for take in range(math.ceil(CROPS / count)):
                anywhere = rng.random(2) * image.size
                # Defects stray far from the middle of their crops, or the segmenter learns to look there.
                centre = (
                    near(chosen[take % len(chosen)], np.divide(self.size, 3), rng) if chosen else anywhere
                )
                crops.append(np.concatenate(crop(image, mask, centre, self.size, rng), 2))
        return torch.from_numpy(np.stack(crops)).to(self.device)

    def painted(self, paint: Paint, count: int) -> Tensor:
        """Returns crops around the new defects on `count` paintings of the training photos."""
        names = spread(self.training.names, count)

        def scenes() -> Iterator[tuple[np.ndarray, list[Defect], list[Defect]]]:
            for first, (photo, defects) in enumerate(self.photos(self.training, names)):
                for index in range(first, count, len(names)):
                    painting = paint(photo, defects, index)
                    yield *painting, painting.defects[len(defects) :]

        return self._crops(scenes(), count)

    def precisions(self, extras: Sequence[Sequence[Tensor]], seeds: range) -> list[list[float]]:
        """Returns each seed's average precision, with each of these additions to the real crops."""
        keep_freed_memory()
        nets: list[nn.Module] = []
        with bar(transient=True) as show:
            for extra in extras:
                for seed in seeds:
                    show(len(nets) / (len(extras) * len(seeds)), "Training segmenters")
                    nets.append(segmenter.trained(self.sound, [self.real, *extra], seed))
        totals = [segmenter.Precision() for _ in nets]
        for photo, defects in self.photos(self.test, self.test.names):
            images = torch.tensor(photo, device=self.device)[None].permute(0, 3, 1, 2) / 127.5 - 1
            truth = torch.tensor(self._mask(photo, defects) > 0, device=self.device)
            for net, total in zip(nets, totals, strict=True):
                with torch.no_grad():
                    total.add(net(images)[0], truth)
        return np.reshape([total.average() for total in totals], (len(extras), -1)).tolist()


def _splits(model: Painter, request: "Request", settings: DataSettings) -> tuple[Source, Source]:
    """Returns the training photos, and held-out ones that the model never saw."""

    def opened(split: str) -> Source:
        source = open_source(request.data, replace(settings, split=split), (), request.say, request.lenient)  # type: ignore[arg-type]
        if not any(source.defects[name] for name in source.names):
            raise no_defects(source, split)
        return source

    training = opened("train")
    if not (settings.holdout or training.splits - {"train"}):
        raise UserError(
            "eval needs marked photos that training never saw. Divide the data into train/ and test/, "
            "or train with --set holdout=0.3"
        )
    test = opened("test" if settings.holdout or "test" in training.splits else "val")
    known = {each.photo for each in model.shapes}
    for name in (name for name in test.names if checksum(test.read(name)) in known):
        raise UserError(f"the model was trained on {name}, so that cannot test it; train on the rest alone")
    return training, test


def evaluate(model: Painter, request: "Request") -> Detection:
    check_draw(count := COUNT if request.count is None else request.count, request.seed)
    if request.real_count is not None:
        raise UserError("--real-count does not apply to a painter, which is judged on all held-out photos")
    settings = request.config.updated(model.fitting | request.given)
    training, test = _splits(model, request, settings)
    request.say(f"Evaluating step {model.step:,} with {model.backend}, by training {2 * SEEDS} segmenters")
    for line in (*training.remarks([], {}, 5), *test.remarks([], {}, 5)):
        request.say(line)
    trial = Trial(training, test, settings, model.size, model.channels, request.device)
    count = min(count, CROPS)  # each gives at least one crop
    crops = trial.painted(
        lambda photo, own, index: model.paint(photo, request.seed, index, defects=own), count
    )
    shown = torch.cat([each[:: len(each) // SHOWN][:SHOWN, ..., :-1] for each in (trial.real, crops)])
    create(request.picture, png(sheet(shown.cpu().numpy())))
    real, painted = trial.precisions([[], [crops]], range(request.seed, request.seed + SEEDS))
    gains = np.subtract(painted, real)
    return Detection(
        real, painted, float(gains.mean()), float(gains.std(ddof=1) / len(gains) ** 0.5),
        sum(len(training.defects[name]) for name in training.names), count, len(test.names), trial.boxes,
        str(request.picture),
    )  # fmt: skip
