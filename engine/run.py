"""The run folder: `config.toml`, `metrics.jsonl`, `samples/` and `checkpoints/`."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ganforge import checkpoint
from ganforge.checkpoint import Header
from ganforge.config import Config
from ganforge.errors import UserError
from ganforge.files import write_atomic

if TYPE_CHECKING:
    from torch import Tensor


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.toml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.samples = self.path / "samples"
        self.checkpoints = self.path / "checkpoints"
        self._lock_file = self.path / ".lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. Readers need no lock, because every file appears whole."""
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
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with self.locked():
                try:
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
        """Hidden files do not count, nor does what a kill during the very first save leaves."""
        return any(entry != self.checkpoints or any(entry.glob("[!.]*")) for entry in self.path.glob("[!.]*"))

    def saved(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        names = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in self.checkpoints.glob("*"))
        return dict(sorted((int(name[1]), self.checkpoints / name[0]) for name in names if name))

    def choose(self, which: str | int = "last") -> Path:
        """No score ranks checkpoints, so `best` is the last."""
        saved = self.saved()
        if not saved:
            fault = "holds no checkpoint" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} {fault}; expected a run folder made by `ganforge train`")
        step = str(max(saved) if which in ("best", "last") else which)
        if not step.isdecimal() or int(step) not in saved:
            steps = ", ".join(map(str, saved))
            raise UserError(f"{self.path} has no checkpoint {which}; choose best, last or one of: {steps}")
        return saved[int(step)]

    def load(self, which: str | int = "last", prefix: str = "") -> "tuple[Header, dict[str, Tensor]]":
        while True:
            path = self.choose(which)
            try:
                return checkpoint.read(path, prefix)
            except (OSError, RuntimeError):
                if self.choose(which) == path:  # otherwise training has just replaced it
                    raise

    def save(self, header: Header, tensors: "dict[str, Tensor]") -> None:
        """Older checkpoints go only once the new one is safe on disk."""
        self.checkpoints.mkdir(exist_ok=True)
        checkpoint.write(self.checkpoints / f"step-{header.step:08d}.safetensors", header, tensors)
        for path in list(self.saved().values())[: -header.config.keep_checkpoints]:
            with suppress(PermissionError):  # open in a reader on Windows; the next save removes it
                path.unlink()

    def write_config(self, config: Config) -> None:
        write_atomic(self.config_file, config.to_toml().encode())

    def log(self, row: dict[str, float]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def write_grid(self, step: int, png: bytes) -> None:
        self.samples.mkdir(exist_ok=True)
        write_atomic(self.samples / f"step-{step:08d}.png", png)

    def rewind(self, step: int) -> None:
        """Drop the rows that a killed run wrote after its checkpoint at `step`, and its partial files."""

        def stays(line: bytes) -> bool:
            with suppress(ValueError, KeyError, TypeError):
                return line.endswith(b"\n") and json.loads(line)["step"] <= step
            return False

        if self.metrics_file.exists():
            lines = self.metrics_file.read_bytes().splitlines(keepends=True)
            write_atomic(self.metrics_file, b"".join(line for line in lines if stays(line)))
        for partial in itertools.chain(self.checkpoints.glob(".*.partial"), self.samples.glob(".*.partial")):
            partial.unlink()
