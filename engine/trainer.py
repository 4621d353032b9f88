"""The training loop: run steps, and between them watch the losses, log, draw and save."""

import math
import shlex
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from ganforge import progress, signals
from ganforge.checkpoint import MODEL, Header
from ganforge.errors import UserError
from ganforge.pictures import png, sheet
from ganforge.progress import clock, say
from ganforge.rendering import as_model
from ganforge.run import Run
from ganforge.runtime.learner import Learner

BURST_SECONDS = 0.25  # of steps queued between two waits for the device
ROW_SECONDS = 1
GRID_SECONDS = 15
GRID_SHARE = 0.015  # of the time, at most, that grids may take


class Trainer:
    def __init__(self, run: Run, header: Header, learner: Learner, device: torch.device, zero: float) -> None:
        """`zero` is the `time.monotonic()` at which the run would have begun, had it never stopped."""
        self.run, self.header, self.learner, self.device, self.zero = run, header, learner, device, zero
        self.metrics: dict[str, float] = {}
        self.row_due = 0.0
        self.grid_due = self.now() + GRID_SECONDS
        self.saved_at = self.now()

    def now(self) -> float:
        return time.monotonic() - self.zero

    def train(self) -> None:
        """Train to the end of the budget or to a stop signal, and save."""
        with signals.deferred() as stop:
            try:
                self.begin()
                with progress.bar() as show:
                    self.loop(stop, show)
            except OSError as error:
                raise UserError(f"training in {self.run.path} stopped: {error}. {self.kept()}") from None
            verb = "Stopped" if stop else "Finished"
            say(f"{verb} at step {self.header.step:,} after {clock(self.now())}; saved in {self.run.path}")
            if stop:
                say(f"Next: ganforge resume {shlex.quote(str(self.run.path))}")

    def begin(self) -> None:
        """The checkpoint comes first, so that a killed run's folder either resumes or counts as empty."""
        if not self.run.saved():
            self.snapshot(save=True, draw=True)
        if not self.run.metrics_file.exists():
            self.log()
        self.run.write_config(self.header.config)

    def loop(self, stop: list[int], show: Callable[[float, str], None]) -> None:
        config = self.header.config
        every = config.checkpoint_every_steps
        bursts: deque[tuple[int, float]] = deque(maxlen=20)  # the steps and seconds of the latest
        burst, done = 1, self.header.finished()
        while not done:
            steps_left, _ = self.header.left()
            burst = min(burst, steps_left or burst, every - self.header.step % every if every else burst)
            bursts.append((burst, self.advance(burst)))
            pace = sum(seconds for _, seconds in bursts) / sum(steps for steps, _ in bursts)
            burst = max(1, int(BURST_SECONDS / pace))
            show(*self.status(pace))

            step, now = self.header.step, self.header.seconds
            done = self.header.finished() or bool(stop)
            due = step % every == 0 if every else now - self.saved_at >= 60 * config.checkpoint_every_minutes
            save, draw = done or due, done or now >= self.grid_due
            if save or now >= self.row_due:
                self.log()  # first, so that no checkpoint lacks its row
            if save or draw:
                self.snapshot(save=save, draw=draw)

    def advance(self, steps: int) -> float:
        """Run `steps` steps, wait for them once, and return the seconds that they took."""
        began = time.perf_counter()
        for _ in range(steps):
            self.learner.step()
        self.metrics = self.learner.metrics()
        seconds = time.perf_counter() - began
        self.header = replace(self.header, step=self.learner.steps, seconds=self.now())
        if not all(map(math.isfinite, self.metrics.values())):
            raise self.diverged("losses")
        self.metrics["images_per_second"] = round(steps * self.header.config.batch / seconds, 1)
        return seconds

    def status(self, pace: float) -> tuple[float, str]:
        header, metrics = self.header, self.metrics
        steps_left, seconds_left = header.left()
        spent, left = (header.seconds, seconds_left or 0) if steps_left is None else (header.step, steps_left)
        return spent / (spent + max(left, 0)), (
            f"step {header.step:,}  {header.config.batch / pace:,.0f} images/s  "
            f"{clock(left if steps_left is None else left * pace)} left  "
            f"D {metrics['loss_d']:.2f}  G {metrics['loss_g']:.2f}"
        )

    def log(self) -> None:
        step, now = self.header.step, self.now()
        row = {"step": step, "images": step * self.header.config.batch, "seconds": round(now, 3)}
        self.run.log(row | self.metrics)
        self.row_due = now + max(ROW_SECONDS, now / 1000)  # long runs write more sparsely

    def snapshot(self, *, save: bool, draw: bool) -> None:
        """Write a checkpoint, a grid or both, from one copy of the generator. Changes no training state."""
        began = self.now()
        generator = self.learner.generator()
        cost = self.now() - began
        if save:
            self.save(generator)
        if draw:
            cost += self.draw(generator)
            self.grid_due = self.now() + max(GRID_SECONDS, cost / GRID_SHARE, began / 20)

    def save(self, generator: nn.Module) -> None:
        model = {MODEL + name: value.cpu().contiguous() for name, value in generator.state_dict().items()}
        tensors = self.learner.state() | model
        if not all(value.isfinite().all() for value in tensors.values()):
            raise self.diverged("weights")
        self.run.save(replace(self.header, seconds=self.now()), tensors)
        self.saved_at = self.now()

    def draw(self, generator: nn.Module) -> float:
        """Write the grid of seed 0, and return the seconds that it took."""
        began = self.now()
        model = as_model(generator, self.header, self.device)
        across = min(8, max(2, 1024 // max(model.size)))
        self.run.write_grid(model.step, png(sheet(model.sample(across**2))))
        return self.now() - began

    def diverged(self, what: str) -> UserError:
        return UserError(
            f"training diverged: the {what} are not finite at step {self.header.step:,}. {self.kept()} "
            "Train again with a lower lr_g and lr_d, or resume with --set precision=fp32."
        )

    def kept(self) -> str:
        saved = self.run.saved()
        return f"The checkpoint of step {max(saved):,} is kept." if saved else "Nothing was saved."
