"""What a run leaves behind as it trains: rows, scores, grids, checkpoints and the report.

None of it changes training state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from ganforge.base.pixels import png, sheet
from ganforge.base.terminal import say
from ganforge.metrics import ranking
from ganforge.metrics.class_monitor import ClassMonitor
from ganforge.metrics.monitor import MOST, PIXELS, Monitor
from ganforge.metrics.pair_monitor import PairMonitor
from ganforge.models.generator import GRID_PIXELS, Model
from ganforge.runs.checkpoint import GENERATOR, MODEL, Header
from ganforge.runs.folder import Run
from ganforge.runs.report import page
from ganforge.runs.report.board import Board
from ganforge.tasks.classify import Classify
from ganforge.tasks.shipping import Trained, as_model, restore
from ganforge.training.stepper import Stepper, copied

GRID_GROWTH = 1.03  # of the step, from one grid to the next, or a long run would fill the disk with them


class Diverged(Exception):
    """Names what is no longer finite."""


class Recorder:
    def __init__(
        self,
        run: Run,
        stepper: Stepper,
        header: Header,
        now: Callable[[], float],
        held: Sequence[np.ndarray] = (),
    ) -> None:
        self.held, self.mean = held, header.mean
        self.run, self.stepper, self.now, self.count = run, stepper, now, header.count
        self.best = run.step_of("best") if run.saved() else 0
        # Without the best's file, the next checkpoint takes its place.
        self.has_best = bool(run.saved()) and run.load(self.best, None)[0].best
        self.lowest = header.lowest if self.has_best else None
        self.interim: set[int] = set()  # checkpoints that were written only for being the best
        self.drawn = max(run.grids(), default=0)  # the step of the latest grid
        self.alert: str | None = None
        self.cost = 0.0  # seconds, of the latest review
        self.board: Board | None = None

    @cached_property
    def monitor(self) -> Any:
        """The one that takes this task's kind of model."""
        stepper, config = self.stepper, self.stepper.config
        if self.held:
            return PairMonitor(np.stack(self.held), config.channels, self.mean, stepper.device)
        if isinstance(task := stepper.task, Classify):
            pile = task.first(min(self.count, MOST, max(64, PIXELS // math.prod(config.size))))
            return ClassMonitor(task.examples, task.known, pile)
        count = None if config.fit == "patch" else self.count
        return Monitor(stepper.batches, count, list(stepper.counts), config.flip)

    def begin(self, header: Header) -> None:
        """The checkpoint comes first, so that a killed run's folder either resumes or counts as empty."""
        began = self.now()
        if not self.run.saved():
            net = self.stepper.model()
            self._save(header, net, best=True)
            self.draw(header, as_model(net, header, self.stepper.device))
        elif self.best and self.has_best and self.lowest is None:  # it has no score on this data yet
            best = restore(self.run, self.best, self.stepper.own.generator if self.stepper.own else False)
            self.lowest = self.monitor(as_model(*best, self.stepper.device)).distance
        self.cost = self.now() - began
        self.run.write_config(header.config)
        self.board = Board(self.run.path / "tensorboard", header.step) if header.config.tensorboard else None
        if not self.run.rows():
            self.log(header, {})

    def log(self, header: Header, values: dict[str, Any]) -> None:
        row = {
            "step": header.step,
            "images": header.step * header.config.batch,
            "seconds": round(self.now(), 3),
        }
        self.run.log(row | values)
        if self.board:
            self.board.log(row | values)

    def review(self, header: Header, values: dict[str, Any], save: bool, last: bool = False) -> None:
        """Score and draw the model. It is saved if asked, or if it is the best and checkpoints go by time."""
        monitor, began = self.monitor, self.now()
        model = as_model(net := self.stepper.model(), header, self.stepper.device)
        score = monitor(model)
        self.log(header, values | score._asdict())  # first, so that no checkpoint lacks its row
        best = ranking.is_best(score, self.lowest)
        if save or (best and not header.config.checkpoint_every_steps):
            self.lowest = score.distance if self.lowest is None else min(self.lowest, score.distance)
            self._save(header, net, best, interim=not save)
        every = header.config.grid_every_steps
        if last or header.step >= GRID_GROWTH * self.drawn or (every and header.step % every == 0):
            self.draw(header, model)
        known, self.alert = self.alert, ranking.collapse(score, self.lowest, self.best, header.finished())
        if self.alert and (not known or header.finished()):
            say(f"Warning: {self.alert}")
        self.cost = self.now() - began

    def _save(self, header: Header, net: nn.Module, best: bool, interim: bool = False) -> None:
        nets, tensors = {MODEL: net}, self.stepper.state()
        nets |= {GENERATOR: self.stepper.task.generator()} if header.config.task == "classify" else {}
        for prefix, each in nets.items():
            tensors |= {prefix + name: copied(value) for name, value in each.state_dict().items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise Diverged("weights")
        self.run.save(replace(header, seconds=self.now(), best=best, lowest=self.lowest), tensors)
        self.best = header.step if best else self.best
        self.interim |= {header.step} if interim else set()
        saved = self.run.saved()
        scheduled = [step for step in saved if step not in self.interim]
        newest = scheduled[-header.config.keep_checkpoints :]
        self.run.remove(saved.keys() - {self.best, *header.kept, *newest})

    def draw(self, header: Header, model: Trained | None = None) -> None:
        """The first images of seed 0, or what the monitor shows of a model that takes images."""
        model = model or as_model(self.stepper.model(), header, self.stepper.device)
        count = header.config.grid or min(8, max(2, 1024 // max(model.size))) ** 2
        count = min(count, max(1, GRID_PIXELS // math.prod(model.size)))
        grid = sheet(model.sample(count)) if isinstance(model, Model) else self.monitor.grid(model, count)
        self.run.write_grid(model.step, png(grid))
        self.drawn = model.step
        if self.board:
            self.board.draw(model.step, grid)

    def page(self, header: Header, state: str, alert: str | None = None) -> None:
        if self.run.saved():
            page.write(self.run, header, self.best, state, alert or self.alert)

    def close(self) -> None:
        if self.board:
            self.board.close()
