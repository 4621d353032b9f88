"""`train` and `resume`: what rank 0 decides, from settings, data and a run folder."""

import os
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ganforge.base.errors import UserError
from ganforge.base.files import unused
from ganforge.base.pixels import as_array
from ganforge.base.terminal import say
from ganforge.config import recipe as recipe_files
from ganforge.config import rules
from ganforge.config.settings import FILES, PLAN, RESOLVED, RESUMABLE, Config, Settings
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.training.transfer import Parent

if TYPE_CHECKING:
    import torch
    from torch import nn

    from ganforge.data.loaders.dataset import Dataset
    from ganforge.data.sources import Data
    from ganforge.runtime.ranks import Ranks

FROM_DATA = ("size", "channels", "input_channels", "background", "input_half")  # a `Dataset` decides these
LEAST_SHARED = 0.1  # of a run's images; data with fewer of them is other data
PRETRAINED = {  # a setting, and the place of its network in the state
    "aid": "d.buffer.aid.",
    "encoder": "{net}.buffer.encoder.",
    "critic": "d.buffer.critic.backbone.",
}


def train(
    data: Any, out: str | Path | None = None, *, recipe: str | Path = recipe_files.DEFAULT,
    from_run: str | Path | None = None, device: str | None = None, gpus: int | None = None,
    generator: "nn.Module | None" = None, discriminator: "nn.Module | None" = None, **settings: Any,
) -> Path:  # fmt: skip
    """Train on a folder, a named set or an array of images, and return the new run folder.

    Any setting may be given as a keyword: `train("photos", size=32, minutes=5)`.
    `from_run` is a run whose best weights this one starts from. `gpus` of this machine share each batch.
    A `generator` and a `discriminator` of your own replace the recipe's, and end with the trained weights.
    """
    start_time = time.monotonic()
    by_device = {kind: _asked(each, settings) for kind, each in recipe_files.read(recipe).items()}
    from ganforge.nets.own import family_for  # torch loads only once the settings are known to be sound
    from ganforge.training import rank

    with _ranks(gpus, device, generator) as ranks:
        if ranks.rank:
            return rank.follow(ranks, readable(data), generator, discriminator)
        source, parent = source_of(data), Parent(from_run) if from_run else None
        run = Run(out or unused(Path("runs"), f"{Path(source or 'arrays').stem}-{Path(recipe).stem}"))
        with run.created():
            asked = by_device[kind := device_of(device).type]
            if recipe in recipe_files.built_in():  # its batches are those of one device
                unset = (key for key in asked.batch_keys() if settings.get(key) is None)
                asked = asked.updated({key: ranks.size * getattr(asked, key) for key in unset})
            if parent:
                rules.check(asked := parent.networks(asked, settings))
                step = parent.header.step
                say(f"Starting from the networks and weights of {parent.run.path}, step {step:,}")
            family, asked = family_for(asked, generator, discriminator, settings, new=not parent)
            asked, pretrained = (asked, {}) if parent else _pretrained(asked, settings)
            for line in rules.idle(asked, settings):
                say(line)
            job = rank.Job(run.path, readable(data), asked, kind, pretrained)
            with rank.announced(job, ranks) as dataset:
                header = _first_header(asked, str(recipe), source, dataset, device == "cpu", ranks.size)
                stepper, header = rank.prepare(job, header, dataset, ranks, family, start_time)
                if parent:
                    stepper.check(parent.state)
                    stepper.load(parent.weights(stepper.state(), header.classes))
                whole = dataset.batches(asked.batch, asked.seed) if ranks.size > 1 else stepper.batches
                stepper.task.fit(whole, header.count, inherited=bool(parent))
                rank.lead(run, header, stepper, start_time, inherited=bool(parent))
    return run.path


