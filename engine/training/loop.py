"""The training loop: run steps, and between them watch the losses, log, score and save."""

import math
import shlex
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from ganforge.base import signals, terminal
from ganforge.base.errors import UserError
from ganforge.base.terminal import clock, say
from ganforge.base.torchrun import torchrun_place
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.training.recorder import Diverged, Recorder
from ganforge.training.stepper import Stepper

BURST_SECONDS = 0.25  # of steps queued between two waits for the device
ROW_SECONDS = 1
# Each happens at most this often, and as much more rarely as keeps it within its share of the time.
REVIEW_SECONDS, REVIEW_SHARE = 10, 0.03
PAGE_SECONDS, PAGE_SHARE = 10, 0.005
LATEST_PAGE = 60  # seconds, or an open report would take the trainer for dead
REVIEW_GROWTH = 0.05  # of the run so far: a long run changes slowly, and would fill `samples/`


class Loop:
    def __init__(self, run: Run, header: Header, stepper: Stepper, start_time: float) -> None:
        """`start_time` is the `time.monotonic()` at which the run would have begun, had it never stopped."""
        self.run, self.header, self.stepper, self.start_time = run, header, stepper, start_time
        self.metrics: dict[str, float] = {}
        self.row_due = self.page_due = 0.0
        self.saved_at = self.now()

    def now(self) -> float:
        return time.monotonic() - self.start_time

    def train(self, inherited: bool) -> None:
        """Trains to the end of the budget or to a stop signal, and saves."""
        recorder = Recorder(self.run, self.stepper, self.header, self.now)
        with signals.deferred() as stop, closing(recorder):
            try:
                try:
                    recorder.begin(self.header, inherited)
                    say(f"Watch it in {self.run.report_file}")
                    with terminal.bar() as show:
                        self.loop(recorder, stop, show)
                except Diverged as what:
                    cure = "Train again with a lower lr_g and lr_d, or resume with --set precision=fp32."
                    fault = (
                        f"the {what} are not finite at step {self.header.step:,}. {self.run.kept()} {cure}"
                    )
                    recorder.page(self.header, "Stopped", f"Training diverged: {fault}")
                    raise UserError(f"training diverged: {fault}") from None
                verb = "Stopped" if stop else "Finished"
                recorder.page(self.header, verb)
                self.stepper.ranks.barrier()  # the others may go
            except OSError as error:
                raise UserError(f"training in {self.run.path} stopped: {error}. {self.run.kept()}") from None
            step, best = self.header.step, recorder.best
            say(f"{verb} at step {step:,} after {clock(self.now())}; the best is step {best:,}")
            say(f"Saved in {self.run.path}; see {self.run.report_file}")
            if stop:
                size = self.stepper.ranks.size
                flag = f" --gpus {size}" if size > 1 and not torchrun_place() else ""
                say(f"Next: ganforge resume {shlex.quote(str(self.run.path))}{flag}")

    def loop(self, recorder: Recorder, stop: list[int], show: Callable[[float, str], None]) -> None:
        """Runs bursts of steps. After each it logs, draws, scores and saves, as each of those falls due."""
        config = self.header.config
        every, grids = config.checkpoint_every_steps, config.grid_every_steps
        bursts: deque[tuple[int, float]] = deque(maxlen=20)  # the steps and seconds of the latest
        burst, done = 1, self.header.finished()
        review_due = self.now() + max(REVIEW_SECONDS, recorder.cost / REVIEW_SHARE)
        if done:
            self.dismiss(stop)
        while not done:
            steps_left, _ = self.header.left()
            stops = (period - self.header.step % period for period in (every, grids) if period)
            burst = min(burst, steps_left or burst, *stops)
            bursts.append((burst, self.advance(burst, stop)))
            pace = sum(seconds for _, seconds in bursts) / sum(steps for steps, _ in bursts)
            burst = max(1, int(BURST_SECONDS / pace))
            show(*self.status(pace))

            step, now = self.header.step, self.header.seconds
            done = self.header.finished() or bool(stop)
            due = step % every == 0 if every else now - self.saved_at >= 60 * config.checkpoint_every_minutes
            if done or due or now >= review_due:
                hashes = self.dismiss(stop) if done else {}
                recorder.review(self.header, self.metrics | hashes, save=done or due, last=done)
                self.saved_at = self.now() if due else self.saved_at
                review_due = self.now() + max(
                    REVIEW_SECONDS, recorder.cost / REVIEW_SHARE, now * REVIEW_GROWTH
                )
            else:
                if grids and step % grids == 0:
                    recorder.draw(self.header)
                if now >= self.row_due:
                    recorder.log(self.header, self.metrics)
                    self.row_due = now + max(ROW_SECONDS, now / 1000)  # long runs write more sparsely
            if not done and (began := self.now()) >= self.page_due:
                recorder.page(self.header, "Training", pace=pace)
                self.page_due = self.now() + min(
                    max(PAGE_SECONDS, (self.now() - began) / PAGE_SHARE), LATEST_PAGE
                )

    def advance(self, steps: int, stop: list[int]) -> float:
        """Runs `steps` steps, waits for them once, and returns the seconds that they took."""
        began = time.perf_counter()
        self.metrics = self.stepper.run(self.stepper.ranks.agree_on_steps(steps, stop))
        seconds = time.perf_counter() - began
        self.header = replace(self.header, step=self.stepper.steps, seconds=self.now())
        if not all(map(math.isfinite, self.metrics.values())):
            raise Diverged("losses")
        self.metrics["images_per_second"] = round(steps * self.header.config.batch / seconds, 1)
        return seconds

    def dismiss(self, stop: list[int]) -> dict[str, Any]:
        """Tells the other ranks that no step follows. Returns what that adds to the last row."""
        ranks = self.stepper.ranks
        ranks.agree_on_steps(0, stop)
        return {"weight_hashes": self.stepper.weight_hashes()} if ranks.joined else {}

    def status(self, pace: float) -> tuple[float, str]:
        """Returns the share of the budget that is spent, and the progress bar's text."""
        header, metrics = self.header, self.metrics
        share, seconds_left = header.progress(pace)
        return share, (
            f"step {header.step:,}  {header.config.batch / pace:,.0f} images/s  "
            f"{clock(seconds_left)} left  "
            f"D {metrics['loss_d']:.2f}  G {metrics['loss_g']:.2f}"
        )
