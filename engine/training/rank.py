"""What every rank does once rank 0 has decided on a run: open the data, make a learner, and train."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from ganforge.base import signals
from ganforge.base.errors import UserError
from ganforge.base.terminal import clock
from ganforge.base.torchrun import torchrun_place
from ganforge.config.settings import Config
from ganforge.data.loaders.dataset import Dataset, memory_budget, open_dataset
from ganforge.nets.own import Own
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.runtime.host import out_of_memory
from ganforge.runtime.plan import Plan, choose_device
from ganforge.runtime.ranks import Ranks
from ganforge.training.loop import Loop
from ganforge.training.stepper import Stepper


@dataclass(frozen=True)
class Job:
    run: Path
    data: Any  # a name, a path or an array
    config: Config
    device: str  # cpu or cuda
    given: dict[str, Tensor] = field(default_factory=dict)  # the pretrained part of a new run's state
    held: tuple[str, ...] | None = None  # as in a resumed run's header; None for a new run


def own_networks(g: object, d: object, config: Config, asked: Mapping[str, Any], new: bool) -> Own | None:
    given = g is not None or d is not None
    if config.network == "own" and not given:
        raise UserError("network=own means your own networks: in Python, give generator= and discriminator=")
    if given and not new and config.network != "own":
        raise UserError("that run trained built-in networks; leave generator= and discriminator= out")
    return Own(g, d, config, asked) if given else None


@contextmanager
def led(job: Job, ranks: Ranks) -> Iterator[Dataset]:
    """Rank 0's data. The other ranks are in `follow`."""
    config = job.config
    for key in config.batch_keys():
        if (count := getattr(config, key)) % ranks.size:
            raise UserError(
                f"{key} is {count}, which {ranks.size} ranks cannot share equally; use one of its factors"
            )
    if config.tensorboard and not find_spec("tensorboard"):
        raise UserError("tensorboard=true needs TensorBoard: pip install tensorboard")
    own_arrays = torchrun_place() and not isinstance(job.data, str | os.PathLike)  # each rank has them
    ranks.broadcast(replace(job, data=None) if own_arrays else job)
    with _opened(job, ranks) as dataset:
        yield dataset


@contextmanager
def _opened(job: Job, ranks: Ranks) -> Iterator[Dataset]:
    config, device = job.config, choose_device(job.device, ranks.local_rank if ranks.joined else None)
    if device.type == "cpu" and config.memory_gb == "auto" and ranks.local_size > 1:
        config = replace(config, memory_gb=memory_budget(config, device) / 1e9 / ranks.local_size)
    try:
        if ranks.local_rank:  # each machine's first rank fills its cache
            ranks.all_gather(None)
        with closing(
            open_dataset(
                job.data,
                config,
                device=device,
                exclude=(job.run,),
                say=ranks.say,
                lenient=job.held is not None,
                held=job.held or (),
            )
        ) as data:
            if not ranks.local_rank:
                ranks.all_gather(None)
            found = ranks.all_gather((data.fingerprint, data.count))
            if odd := [rank for rank, each in enumerate(found) if each != found[0]]:
                raise UserError(
                    f"rank {odd[0]} has other images than rank 0; give each machine the same data"
                )
            yield data
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        split = "a higher --set accumulate=N, or " * (config.task != "classify")
        cure = f"train with {split}a lower --batch or --size"
        if Run(job.run).saved():
            cure = f"{Run(job.run).kept()} Free some, or resume on more ranks, or {cure}"
        raise UserError(f"out of memory on {device}. {cure[0].upper()}{cure[1:]}") from None


def stepper_for(
    job: Job, header: Header, dataset: Dataset, ranks: Ranks, own: Own | None, start_time: float
) -> tuple[Stepper, Header]:
    """And the header, with what was decided in making it. `zero` is as in `Trainer`."""
    ranks.broadcast(now := replace(header, seconds=time.monotonic() - start_time))
    (steps_left, seconds_left), config = now.left(), header.config
    if seconds_left is not None and seconds_left <= 0 and not header.finished():
        ranks.say("Warning: start-up has used all the time given; add more with `ganforge resume --minutes`")
    budget = f"{steps_left:,} steps" if seconds_left is None else clock(seconds_left)
    passes = config.passes(ranks.size)
    ranks.say(
        f"Training {header.recipe} in {job.run} for {budget} from step {header.step:,}: {header.count:,} "
        f"images of {'x'.join(map(str, (*dataset.size, dataset.channels)))}, batch {config.batch}"
        + f" over {ranks.size} ranks, each with its own BatchNorm statistics" * (ranks.size > 1)
        + f" in {passes} passes" * (passes > 1)
    )
    stepper, held = _stepper(job, now, dataset, ranks, own)
    return stepper, replace(header, plan=stepper.plan.to_json(), held=tuple(held))


def _stepper(
    job: Job, header: Header, dataset: Dataset, ranks: Ranks, own: Own | None
) -> tuple[Stepper, list[str]]:
    (steps_left, seconds_left), config = header.left(), header.config
    batches = dataset.batches(config.batch // ranks.size, config.seed, ranks.rank, ranks.size)
    stored = Plan.from_json(header.plan) if header.plan else None
    examples, counts, held = None, dataset.counts if header.classes else [], dataset.held_keys
    if config.task == "classify":
        examples, counts, names = dataset.labelled(config.labels, config.seed, header.held)
        held = names if config.labels else []
        ranks.say(f"Labels: {len(names):,}, for {len(counts):,} classes. All images also count as unlabelled")
    stepper = Stepper(
        config, batches, counts, stored=stored, steps_left=steps_left, seconds_left=seconds_left,
        say=ranks.say, given=job.given, examples=examples, own=own, ranks=ranks,
    )  # fmt: skip
    ranks.say("\n".join(stepper.plan.describe()))
    return stepper, held


def lead(run: Run, header: Header, stepper: Stepper, dataset: Dataset, start_time: float) -> None:
    try:
        with stepper.together():
            Loop(run, header, stepper, start_time, list(dataset.held.values())).train()
    except KeyboardInterrupt:  # after a whole step and a save
        stepper.hand_back()
        raise
    stepper.hand_back()


def follow(ranks: Ranks, data: Any = None, g: object = None, d: object = None) -> Path:
    """Train as rank 0 says, and return its run folder. A path to the `data` may differ between machines."""
    job: Any = ranks.broadcast(None)
    if not isinstance(job, Job):  # nothing is left to do
        return job
    job = job if data is None else replace(job, data=data)
    own = own_networks(g, d, job.config, {}, new=False)
    with _opened(job, ranks) as dataset:
        header: Any = ranks.broadcast(None)
        stepper = _stepper(job, header, dataset, ranks, own)[0]
        with stepper.together(), signals.deferred() as stop:
            while steps := ranks.order(0, stop):
                stepper.run(steps)
            stepper.weight_hashes()
            ranks.all_gather(None)  # rank 0 has saved. A launcher would end it if another rank left first
    stepper.hand_back()
    return job.run