def resume(
    run: str | Path, *, data: Any = None, device: str | None = None, gpus: int | None = None,
    generator: "nn.Module | None" = None, discriminator: "nn.Module | None" = None, **settings: Any,
) -> Path:  # fmt: skip
    """Continue a run exactly. `steps` and `epochs` are its new total; `minutes` are extra time.

    Arrays of images and networks of your own are not stored, so give them again.
    """
    began, folder = time.monotonic(), Run(run)
    from ganforge.nets.own import family_for
    from ganforge.training import rank

    if not device and folder.saved() and folder.load("last", None)[0].cpu_only:
        device = "cpu"
    with _ranks(gpus, device, generator) as ranks:
        if ranks.rank:
            return rank.follow(ranks, None if data is None else readable(data), generator, discriminator)
        folder.step_of("last")  # a lock file is left only in what is known to be a run
        with folder.locked():
            header, state = folder.load()
            config = (header := _with_settings(folder, header, settings)).config
            if header.finished():
                cure = "raise --steps or add --minutes"
                say(f"{folder.path} has used its budget, at step {header.step:,}; {cure}")
                if generator is None:  # a user's own modules still take the trained weights
                    return ranks.broadcast(folder.path)
            if header.ranks != ranks.size:  # rank 0's share of the images is what its scores are taken on
                say(f"The number of ranks was {header.ranks}, and is now {ranks.size}; the batch stays")
                config = config.for_ranks(header.ranks, ranks.size)
                header = replace(header, config=config, ranks=ranks.size, plan=None, lowest=None)
            family, _ = family_for(
                config, generator, discriminator, dict.fromkeys(FROM_DATA, True), new=False
            )
            source = header.data if data is None else source_of(data)
            header = replace(header, cpu_only=device == "cpu", data=source)
            data = _stored_source(header) if data is None else readable(data)
            job = rank.Job(folder.path, data, config, device_of(device).type, held=header.held)
            with rank.announced(job, ranks) as dataset:
                header = _on_data(folder, header, dataset)
                start_time = began - header.seconds
                stepper, header = rank.prepare(job, header, dataset, ranks, family, start_time)
                stepper.check(state)
                stepper.load(state)
                state.clear()  # it would otherwise stay in memory for the whole run
                folder.rewind(header.step)
                rank.lead(folder, header, stepper, start_time)
    return folder.path


@contextmanager
def _ranks(gpus: int | None, device: str | None, generator: object) -> Iterator["Ranks"]:
    from ganforge.runtime.launch import ranks_for

    if generator is not None and gpus not in (None, 1):
        raise UserError(
            "gpus= cannot hand your own networks to other processes; run the script with torchrun"
        )
    with ranks_for(gpus, device, "ganforge.training.follower") as ranks:
        yield ranks


def _asked(recipe: Settings, given: dict[str, Any]) -> Settings:
    """Returns a recipe's settings with the user's on top, once they are known to go together."""
    asked = recipe.updated(_located({key: getattr(recipe, key) for key in FILES})).updated(_located(given))
    rules.check(asked)
    return asked


def _first_header(
    asked: Settings, recipe: str, source: str | None, dataset: "Dataset", cpu_only: bool, ranks: int
) -> Header:
    conditional = bool(dataset.classes) if asked.conditional == "auto" else asked.conditional
    config = asked.resolved(conditional=conditional, **{key: getattr(dataset, key) for key in FROM_DATA})
    return Header(
        config, recipe, source, dataset.fingerprint, dataset.count, cpu_only, ranks=ranks,
        sample=dataset.sample(), classes=_classes(config, dataset),
        mean=dataset.mean() if config.paired else (), shapes=dataset.shapes,
    )  # fmt: skip


def _with_settings(run: Run, header: Header, settings: dict[str, Any]) -> Header:
    """Returns the header with the settings of its `config.toml`, and then these. Missing keys stay."""
    config = header.config
    if run.config_file.exists():
        edited = recipe_files.read(run.config_file)["cpu"]
        keys = tomllib.loads(recipe_files.text_of(run.config_file))
        given = {key: getattr(edited, key) for key in (*keys, *keys.get("cpu", ())) if hasattr(edited, key)}
        config = config.updated({k: v for k, v in given.items() if k not in RESOLVED or v != "auto"})
    config = config.updated(_located(settings))
    if settings.get("minutes") is not None:
        config = replace(config, minutes=(config.minutes or 0) + header.seconds / 60)
    changed = {key for key, value in vars(config).items() if value != getattr(header.config, key)}
    for key in sorted(changed.difference(RESUMABLE)):
        raise UserError(
            f"{key} cannot change under resume, by --set or in config.toml: this run has "
            f"{key} = {getattr(header.config, key)}. Put that back, or train a new run"
        )
    return replace(header, config=config, plan=None if changed.intersection(PLAN) else header.plan)


