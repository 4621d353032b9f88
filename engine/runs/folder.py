"""The run folder: `config.toml`, `metrics.jsonl`, `report.html`, `samples/` and `checkpoints/`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from ganforge.base.errors import UserError
from ganforge.base.files import expanded, refuse_unwritable, write_atomic
from ganforge.config.settings import Config
from ganforge.runs import checkpoint
from ganforge.runs.checkpoint import Header

if TYPE_CHECKING:
    from torch import Tensor


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = expanded(path)
        self.config_file = self.path / "config.toml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.report_file = self.path / "report.html"
        self.samples = self.path / "samples"
        self.checkpoints = self.path / "checkpoints"
        self._lock_file = self.path / ".lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Admits one writer at a time. Readers need no lock, because every file appears whole."""
        try:
            held = FileLock(self._lock_file).acquire(timeout=0)
        except Timeout:
            raise UserError(f"another process is training {self.path}; stop it, or use another run") from None
        with held:
            yield

    @contextmanager
    def created(self) -> Iterator[None]:
        """Claim a new or empty folder, and leave none behind if training never starts."""
        if self.saved():
            raise UserError(f"{self.path} already holds a run; `ganforge resume` it, or choose another --out")
        if self.path.is_file() or self._in_use():
            raise UserError(f"{self.path} exists and is not an empty folder; choose another --out")
        refuse_unwritable(self.path)
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with self.locked():
                try:
                    self._sweep()
                    yield
                finally:
                    with suppress(OSError):
                        if not self._in_use():
                            self._lock_file.unlink()
        finally:
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()

    def _in_use(self) -> bool:
        """Returns whether the folder holds more than hidden files and what a killed first save leaves."""
        return any(entry != self.checkpoints or any(entry.glob("[!.]*")) for entry in self.path.glob("[!.]*"))

    def saved(self) -> dict[int, Path]:
        """Returns the checkpoints by step, oldest first."""
        return _by_step(self.checkpoints, "safetensors")

    def kept(self) -> str:
        """Returns a sentence on what is left, for the message of a training that has failed."""
        saved = self.saved()
        return f"The checkpoint of step {max(saved):,} is kept." if saved else "Nothing was saved."

    def grids(self) -> dict[int, Path]:
        return _by_step(self.samples, "png")

    def step_of(self, which: str | int) -> int:
        """Returns the step of a checkpoint. `which` is best, last or a step."""
        saved = self.saved()
        if not saved:
            fault = "holds no checkpoint" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} {fault}; expected a run folder made by `ganforge train`")
        if which == "best":
            return self._retried(self._best)
        step = str(max(saved) if which == "last" else which)
        if not step.isdecimal() or int(step) not in saved:
            steps = ", ".join(map(str, saved))
            raise UserError(f"{self.path} has no checkpoint {which}; choose best, last or one of: {steps}")
        return int(step)

    def _best(self) -> int:
        saved = self.saved()
        return next((s for s in reversed(saved) if checkpoint.read(saved[s], None)[0].best), max(saved))

    def load(self, which: str | int = "last", prefix: str | None = "") -> "tuple[Header, dict[str, Tensor]]":
        return self._retried(lambda: checkpoint.read(self._file(self.step_of(which)), prefix))

    def _retried[T](self, read: Callable[[], T]) -> T:
        while True:
            before = self.saved()
            try:
                return read()
            except (OSError, RuntimeError):
                if self.saved() == before:  # otherwise training has just replaced the file
                    raise

    def _file(self, step: int) -> Path:
        return self.saved().get(step, self.checkpoints / f"step-{step:08d}.safetensors")

    def save(self, header: Header, tensors: "dict[str, Tensor]") -> None:
        self.checkpoints.mkdir(exist_ok=True)
        checkpoint.write(self._file(header.step), header, tensors)

    def remove(self, steps: Iterable[int]) -> None:
        for step in steps:
            with suppress(PermissionError):  # open in a reader on Windows; the next save removes it
                self._file(step).unlink()

    def write_config(self, config: Config) -> None:
        write_atomic(self.config_file, config.to_toml().encode(errors="surrogateescape"))

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def write_grid(self, step: int, png: bytes) -> None:
        self.samples.mkdir(exist_ok=True)
        write_atomic(self.samples / f"step-{step:08d}.png", png)

    def rows(self) -> list[dict[str, float]]:
        """Returns the rows of `metrics.jsonl` that were written whole."""
        rows = []
        with suppress(FileNotFoundError):
            for line in self.metrics_file.read_bytes().splitlines(keepends=True):
                with suppress(ValueError, KeyError, TypeError):
                    rows += [row] if (row := json.loads(line))["step"] >= 0 and line.endswith(b"\n") else []
        return rows

    def rewind(self, step: int) -> None:
        """Drop what a killed run wrote after its checkpoint at `step`, and its partial files."""
        if self.metrics_file.exists():
            kept = (json.dumps(row) + "\n" for row in self.rows() if row["step"] <= step)
            write_atomic(self.metrics_file, "".join(kept).encode())
        for drawn, path in self.grids().items():
            if drawn > step:
                path.unlink()
        self._sweep()

    def _sweep(self) -> None:
        """Remove the checkpoints and sheets that a killed run was in the middle of writing."""
        for path in self.path.glob("*/.step-*.partial"):
            path.unlink()


def _by_step(folder: Path, suffix: str) -> dict[int, Path]:
    names = (re.fullmatch(rf"step-(\d+)\.{suffix}", path.name) for path in folder.glob("*"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))
