"""`train` and `resume`: from settings, data and a run folder to a running trainer."""

import os
import time
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ganforge import compatibility
from ganforge import recipe as recipe_files
from ganforge.checkpoint import Header
from ganforge.config import PLAN, RESUMABLE, Config
from ganforge.errors import UserError
from ganforge.files import unused
from ganforge.progress import clock, say
from ganforge.run import Run
from ganforge.transfer import Parent

if TYPE_CHECKING:
    import torch
    from torch import nn

    from ganforge.data.dataset import Dataset
    from ganforge.data.sources import Data
    from ganforge.nets.own import Own
    from ganforge.runtime.learner import Learner

DEFAULT_RECIPE = "dcgan"
RESOLVED = ("size", "channels", "input_channels", "background")  # by opening the data
PRETRAINED = {"aid": "d.buffer.aid.", "encoder": "{net}.buffer.encoder."}  # setting: its place in the state


def train(
    data: Any,
    out: str | Path | None = None,
    *,
    recipe: str | Path = DEFAULT_RECIPE,
    from_run: str | Path | None = None,
    device: str | None = None,
    generator: "nn.Module | None" = None,
    discriminator: "nn.Module | None" = None,
    **settings: Any,
) -> Path:
    """Train on a folder, a named set or an array of images, and return the new run folder.

    Any setting may be given as a keyword: `train("photos", size=32, minutes=5)`.
    `from_run` is a run whose best weights this one starts from.
    A `generator` and a `discriminator` of your own replace the recipe's, and end with the trained weights.
    """
    zero = time.monotonic()
    configs = {kind: config.updated(_located(settings)) for kind, config in recipe_files.read(recipe).items()}
    for each in configs.values():
        compatibility.check(each)
    source, parent = source_of(data), Parent(from_run) if from_run else None
    run = Run(out or unused(Path("runs"), f"{Path(source or 'arrays').stem}-{Path(recipe).stem}"))
    with run.created():
        chosen = device_of(device)
        config = configs["cuda" if chosen.type == "cuda" else "cpu"]
        if parent:
            compatibility.check(config := parent.networks(config, settings))
            say(f"Starting from the networks and weights of {parent.run.path}, step {parent.header.step:,}")
        own = _own(generator, discriminator, config, settings, new=not parent)
        config = own.config if own else config
        config, given = (config, {}) if parent else _pretrained(config, settings)
        with closing(_open(data, config, chosen, run)) as dataset:
            config = replace(config, **{key: getattr(dataset, key) for key in RESOLVED})
            if config.conditional == "auto":
                config = replace(config, conditional=bool(dataset.classes))
            header = Header(config, str(recipe), source, dataset.fingerprint, dataset.count, device == "cpu")
            mean = dataset.mean() if config.paired else ()
            header = replace(header, classes=_classes(config, dataset), mean=mean)
            learner, header = _learner(run, header, dataset, zero, own, given)
            if parent:
                learner.check(parent.state)
                learner.load(parent.weights(learner.state(), header.classes))
            _fit(run, header, learner, dataset, zero)
    return run.path


def resume(
    run: str | Path, *, data: Any = None, device: str | None = None, generator: "nn.Module | None" = None,
    discriminator: "nn.Module | None" = None, **settings: Any,
) -> Path:  # fmt: skip
    """Continue a run exactly. `steps` and `epochs` are its new total; `minutes` are extra time.

    Arrays of images and networks of your own are not stored, so give them again.
    """
    began = time.monotonic()
    folder = Run(run)
    folder.step_of("last")  # a lock file is left only in what is known to be a run
    with folder.locked():
        header, state = folder.load()
        stored = (
            recipe_files.read(folder.config_file)["cpu"] if folder.config_file.exists() else header.config
        )
        unset = (key for key in RESOLVED if getattr(stored, key) == "auto")  # as in an earlier format
        config = stored.updated({key: getattr(header.config, key) for key in unset} | _located(settings))
        if settings.get("minutes") is not None:
            config = replace(config, minutes=(config.minutes or 0) + header.seconds / 60)
        changes = config.changes(header.config)
        for key in changes.keys() - RESUMABLE:
            raise UserError(
                f"{key} cannot change under resume, by --set or in config.toml: this run has "
                f"{key} = {getattr(header.config, key)}. Put that back, or train a new run"
            )
        header = replace(header, config=config, plan=None if changes.keys() & PLAN else header.plan)
        if header.finished():
            say(f"{folder.path} has used its budget, at step {header.step:,}; raise --steps or add --minutes")
            return folder.path
        own = _own(generator, discriminator, config, {"size": True, "channels": True}, new=False)
        device = device or ("cpu" if header.cpu_only else None)
        header = replace(
            header, cpu_only=device == "cpu", data=header.data if data is None else source_of(data)
        )
        data = _stored_source(header) if data is None else data
        with closing(_open(data, config, device_of(device), folder)) as dataset:
            if odd := sorted({*header.classes} ^ {*_classes(config, dataset)}):
                raise UserError(
                    f"the class {odd[0]!r} is in only one of the run and its data; put the data back, "
                    f"or train a new run with --from {folder.path}"
                )
            if dataset.fingerprint != header.fingerprint:
                say(f"Warning: the data changed ({header.count:,} images then, {dataset.count:,} now)")
                header = replace(header, lowest=None)  # scores on other data do not compare
            header = replace(header, fingerprint=dataset.fingerprint, count=dataset.count)
            learner, header = _learner(folder, header, dataset, zero := began - header.seconds, own)
            learner.check(state)
            learner.load(state)
            state.clear()  # it would otherwise stay in memory for the whole run
            folder.rewind(header.step)
            _fit(folder, header, learner, dataset, zero)
    return folder.path


