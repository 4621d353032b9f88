"""`kills`: runs killed at random must end as unbroken ones do. `long`: no cost grows with the steps."""

import argparse
import io
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

import ganforge
from ganforge.runs.folder import Run
from ganforge.training.recorder import Recorder
from ganforge.training.stepper import Stepper

TINY: dict[str, Any] = {"size": 8, "width": 4, "latent": 8, "batch": 4, "device": "cpu", "threads": 1}
RECIPES: dict[str, dict[str, Any]] = {
    "dcgan": {},
    "semi": {"labels": 9, "labelled_batch": 4},
    "colorize": {"size": 16, "encoder": "none"},
}
KILLS_A_RUN = 5


def finish(run: Path, data: str, settings: dict[str, Any]) -> None:
    """What a user would do, however the last attempt ended."""
    with redirect_stderr(io.StringIO()):
        if Run(run).saved():
            ganforge.resume(run, checkpoint_every_steps=settings["checkpoint_every_steps"])
        else:
            ganforge.train(data, run, **settings)


def check(run: Run, whole: Run) -> None:
    torch.testing.assert_close(run.load()[1], whole.load()[1], rtol=0, atol=0)
    steps = [json.loads(line)["step"] for line in run.metrics_file.read_text().splitlines()]
    assert steps == sorted({*steps, *run.saved(), 0}), f"{run.path} has rows for the steps {steps}"
    assert len(run.saved()) <= 3 and not list(run.checkpoints.glob(".*"))


def kills(count: int, folder: Path, data: str = "demo", seed: int = 0) -> dict[str, int]:
    """Every other kill waits for a checkpoint to be half written, and one in ten may precede the first.

    Returns how many fell where.
    """
    context, rng = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["ganforge.api", "ganforge.training.rank"])
    tally = {"kills": 0, "during a save": 0, "before the first checkpoint": 0, "runs": 0}
    unbroken: dict[str, tuple[Run, float]] = {}

    def start(run: Run) -> Any:
        (process := context.Process(target=finish, args=(run.path, data, settings))).start()
        return process

    def to_the_end(run: Run) -> float:
        process, began = start(run), time.monotonic()
        process.join()
        assert process.exitcode == 0, f"{run.path} did not resume"
        return time.monotonic() - began

    while tally["kills"] < count:
        name = list(RECIPES)[tally["runs"] % len(RECIPES)]
        settings = TINY | {"recipe": name, "steps": 24, "checkpoint_every_steps": 4} | RECIPES[name]
        if name not in unbroken:
            unbroken[name] = (whole := Run(folder / name)), to_the_end(whole)
        (whole, seconds), run = unbroken[name], Run(folder / str(tally["runs"]))
        for _ in range(min(KILLS_A_RUN, count - tally["kills"])):
            stale, process = set(run.checkpoints.glob(".*.partial")), start(run)
            while tally["kills"] % 10 and process.is_alive() and not run.saved():
                time.sleep(0.001)
            process.join(rng.uniform(0, 0.5 * seconds))
            while (
                tally["kills"] % 2 and process.is_alive() and set(run.checkpoints.glob(".*.partial")) <= stale
            ):
                pass
            process.kill()
            process.join()
            if process.exitcode == 0:
                break
            assert process.exitcode < 0, f"{run.path} did not resume"
            tally["kills"] += 1
            tally["during a save"] += bool(set(run.checkpoints.glob(".*.partial")) - stale)
            tally["before the first checkpoint"] += not run.saved()
        to_the_end(run)
        check(run, whole)
        tally["runs"] += 1
    return tally


def long(steps: int, folder: Path, parts: int = 5) -> dict[str, list[float]]:
    """The median of each cost in each part of one run. Times are the process's own, not the clock's."""
    costs: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(parts)])
    run, process, part = Run(folder / "run"), psutil.Process(), 0

    def timed(owner: type, method: str, name: str) -> Any:
        plain: Callable[..., Any] = getattr(owner, method)

        def measured(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal part
            began, result = time.process_time(), plain(self, *args, **kwargs)
            costs[name][part].append(
                1000 * (time.process_time() - began) / (args[0] if owner is Stepper else 1)
            )
            if owner is Stepper:
                costs["memory, MB"][part].append(process.memory_info().rss / 1e6)
                part = min(parts * self.steps // steps, parts - 1)
            elif method == "page":
                files = (path.stat().st_size for path in run.path.rglob("*") if path.is_file())
                costs["disk, MB"][part].append(sum(files) / 1e6)
            return result

        return patch.object(owner, method, measured)

    with (
        timed(Stepper, "run", "step, ms"),
        timed(Recorder, "log", "row, ms"),
        timed(Recorder, "page", "report, ms"),
    ):
        ganforge.train("demo", run.path, recipe="dcgan-2015", steps=steps, **TINY)
    return {
        name: [statistics.median(each or [float("nan")]) for each in found] for name, found in costs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "long"])
    parser.add_argument("--count", type=int, help="of kills (100) or steps (100,000)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.check == "kills":
            print("Every run ended identical to an unbroken one:", kills(options.count or 100, Path(folder)))
        else:
            for name, parts in long(options.count or 100_000, Path(folder)).items():
                print(f"{name:12}", *(f"{each:9.3f}" for each in parts))


if __name__ == "__main__":
    main()
