"""What every rank does once rank 0 has decided on a run: open the data, make a stepper, and train."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from ganforge.base import signals
from ganforge.base.errors import UserError
from ganforge.base.terminal import clock, counted
from ganforge.base.torchrun import torchrun_place
from ganforge.config.settings import Settings
from ganforge.data.loaders.dataset import Dataset, memory_budget, open_dataset
from ganforge.nets.families import Family
from ganforge.nets.own import family_for
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.runtime.host import out_of_memory
from ganforge.runtime.plan import Plan, choose_device
from ganforge.runtime.ranks import Ranks
from ganforge.tasks.task import TrainingData
from ganforge.training.loop import Loop
from ganforge.training.stepper import Start, Stepper


@dataclass(frozen=True)
class Job:
    """What rank 0 broadcasts before any data is open."""

    run: Path
    data: Any  # a name, a path or an array
    settings: Settings
    device: str  # cpu or cuda
    pretrained: dict[str, Tensor] = field(default_factory=dict)  # that part of a new run's state
    held: tuple[str, ...] | None = None  # as in a resumed run's header; None for a new run


@contextmanager
def announced(job: Job, ranks: Ranks) -> Iterator[Dataset]:
    """Sends the job to the ranks that wait in `follow`, and yields rank 0's data."""
    for key in job.settings.batch_keys():
        if (count := getattr(job.settings, key)) % ranks.size:
            raise UserError(
                f"{key} is {count}, which {ranks.size} ranks cannot share equally; use one of its factors"
            )
    if job.settings.tensorboard and not find_spec("tensorboard"):
        raise UserError("tensorboard=true needs TensorBoard: pip install tensorboard")
    own_arrays = torchrun_place() and not isinstance(job.data, str | os.PathLike)  # each rank has them
    ranks.broadcast(replace(job, data=None) if own_arrays else job)
    with _opened(job, ranks) as dataset:
        yield dataset


def prepare(
    job: Job, header: Header, dataset: Dataset, ranks: Ranks, family: Family, start_time: float
) -> tuple[Stepper, Header]:
    """Returns rank 0's stepper, and the header with what was decided in making it."""
    ranks.broadcast(now := replace(header, seconds=time.monotonic() - start_time))
    steps_left, seconds_left = now.left()
    if seconds_left is not None and seconds_left <= 0 and not header.finished():
        ranks.say("Warning: start-up has used all the time given; add more with `ganforge resume --minutes`")
    budget = clock(seconds_left or 0) if steps_left is None else counted(steps_left, "step")
    line = (
        f"Training {header.recipe} in {job.run} for {budget} from step {header.step:,}: {header.count:,} "
        f"images of {'x'.join(map(str, (*dataset.size, dataset.channels)))}, batch {header.config.batch}"
    )
    if ranks.size > 1:
        line += f" over {ranks.size} ranks, each with its own BatchNorm statistics"
    if (passes := header.config.passes(ranks.size)) > 1:
        line += f" in {passes} passes"
    ranks.say(line)
    stepper, held = _stepper(job, now, dataset, ranks, family)
    return stepper, replace(header, plan=stepper.plan.to_json(), held=tuple(held))


def lead(run: Run, header: Header, stepper: Stepper, start_time: float, inherited: bool = False) -> None:
    """Trains as rank 0, which runs the loop."""
    try:
        with stepper.distributed():
            Loop(run, header, stepper, start_time).train(inherited)
    except KeyboardInterrupt:  # after a whole step and a save
        stepper.hand_back()
        raise
    stepper.hand_back()


def follow(ranks: Ranks, data: Any = None, g: object = None, d: object = None) -> Path:
    """Trains as rank 0 says, and returns its run folder. A path to the `data` may differ between machines."""
    job: Any = ranks.broadcast(None)
    if not isinstance(job, Job):  # nothing is left to do
        return job
    job = job if data is None else replace(job, data=data)
    family, _ = family_for(job.settings, g, d, {}, new=False)
    with _opened(job, ranks) as dataset:
        header: Any = ranks.broadcast(None)
        stepper, _ = _stepper(job, header, dataset, ranks, family)
        with stepper.distributed(), signals.deferred() as stop:
            while steps := ranks.agree_on_steps(0, stop):
                stepper.run(steps)
            stepper.weight_hashes()
            ranks.barrier()  # rank 0 has saved. A launcher would end it if another rank left first
    stepper.hand_back()
    return job.run


@contextmanager
def _opened(job: Job, ranks: Ranks) -> Iterator[Dataset]:
    """Yields this rank's data. Running out of memory inside becomes a message with its cures."""
    settings, device = job.settings, choose_device(job.device, ranks.local_rank if ranks.joined else None)
    if device.type == "cpu" and settings.memory_gb == "auto" and ranks.local_size > 1:
        settings = replace(settings, memory_gb=memory_budget(settings, device) / 1e9 / ranks.local_size)
    try:
        if ranks.local_rank:  # each machine's first rank fills its cache
            ranks.barrier()
        data = open_dataset(
            job.data, settings, device=device, exclude=(job.run,), say=ranks.say,
            lenient=job.held is not None, held=job.held or (),
        )  # fmt: skip
        with closing(data):
            if not ranks.local_rank:
                ranks.barrier()
            found = ranks.all_gather((data.fingerprint, data.count))
            if odd := [rank for rank, each in enumerate(found) if each != found[0]]:
                raise UserError(
                    f"rank {odd[0]} has other images than rank 0; give each machine the same data"
                )
            yield data
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        split = "a higher --set accumulate=N, or " if "accumulate" in settings.task_spec.keys else ""
        cure = f"train with {split}a lower --batch or --size"
        if Run(job.run).saved():
            cure = f"{Run(job.run).kept()} Free some, or resume on more ranks, or {cure}"
        raise UserError(f"out of memory on {device}. {cure[0].upper()}{cure[1:]}") from None


def _stepper(
    job: Job, header: Header, dataset: Dataset, ranks: Ranks, family: Family
) -> tuple[Stepper, list[str]]:
    """Returns this rank's stepper, and the names for `Header.held`."""
    config = header.config
    batches = dataset.batches(config.batch // ranks.size, config.seed, ranks.rank, ranks.size)
    if config.reads == "labelled":
        examples, counts, names = dataset.labelled(config.labels, config.seed, header.held)
        ranks.say(f"Labels: {len(names):,}, for {len(counts):,} classes. All images also count as unlabelled")
        data, held = TrainingData(batches, counts, examples), names if config.labels else []
    else:
        counts = dataset.counts if header.classes else []
        count = None if config.fit == "patch" else dataset.count
        data = TrainingData(batches, counts, validation=list(dataset.held.values()), count=count)
        held = dataset.held_keys
    start = Start(*header.left(), Plan.from_json(header.plan) if header.plan else None, job.pretrained)
    stepper = Stepper(config, data, start, family=family, ranks=ranks, say=ranks.say)
    ranks.say("\n".join(stepper.plan.describe()))
    return stepper, held