def readable(data: Any) -> "Data":
    return data if isinstance(data, str | os.PathLike) else np.asarray(data)


def source_of(data: Any) -> str | None:
    """How to find `data` again from any working folder."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data).expanduser()
    return str(
        path.resolve() if path.exists() and not Run(path).saved() else data
    )  # a run may be called demo


def _located(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | (
        {"unlabeled": source_of(pile) or pile}
        if (pile := settings.get("unlabeled")) is not None and len(str(pile))
        else {}
    )


def _stored_source(header: Header) -> str:
    if header.data is None or (os.path.isabs(header.data) and not os.path.exists(header.data)):
        where = f"is no longer at {header.data}" if header.data else "was given as arrays"
        raise UserError(f"the run's data {where}; give it with --data (`data=` in Python)")
    return header.data


def device_of(name: str | None) -> "torch.device":
    from ganforge.runtime.plan import choose_device

    return choose_device(name)


def _own(g: object, d: object, config: Config, asked: dict[str, Any], new: bool) -> "Own | None":
    given = g is not None or d is not None
    if config.network == "own" and not given:
        raise UserError("network=own means your own networks: in Python, give generator= and discriminator=")
    if given and not new and config.network != "own":
        raise UserError("that run trained built-in networks; leave generator= and discriminator= out")
    from ganforge.nets.own import Own

    return Own(g, d, config, asked) if given else None


def _pretrained(config: Config, asked: dict[str, Any]) -> "tuple[Config, dict[str, torch.Tensor]]":
    """The pretrained part of a new run's state. A recipe trains without one that cannot be downloaded."""
    from ganforge.nets.pretrained import pretrained

    given: dict[str, torch.Tensor] = {}
    net = "d" if config.task == "classify" else "g"
    for key, place in PRETRAINED.items():
        if (name := getattr(config, key)) != "none":
            try:
                given |= {
                    place.format(net=net) + part: value for part, value in pretrained(key, name).items()
                }
            except UserError as error:
                if key in asked or name != "resnet18":
                    raise
                say(f"Warning: training with {key}=none, which learns less from few images: {error}")
                config = config.updated({key: "none"})
    if config.aid != "none":
        say(f"After {config.aid_after_images:,} images, D will also judge the features of {config.aid}")
    return config, given


def _open(data: Any, config: Config, device: "torch.device", run: Run) -> "Dataset":
    from ganforge.data.dataset import open_dataset

    if config.tensorboard and not find_spec("tensorboard"):
        raise UserError("tensorboard=true needs TensorBoard: pip install tensorboard")
    return open_dataset(readable(data), config, device=device, exclude=(run.path,), say=say)


def _classes(config: Config, dataset: "Dataset") -> tuple[str, ...]:
    if config.conditional and (loose := dataset.count - sum(dataset.counts)):
        raise UserError(
            "a conditional run, or one started --from such a run, needs every image in a class folder, and "
            f"{loose:,} of {dataset.count:,} are in none. Move them, or leave them out with "
            "--set exclude=PATTERN, or train a new run with --set conditional=false"
        )
    return dataset.classes if config.conditional or config.task == "classify" else ()


def _learner(
    run: Run,
    header: Header,
    dataset: "Dataset",
    zero: float,
    own: "Own | None",
    given: "dict[str, torch.Tensor] | None" = None,
) -> "tuple[Learner, Header]":
    """And the header, with what was decided in making it."""
    from ganforge.runtime.learner import Learner
    from ganforge.runtime.plan import Plan

    config = header.config
    steps_left, seconds_left = replace(header, seconds=time.monotonic() - zero).left()
    if seconds_left is not None and seconds_left <= 0:
        say("Warning: start-up has used all the time given; add more with `ganforge resume --minutes`")
    budget = f"{steps_left:,} steps" if seconds_left is None else clock(seconds_left)
    say(
        f"Training {header.recipe} in {run.path} for {budget} from step {header.step:,}: {header.count:,} "
        f"images of {'x'.join(map(str, (*dataset.size, dataset.channels)))}, batch {config.batch}"
        + f" in {config.passes()} passes"
        * (config.passes() > 1)
    )
    batches = dataset.batches(config.batch, config.seed)
    stored = Plan.from_json(header.plan) if header.plan else None
    examples, counts, held = None, dataset.counts if header.classes else [], list(dataset.held)
    if config.task == "classify":
        examples, counts, names = dataset.labelled(config.labels, config.seed, header.held)
        held = names if config.labels else []
        say(f"Labels: {len(names):,}, for {len(counts):,} classes. All images also count as unlabelled")
    learner = Learner(
        config, batches, counts, stored=stored, steps_left=steps_left, seconds_left=seconds_left, say=say,
        given=given, examples=examples, own=own,
    )  # fmt: skip
    say("\n".join(learner.plan.describe()))
    return learner, replace(header, plan=learner.plan.to_json(), held=tuple(held))


def _fit(run: Run, header: Header, learner: "Learner", dataset: "Dataset", zero: float) -> None:
    from ganforge.trainer import Trainer

    Trainer(run, header, learner, zero, list(dataset.held.values())).train()
    learner.hand_back()
