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
from ganforge.config.parsing import parse
from ganforge.config.settings import Config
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
from ganforge.runs.checkpoint import Header

COUNT = 2000  # images that a model draws, unless told otherwise


@dataclass(frozen=True)
class Options:
    count: int | None
    real_count: int | None
    seed: int
    features: str
    device: torch.device


def _lenient(given: Mapping[str, Any]) -> bool:
    """A run's own patterns need not match anything in the data that judges it."""
    return not given.keys() & {"include", "exclude"}


def evaluate(
    subject: Model | Path, data: Data, config: Config, settings: Mapping[str, Any], options: Options,
    picture: Path, say: Say,
) -> Evaluation:  # fmt: skip
    """`settings` are laid on `config` for the real images. Both sets get the size and channels of one."""
    for value, what in ((options.count, "generated images"), (options.real_count, "real images")):
        if value is not None:
            check_count(value, what)
    given = parse(DataSettings, {key: value for key, value in settings.items() if value is not None})
    own = subject.fitting if isinstance(subject, Model) else {}
    config = config.updated({"loader": "auto"} | own | given)  # a run's own loader was chosen for its device
    with ExitStack() as stack:
        if isinstance(subject, Model):
            check_draw(1, options.seed)
            shape = {"size": subject.size, "channels": subject.channels}
            for key in (key for key in shape if given.get(key, "auto") not in (shape[key], "auto")):
                raise UserError(f"{key} is the model's own, {shape[key]}; leave the setting out")
            say(f"Evaluating step {subject.step:,} with {subject.backend}")
            real = opened(stack, data, config.updated(shape), (), say, _lenient(given))
            generated = of_model(subject, options.count or COUNT, options.seed, real)
        else:
            every = config.unchosen()
            size = own_size(subject, every, say) if given.get("size", "auto") == "auto" else config.size
            # Neither set may hold the other, if one folder lies inside the other.
            outer = (
                []
                if isinstance(data, np.ndarray) or os.path.realpath(data) == os.path.realpath(subject)
                else [Path(data)]
            )
            real = opened(
                stack, data, replace(config, size=size), [subject] * bool(outer), say, _lenient(given)
            )
            folder = opened(stack, subject, replace(every, size=size, channels=real.channels), outer, say)
            generated = of_data(folder, options.count or MOST, "generated images")
        # Each pass over the files cuts new patches.
        supply = max(real.count, options.real_count or COUNT) if config.fit == "patch" else real.count
        pictures = of_data(real, options.real_count or MOST, "real images", supply)
        net = network(options.features, real.size, options.device)
        net = net._replace(standard=net.standard and pictures.count == min(supply, MOST))
        return Judge(pictures, net, options.device, cache_root(config) / "features", say)(generated, picture)


def unseen(
    data: Data, config: Config, settings: Mapping[str, Any], options: Options, run: Header | None, say: Say
) -> tuple[Source, str, Config]:
    """The images to judge a model that takes images on, which they are, and `config` with the `settings`.

    Unless a split is asked for, they are ones that it did not learn. `run` is given if `data` is its own.
    """
    given = parse(DataSettings, {key: value for key, value in settings.items() if value is not None})
    if options.real_count or given.keys() & {"size", "channels", "input_channels", "task", "unlabeled"}:
        raise UserError("this model fits its own images; choose them with --count, split or include")
    config, asked = config.updated(given), "split" in given
    pile = [Path(run.config.unlabeled)] if run and run.config.unlabeled else []
    if not asked:
        splits = (
            {"test"}
            if config.holdout
            else open_source(data, replace(config, split="all"), pile, say, True).splits
        )
        config = replace(config, split="test" if "test" in splits else "val" if "val" in splits else "train")
    source = open_source(data, config, pile, say, _lenient(given))
    if run and run.held and not asked and run.config.split in ("all", config.split):
        held = set(map(nfc, run.held))
        rows = [row for row, name in enumerate(source.names) if (source.key(name) in held) == config.paired]
        if not rows:
            raise UserError("all those images were trained on; give other --data, or --set split=train")
        names, labels = ([each[row] for row in rows] for each in (source.names, source.labels))
        which = (
            "held out of training, which chose the best checkpoint"
            if config.paired
            else "whose labels were hidden"
        )
        return replace(source, names=names, labels=labels), f"those {which}", config
    if asked or (config.split != "train" and not (run and run.config.split == "all")):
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
    """On the CPU, so that every device sees the same pixels."""
    dataset = open_dataset(data, settings, device="cpu", exclude=exclude, say=say, lenient=lenient)
    return stack.enter_context(closing(dataset))


def of_data(dataset: Dataset, most: int, what: str, supply: int | None = None) -> Pictures:
    """All of its images, or `supply`, in one fixed, shuffled order; or the first `most` of those."""
    count = check_count(min(supply or dataset.count, most, MOST), what)
    batches = dataset.batches(BATCH, seed=0)
    return Pictures(count, lambda first, length: take(batches, first, length)[0].numpy())


def of_model(model: Model, count: int, seed: int, real: Dataset) -> Pictures:
    """A conditional model draws each class as often as the real set has it, if their names agree."""
    have = dict(zip(real.classes, real.counts, strict=True))
    counts = [have.get(name, 0) for name in model.classes]
    labels = np.random.default_rng(0).permutation(
        in_proportion(counts if any(counts) else [1] * len(counts), count)
    )

    def read(first: int, length: int) -> np.ndarray:
        noise = latents(seed, range(first, first + length), model.latent)
        return np.concatenate(list(model.render(noise, labels[first : first + length])))

    return Pictures(count, read)


def own_size(folder: Path, settings: Config, say: Say) -> tuple[int, int]:
    """The size that most of a folder's images share. Photos of mixed sizes are cropped square."""
    source, sizes = open_source(folder, settings, (), say), Counter[tuple[int, int]]()
    for name in source.names[:: max(1, len(source.names) // 32)]:
        with suppress(Exception):  # whatever is wrong is reported when the image is decoded
            sizes[open_image(source.read(name)).size] += 1
    for size, times in sizes.most_common(1):
        if 2 * times > sizes.total() and min(size) >= 4 and max(size) <= MAX_SIDE // 4:
            return size
    return SIDE, SIDE
