"""The training loop: run steps, and between them watch the losses, log, draw and save."""

import math
import shlex
import time
from collections import deque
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
GRID_SHARE = 0.01  # of the time, at most, that grids may take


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
        config = self.header.config
        every = config.checkpoint_every_steps
        bursts: deque[tuple[int, float]] = deque(maxlen=20)  # steps and seconds of the latest
        burst = 1
        with signals.deferred() as stop:
            done = self.header.finished()
            if not self.run.saved():
                self.record(save=True, draw=True)
            self.run.write_config(config)
            with progress.bar() as show:
                while not (done or stop):
                    steps_left, _ = self.header.left()
                    to_save = every - self.header.step % every if every else burst
                    burst = min(burst, to_save, steps_left or burst)
                    bursts.append((burst, self.advance(burst)))

                    pace = sum(seconds for _, seconds in bursts) / sum(steps for steps, _ in bursts)
                    burst = max(1, int(BURST_SECONDS / pace))
                    show(*self.status(pace))

                    now = self.header.seconds
                    done = self.header.finished() or bool(stop)
                    by_time = now - self.saved_at >= 60 * config.checkpoint_every_minutes
                    save = done or (self.header.step % every == 0 if every else by_time)
                    if save or now >= min(self.row_due, self.grid_due):
                        self.record(save=save, draw=done or now >= self.grid_due)
            if stop and self.header.step not in self.run.saved():  # it came while the last row was written
                self.record(save=True, draw=False, log=False)
            verb = "Stopped" if stop else "Finished"
            say(f"{verb} at step {self.header.step:,} after {clock(self.now())}; saved in {self.run.path}")
            if stop:
                say(f"Next: ganforge resume {shlex.quote(str(self.run.path))}")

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

    def record(self, *, save: bool, draw: bool, log: bool = True) -> None:
        """Write a row of metrics, then perhaps a checkpoint and a grid. Changes no training state."""
        began = self.now()
        header = self.header = replace(self.header, seconds=began)
        try:
            if log:
                row = {"step": header.step, "images": header.step * header.config.batch}
                self.run.log(row | {"seconds": round(began, 3)} | self.metrics)
                self.row_due = began + max(ROW_SECONDS, began / 1000)  # long runs write more sparsely
            if save or draw:
                generator = self.learner.generator()
                cost = self.now() - began
                if save:
                    self.save(generator)
                if draw:
                    cost += self.draw(generator)
                    self.grid_due = self.now() + max(GRID_SECONDS, cost / GRID_SHARE, began / 20)
        except OSError as error:
            raise UserError(f"cannot write to {self.run.path}: {error}. {self.kept()}") from None

    def save(self, generator: nn.Module) -> None:
        model = {MODEL + name: value.cpu().contiguous() for name, value in generator.state_dict().items()}
        tensors = self.learner.state() | model
        if not all(value.isfinite().all() for value in tensors.values()):
            raise self.diverged("weights")
        self.run.save(self.header, tensors)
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
