"""The commands, as Python functions. Each imports torch only if and when it needs it."""

import os
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ganforge import recipe as recipe_files
from ganforge.checkpoint import MODEL, Header
from ganforge.config import PLAN, RESUMABLE, Config
from ganforge.errors import UserError
from ganforge.files import unused, write_atomic
from ganforge.model import Model, from_onnx
from ganforge.progress import clock, say
from ganforge.run import Run

if TYPE_CHECKING:
    import torch

    from ganforge.data.dataset import Dataset
    from ganforge.data.inspection import Report
    from ganforge.data.sources import Data

DEFAULT_RECIPE = "dcgan"


def train(
    data: Any,
    out: str | Path | None = None,
    *,
    recipe: str | Path = DEFAULT_RECIPE,
    device: str | None = None,
    **settings: Any,
) -> Path:
    """Train on a folder, a named set or an array of images, and return the new run folder.

    Any setting may be given as a keyword: `train("photos", size=32, minutes=5)`.
    """
    zero = time.monotonic()
    configs = {kind: config.updated(settings) for kind, config in recipe_files.read(recipe).items()}
    source = _source(data)
    run = Run(out or unused(Path("runs"), f"{Path(source or 'arrays').stem}-{Path(recipe).stem}"))
    with run.created():
        chosen = _device(device)
        config = configs["cuda" if chosen.type == "cuda" else "cpu"]
        with closing(_open(data, config, chosen, run)) as dataset:
            config = replace(config, size=dataset.size, channels=dataset.channels)
            header = Header(config, str(recipe), source, dataset.fingerprint, dataset.count, device == "cpu")
            _fit(run, header, dataset, zero)
    return run.path


def resume(run: str | Path, *, data: Any = None, device: str | None = None, **settings: Any) -> Path:
    """Continue a run exactly. `steps` and `epochs` are its new total; `minutes` are extra time."""
    began = time.monotonic()
    folder = Run(run)
    folder.choose()  # a lock file is left only in what is known to be a run
    with folder.locked():
        header, state = folder.load()
        stored = (
            recipe_files.read(folder.config_file)["cpu"] if folder.config_file.exists() else header.config
        )
        config = stored.updated(settings)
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
        device = device or ("cpu" if header.cpu_only else None)
        header = replace(
            header, cpu_only=device == "cpu", data=header.data if data is None else _source(data)
        )
        data = _stored_source(header) if data is None else data
        with closing(_open(data, config, _device(device), folder)) as dataset:
            if dataset.fingerprint != header.fingerprint:
                say(f"Warning: the data changed ({header.count:,} images then, {dataset.count:,} now)")
            header = replace(header, fingerprint=dataset.fingerprint, count=dataset.count)
            _fit(folder, header, dataset, began - header.seconds, state)
    return folder.path


def _readable(data: Any) -> "Data":
    return data if isinstance(data, str | os.PathLike) else np.asarray(data)


