"""`eval` opens two sets, and has them judged: a model's or a folder's pictures, and the real ones."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ganforge.base.errors import UserError
from ganforge.config.data import MAX_SIDE, DataSettings, Say
from ganforge.config.settings import Settings
from ganforge.data.images.decode import open_image
from ganforge.data.loaders.batches import take
from ganforge.data.loaders.dataset import Dataset, open_dataset
from ganforge.data.loaders.order import in_proportion
from ganforge.data.sources import Data, Source, open_source
from ganforge.data.sources.cache_folder import cache_root
from ganforge.data.sources.selection import nfc
from ganforge.export.latents import latents
from ganforge.metrics.evaluation import BATCH, MOST, Evaluation, Judge, Pictures, check_count
from ganforge.metrics.features import SIDE, network
from ganforge.models.generator import Model, check_draw

COUNT = 2000  # images that a model draws, unless told otherwise


@dataclass(frozen=True)
class Request:
    """What `eval` was asked to do with a model."""

    data: Data
    config: Settings  # the run's, or else the default recipe's
    given: dict[str, Any]  # the data settings that the user lays on top
    held: tuple[str, ...] | None  # the run's, if `data` is what it trained on
    count: int | None
    real_count: int | None
    seed: int
    features: str
    device: torch.device
    picture: Path
    say: Say

    @property
    def lenient(self) -> bool:
        """Whether a pattern may match nothing. A run's own need not suit the data that judges it."""
        return not self.given.keys() & {"include", "exclude"}


def evaluate(subject: Model | Path, request: Request) -> Evaluation:
    """Compares a generator's or a folder's pictures with the real ones, at one size and channel count."""
    data, given, say = request.data, request.given, request.say
    for value, what in ((request.count, "generated images"), (request.real_count, "real images")):
        if value is not None:
            check_count(value, what)
    own = subject.fitting if isinstance(subject, Model) else {}
    config = request.config.updated({"loader": "auto"} | own | given)  # a run's loader suited its own device
    with ExitStack() as stack:
        if isinstance(subject, Model):
            check_draw(1, request.seed)
            shape = {"size": subject.size, "channels": subject.channels}
            for key in (key for key in shape if given.get(key, "auto") not in (shape[key], "auto")):
                raise UserError(f"{key} is the model's own, {shape[key]}; leave the setting out")
            say(f"Evaluating step {subject.step:,} with {subject.backend}")
            real = opened(stack, data, config.updated(shape), (), say, request.lenient)
            generated = of_model(subject, request.count or COUNT, request.seed, real)
        else:
            every = config.unchosen()
            size = own_size(subject, every, say) if given.get("size", "auto") == "auto" else config.size
            # Neither set may hold the other, if one folder lies inside the other.
            not_real, not_generated = list[Path](), list[Path]()
            if not isinstance(data, np.ndarray) and os.path.realpath(data) != os.path.realpath(subject):
                not_real, not_generated = [subject], [Path(data)]
            real = opened(stack, data, replace(config, size=size), not_real, say, request.lenient)
            every = replace(every, size=size, channels=real.channels)
            folder = opened(stack, subject, every, not_generated, say)
            generated = of_data(folder, request.count or MOST, "generated images")
        # Each pass over the files cuts new patches.
        supply = max(real.count, request.real_count or COUNT) if config.fit == "patch" else real.count
        pictures = of_data(real, request.real_count or MOST, "real images", supply)
        net = network(request.features, real.size, request.device)
        net = net._replace(standard=net.standard and pictures.count == min(supply, MOST))
        judge = Judge(pictures, net, request.device, cache_root(config) / "features", say)
        return judge(generated, request.picture)


def unseen(request: Request, of_model: Mapping[str, Any]) -> tuple[Source, str, Settings]:
    """Returns the images to judge a model that takes images on, a phrase for them, and their settings.

    Unless a split is asked for, they are ones that it did not learn. `of_model` are the model's own settings.
    """
    data, given, say, run = request.data, request.given, request.say, request.config
    if request.real_count or given.keys() & {"size", "channels", "input_channels", "task", "unlabeled"}:
        raise UserError("this model fits its own images; choose them with --count, split or include")
    config, asked, own_data = run.updated(of_model).updated(given), "split" in given, request.held is not None
    pile = [Path(run.unlabeled)] if own_data and run.unlabeled else []
    if not asked and config.holdout:
        config = replace(config, split="test")
    elif not asked:
        splits = open_source(data, replace(config, split="all"), pile, say, True).splits
        config = replace(config, split="test" if "test" in splits else "val" if "val" in splits else "train")
    source = open_source(data, config, pile, say, request.lenient)
    if request.held and not asked and run.split in ("all", config.split):
        held = set(map(nfc, request.held))
        rows = [row for row, name in enumerate(source.names) if (source.key(name) in held) == config.paired]
        if not rows:
            raise UserError("all those images were trained on; give other --data, or --set split=train")
        names, labels = ([each[row] for row in rows] for each in (source.names, source.labels))
        which = "whose labels were hidden"
        if config.paired:
            which = "held out of training, which chose the best checkpoint"
        return replace(source, names=names, labels=labels), f"those {which}", config
    if asked or (config.split != "train" and not (own_data and run.split == "all")):
        return source, f"the {config.split} split", config
    return source, "all the data, so any that were trained on flatter the model", config


def opened(
    stack: ExitStack,
    data: Data,
    settings: DataSettings,
    exclude: Iterable[Path],
    say: Say,
    lenient: bool = True,
) -> Dataset:
    """Opens a set on the CPU, so that every device sees the same pixels."""
    dataset = open_dataset(data, settings, device="cpu", exclude=exclude, say=say, lenient=lenient)
    return stack.enter_context(closing(dataset))


def of_data(dataset: Dataset, most: int, what: str, supply: int | None = None) -> Pictures:
    """Returns all of its images, or `supply`, in one fixed, shuffled order; or the first `most` of those."""
    count = check_count(min(supply or dataset.count, most, MOST), what)
    batches = dataset.batches(BATCH, seed=0)
    return Pictures(count, lambda first, length: take(batches, first, length)[0].numpy())


def of_model(model: Model, count: int, seed: int, real: Dataset) -> Pictures:
    """Returns its samples. It draws each class as often as the real set has it, if their names agree."""
    have = dict(zip(real.classes, real.counts, strict=True))
    counts = [have.get(name, 0) for name in model.classes]
    labels = np.random.default_rng(0).permutation(
        in_proportion(counts if any(counts) else [1] * len(counts), count)
    )

    def read(first: int, length: int) -> np.ndarray:
        noise = latents(seed, range(first, first + length), model.latent)
        return np.concatenate(list(model.render(noise, labels[first : first + length])))

    return Pictures(count, read)


def own_size(folder: Path, settings: Settings, say: Say) -> tuple[int, int]:
    """Returns the size that most of a folder's images share. Photos of mixed sizes are cropped square."""
    source, sizes = open_source(folder, settings, (), say), Counter[tuple[int, int]]()
    for name in source.names[:: max(1, len(source.names) // 32)]:
        with suppress(Exception):  # whatever is wrong is reported when the image is decoded
            sizes[open_image(source.read(name)).size] += 1
    for size, times in sizes.most_common(1):
        if 2 * times > sizes.total() and min(size) >= 4 and max(size) <= MAX_SIDE // 4:
            return size
    return SIDE, SIDE
