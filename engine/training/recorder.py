"""What a run leaves behind as it trains: rows, scores, grids, checkpoints and the report.

None of it changes training state.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from ganforge.base.pixels import png
from ganforge.base.terminal import say
from ganforge.metrics import ranking
from ganforge.models.generator import GRID_PIXELS
from ganforge.models.info import AnyModel
from ganforge.runs.checkpoint import MODEL, Header
from ganforge.runs.folder import Run
from ganforge.runs.report import page
from ganforge.runs.report.board import Board
from ganforge.tasks.shipping import as_model
from ganforge.training.stepper import Stepper, copied

GRID_GROWTH = 1.03  # of the step, from one grid to the next, or a long run would fill the disk with them


class Diverged(Exception):
    """Names what is no longer finite."""


class Recorder:
    def __init__(self, run: Run, stepper: Stepper, header: Header, now: Callable[[], float]) -> None:
        self.run, self.stepper, self.now = run, stepper, now
        self._first_header = header
        self.best = run.step_of("best") if run.saved() else 0
        # Without the best's file, the next checkpoint takes its place.
        self.has_best = bool(run.saved()) and run.load(self.best, None)[0].best
        self.lowest = header.lowest if self.has_best else None
        rows = run.rows() if self.has_best else []
        redrawn = [row["redrawn"] for row in rows if row.get("step") == self.best and "redrawn" in row]
        self.best_redrawn: float = redrawn[-1] if redrawn else 1.0  # step 0 has no score, and is no refuge
        self.interim: set[int] = set()  # checkpoints that were written only for being the best
        self.drawn = max(run.grids(), default=0)  # the step of the latest grid
        self.extra_grid = -1  # that of the latest which was drawn only for being the best
        self.alert: str | None = None
        self.cost = 0.0  # seconds, of the latest review
        self.board: Board | None = None

    @cached_property
    def monitor(self) -> Any:
        return self.stepper.task.monitor(self._first_header)

    def begin(self, header: Header, inherited: bool) -> None:
        """Saves a checkpoint first, so that a killed run's folder resumes or counts as empty.

        Weights that are `inherited` from another run are scored, so that a collapse cannot replace them.
        """
        monitor, began = self.monitor, self.now()  # making it is no part of a review's cost
        if not self.run.saved():
            model = as_model(net := self.stepper.model(), header, self.stepper.device)
            self.lowest = monitor(model).distance if inherited else None
            self._save(header, net, best=True)
            self.draw(header, model)
        elif self.best and self.has_best and self.lowest is None:  # it has no score on this data yet
            net = self.stepper.model()
            net.load_state_dict(self.run.load(self.best, MODEL)[1])
            self.lowest = monitor(as_model(net, header, self.stepper.device)).distance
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
        """Scores and draws the model, and saves it if asked or, when checkpoints go by time, if best."""
        monitor, began = self.monitor, self.now()
        model = as_model(net := self.stepper.model(), header, self.stepper.device)
        score = monitor(model)
        self.log(header, values | score._asdict())  # first, so that no checkpoint lacks its row
        best = ranking.is_best(score, self.lowest, self.best_redrawn)
        if save or (best and not header.config.checkpoint_every_steps):
            self.lowest = score.distance if self.lowest is None else min(self.lowest, score.distance)
            self._save(header, net, best, interim=not save)
            self.best_redrawn = score._asdict().get("redrawn", 1.0) if best else self.best_redrawn
        every = header.config.grid_every_steps
        if last or header.step >= GRID_GROWTH * self.drawn or (every and header.step % every == 0):
            self.draw(header, model)
        elif self.best == header.step:  # the report always shows it, but only the latest such grid stays
            due, passed = self.drawn, self.run.grids().get(self.extra_grid)
            self.draw(header, model)
            self.drawn, self.extra_grid = due, header.step
            if passed:
                passed.unlink(missing_ok=True)
        known = self.alert
        self.alert = ranking.collapse(score, self.lowest, self.best, header.finished(), self.best_redrawn)
        if self.alert and (not known or header.finished()):
            say(f"Warning: {self.alert}")
        self.cost = self.now() - began

    def _save(self, header: Header, net: nn.Module, best: bool, interim: bool = False) -> None:
        tensors = self.stepper.state()
        for prefix, each in self.stepper.task.stored_networks(net).items():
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

    def draw(self, header: Header, model: AnyModel | None = None) -> None:
        """Writes the grid that the task's monitor shows of the model."""
        model = model or as_model(self.stepper.model(), header, self.stepper.device)
        count = header.config.grid or min(8, max(2, 1024 // max(model.size))) ** 2
        count = min(count, max(1, GRID_PIXELS // math.prod(model.size)))
        grid = self.monitor.grid(model, count)
        self.run.write_grid(model.step, png(grid))
        self.drawn = model.step
        if self.board:
            self.board.draw(model.step, grid)

    def page(self, header: Header, state: str, alert: str | None = None, pace: float | None = None) -> None:
        if self.run.saved():
            page.write(self.run, header, self.best, state, alert or self.alert, pace)

    def close(self) -> None:
        if self.board:
            self.board.close()