def _source(data: Any) -> str | None:
    """How to find `data` again from any working folder."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data).expanduser()
    return str(
        path.resolve() if path.exists() and not Run(path).saved() else data
    )  # a run may be called demo


def _stored_source(header: Header) -> str:
    if header.data is None or (os.path.isabs(header.data) and not os.path.exists(header.data)):
        where = f"is no longer at {header.data}" if header.data else "was given as arrays"
        raise UserError(f"the run's data {where}; give it with --data (`data=` in Python)")
    return header.data


def _device(name: str | None) -> "torch.device":
    from ganforge.runtime.plan import choose_device

    return choose_device(name)


def _open(data: Any, config: Config, device: "torch.device", run: Run) -> "Dataset":
    from ganforge.data.dataset import open_dataset

    return open_dataset(_readable(data), config, device=device, exclude=(run.path,), say=say)


def _fit(
    run: Run, header: Header, dataset: "Dataset", zero: float, state: "dict[str, torch.Tensor] | None" = None
) -> None:
    from ganforge.runtime.learner import Learner
    from ganforge.runtime.plan import Plan
    from ganforge.trainer import Trainer

    config = header.config
    steps_left, seconds_left = replace(header, seconds=time.monotonic() - zero).left()
    if seconds_left is not None and seconds_left <= 0:
        say("Warning: start-up has used all the time given; add more with `ganforge resume --minutes`")
    budget = f"{steps_left:,} steps" if seconds_left is None else clock(seconds_left)
    say(
        f"Training {header.recipe} in {run.path} for {budget} from step {header.step:,}: {header.count:,} "
        f"images of {'x'.join(map(str, (*dataset.size, dataset.channels)))}, batch {config.batch}"
    )
    batches = dataset.batches(config.batch, config.seed)
    stored = Plan.from_json(header.plan) if header.plan else None
    learner = Learner(
        config, batches, stored=stored, steps_left=steps_left, seconds_left=seconds_left, say=say
    )
    say("\n".join(learner.plan.describe()))
    if state is not None:
        learner.load({name: value for name, value in state.items() if not name.startswith(MODEL)})
        state.clear()  # the caller's copy would otherwise stay in memory for the whole run
        run.rewind(header.step)
    Trainer(run, replace(header, plan=learner.plan.to_json()), learner, batches.images.device, zero).train()


def load(model: str | Path, *, checkpoint: str | int = "best", device: str | None = None) -> Model:
    """Open a run folder or an exported ONNX file. The second never imports torch."""
    path = Path(model).expanduser()
    if not path.is_dir():
        if not path.exists() or path.suffix in (".safetensors", ".toml"):
            fault = "is part of a run" if path.exists() else "does not exist"
            raise UserError(f"{path} {fault}; expected a run folder or an exported .onnx file")
        if checkpoint not in ("best", "last"):
            raise UserError(f"{path} holds one model; --checkpoint chooses among those of a run folder")
        return from_onnx(path, device)
    from ganforge.rendering import as_model, restore

    return as_model(*restore(Run(path), checkpoint), _device(device))


def sample(
    model: str | Path,
    count: int = 16,
    out: str | Path | None = None,
    *,
    seed: int = 0,
    grid: bool = False,
    checkpoint: str | int = "best",
    device: str | None = None,
) -> list[Path]:
    """Write images as PNG files and return their paths. `load(model).sample` returns an array instead."""
    loaded = load(model, checkpoint=checkpoint, device=device)
    say(f"Sampling step {loaded.step:,} with {loaded.backend}")
    path = Path(model).expanduser()
    home, stem = (Run(path).samples, "") if path.is_dir() else (path.parent, f"{path.stem}-")
    return loaded.save(out or unused(home, f"{stem}seed{seed}"), count, seed=seed, grid=grid)


def export(run: str | Path, out: str | Path | None = None, *, checkpoint: str | int = "best") -> Path:
    """Write a run's generator as one ONNX file, once it is shown to give the run's pictures."""
    folder = Run(run)
    folder.choose(checkpoint)
    path = Path(out).expanduser() if out else unused(folder.path, "generator", ".onnx")
    if os.path.lexists(path):
        raise UserError(f"{path} exists and will not be replaced; choose another --out FILE.onnx")
    from ganforge.rendering import as_onnx, restore

    generator, header = restore(folder, checkpoint)
    data = as_onnx(generator, header)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, data)
    say(f"Exported step {header.step:,} ({len(data) / 1e6:.1f} MB); it matches the run within one grey level")
    return path


def inspect(data: Any, out: str | Path | None = None, **settings: Any) -> "Report":
    """Report what training would see of `data`; with `out`, also write those images."""
    from ganforge.data.inspection import inspect as inspect_data

    config = recipe_files.read(DEFAULT_RECIPE)["cpu"].updated(settings)
    return inspect_data(_readable(data), config, Path(out).expanduser() if out else None, say)


def recipes(name: str | Path | None = None) -> dict[str, str] | str:
    """Each built-in recipe's name and summary, or the TOML of the one named."""
    if name is not None:
        return recipe_files.text_of(name)
    return {name: text.partition("\n")[0].lstrip("# ") for name, text in recipe_files.built_in().items()}


def doctor(device: str | None = None) -> list[tuple[str, bool, str]]:
    """Each fast path, whether it works here, and a detail or the reason why not."""
    from ganforge.runtime.doctor import findings

    return findings(device)