def _on_data(run: Run, header: Header, dataset: "Dataset") -> Header:
    """Returns the header for the data as it is now. The models of the earlier data are never lost."""
    changed = dataset.fingerprint != header.fingerprint
    if changed and header.sample and dataset.share_of(header.sample) < LEAST_SHARED:
        raise UserError(
            f"these are not the images that {run.path} was trained on; give those with --data, or train a "
            f"new run on these with --from {run.path}"
        )
    if odd := sorted({*header.classes} ^ {*_classes(header.config, dataset)}):
        raise UserError(
            f"the class {odd[0]!r} is in only one of the run and its data; put the data back, "
            f"or train a new run with --from {run.path}"
        )
    if changed:
        steps = sorted({header.step, run.step_of("best")})
        say(f"Warning: the data changed ({header.count:,} images then, {dataset.count:,} now)")
        say(f"The model from before is kept: --checkpoint {' or '.join(map(str, steps))}")
        # Scores on other data do not compare.
        header = replace(header, lowest=None, kept=tuple(sorted({*header.kept, *steps})))
    header = replace(header, fingerprint=dataset.fingerprint, count=dataset.count, sample=dataset.sample())
    return replace(header, shapes=dataset.shapes)


def readable(data: Any) -> "Data":
    if any(each.__module__.startswith("torch.utils.data") for each in type(data).__mro__):
        raise UserError(
            f"a torch {type(data).__name__} is not taken as data; give the folder of its images, or an "
            "array [N, H, W, C]"
        )
    return data if isinstance(data, str | os.PathLike) else as_array(data, "images")


def source_of(data: Any) -> str | None:
    """Returns how to find `data` again from any working folder."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = os.path.expanduser(data)  # a run may be called demo
    return os.path.realpath(path) if os.path.exists(path) and not Run(path).saved() else os.fspath(data)


def _located(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with paths that hold from any working folder."""
    given = (key for key in FILES if settings.get(key) is not None and len(str(settings[key])))
    return settings | {key: source_of(settings[key]) or settings[key] for key in given}


def _stored_source(header: Header) -> str:
    if header.data is None or (os.path.isabs(header.data) and not os.path.exists(header.data)):
        where = f"is no longer at {header.data}" if header.data else "was given as arrays"
        raise UserError(f"the run's data {where}; give it with --data (`data=` in Python)")
    return header.data


def device_of(name: str | None) -> "torch.device":
    from ganforge.runtime.plan import choose_device

    return choose_device(name)


def _pretrained(settings: Settings, given: dict[str, Any]) -> "tuple[Settings, dict[str, torch.Tensor]]":
    """Returns the pretrained part of a new run's state. A recipe does without what it cannot download."""
    from ganforge.nets.pretrained import BACKBONES, pretrained

    state: dict[str, torch.Tensor] = {}
    for key, place in PRETRAINED.items():
        if (name := getattr(settings, key)) == "none":
            continue
        try:
            prefix = place.format(net=settings.task_spec.ships)
            state |= {prefix + part: value for part, value in pretrained(key, name).items()}
        except UserError as error:
            if key in given or name != BACKBONES[key][1].name:
                raise
            say(f"Warning: training with {key}=none, which learns less from few images: {error}")
            settings = settings.updated({key: "none"})
    if settings.aid != "none":
        say(f"After {settings.aid_after_images:,} images, D will also judge the features of {settings.aid}")
    return settings, state


def _classes(config: Config, dataset: "Dataset") -> tuple[str, ...]:
    if config.conditional and (loose := dataset.count - sum(dataset.counts)):
        raise UserError(
            "a conditional run, or one started --from such a run, needs every image in a class folder, and "
            f"{loose:,} of {dataset.count:,} are in none. Move them, or leave them out with "
            "--set exclude=PATTERN, or train a new run with --set conditional=false"
        )
    return dataset.classes if config.conditional or config.reads in ("labelled", "defects") else ()
