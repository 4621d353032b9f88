"""`colorize` and `translate`: files and folders through a paired model, into a folder that mirrors them."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from ganforge.base import terminal
from ganforge.base.errors import UserError
from ganforge.base.files import create
from ganforge.base.limits import cpu_count
from ganforge.data.sources import inputs, printable
from ganforge.models.photos import converted, has_pages, mark_of
from ganforge.models.translator import Translator

SUFFIXES = {"png": ".png", "tiff": ".tif"}
WORKERS = 4  # at most: each holds one photo


@dataclass
class Converted:
    outputs: dict[Path, Path] = field(default_factory=dict)  # input: its output, new or already there
    finished: int = 0  # of those were already there
    skipped: dict[Path, str] = field(default_factory=dict)  # input: why


class _Names:
    """Gives an input `<stem>.png`, or the first of `<stem>-2.png`... that is free or already its output."""

    def __init__(self, wanted: Iterable[Path]) -> None:
        self.wanted, self.taken = {str(path).lower() for path in wanted}, set[str]()
        self.start: dict[Path, int] = {}  # lower numbers are all given out

    def of(self, first: Path, mark: str) -> tuple[Path, bool]:
        """And whether it is finished."""
        number = self.start.setdefault(first, 1)
        while True:
            path = first.with_stem(f"{first.stem}-{number}") if number > 1 else first
            if (key := str(path).lower()) in self.taken or (number > 1 and key in self.wanted):
                self.start[first] += number == self.start[first]
            elif not (there := os.path.lexists(path)) or mark_of(path) == mark:
                self.taken.add(key)
                return path, there
            number += 1


def _in_order(jobs: Iterable[tuple[Path, Callable[[], None]]]) -> Iterator[tuple[Path, Future[None]]]:
    """Runs a few at once, so that one photo is decoded or packed while the model has another."""
    workers, running = min(cpu_count(), WORKERS), deque[tuple[Path, Future[None]]]()
    with ThreadPoolExecutor(workers) as pool:
        for file, job in jobs:
            running.append((file, pool.submit(job)))
            if len(running) > workers:
                yield running.popleft()
        yield from running


def convert(model: Translator, paths: list[Path], out: Path, format: str) -> Converted:
    if format not in SUFFIXES:
        raise UserError(f"--format must be {' or '.join(SUFFIXES)}, not {format!r}")
    result = Converted()
    found = inputs.found(paths, result.skipped, out)
    wanted = {file: out / inside.with_name(inside.stem + SUFFIXES[format]) for file, inside in found.items()}
    names, turn, forward = _Names(wanted.values()), ThreadPoolExecutor(1), model.forward

    def alone(images: np.ndarray) -> np.ndarray:
        """It uses every core and most of the memory, and each caller would start threads of its own."""
        return turn.submit(forward, images).result()

    model = replace(model, forward=alone)

    def write(raw: bytes, path: Path, mark: str) -> None:
        data, halved = converted(model, raw, format == "tiff", mark)
        create(path, data)
        if halved:
            terminal.say(printable(f"{path} is made of the {model.fitting['input_half']} half of a pair"))
        if has_pages(raw):
            terminal.say(printable(f"Warning: {path} is only the first page or frame of its input"))

    def jobs() -> Iterator[tuple[Path, Callable[[], None]]]:
        for file, first in wanted.items():
            try:
                raw = inputs.read(file)
            except UserError as error:
                result.skipped[file] = str(error)
                continue
            about = f"{model.identity} {model.fitting['white_level']} {hashlib.sha256(raw).hexdigest()}"
            mark = hashlib.sha256(about.encode()).hexdigest()[:32]
            result.outputs[file], finished = names.of(first, mark)
            result.finished += finished
            if not finished:
                if result.outputs[file] != first:
                    terminal.say(
                        printable(f"{first} is taken, so {file} becomes {result.outputs[file].name}")
                    )
                yield file, partial(write, raw, result.outputs[file], mark)

    with turn, terminal.bar() as show:
        for done, (file, job) in enumerate(_in_order(jobs()), 1):
            try:
                job.result()
            except UserError as error:
                result.skipped[file] = str(error)
                del result.outputs[file]
            count = done + result.finished
            show(count / len(wanted), f"{count:,} of {len(wanted):,} images")
    inputs.report(paths, len(result.outputs), result.skipped)
    return result
