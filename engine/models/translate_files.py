"""`colorize` and `translate`: files and folders through a paired model, into a folder that mirrors them."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ganforge.base.errors import UserError
from ganforge.base.files import create, numbered
from ganforge.base.limits import cpu_count
from ganforge.base.pool import ordered_map
from ganforge.base.terminal import bar, printable, say
from ganforge.data.sources import inputs
from ganforge.models.photos import has_pages, mark_of, translate_file
from ganforge.models.translator import Translator

SUFFIXES = {"png": ".png", "tiff": ".tif"}
MAX_WORKERS = 4  # each holds one photo


@dataclass
class Converted:
    outputs: dict[Path, Path] = field(default_factory=dict)  # input: its output, new or already there
    finished: int = 0  # how many of those were already there
    skipped: dict[Path, str] = field(default_factory=dict)  # input: why


class _OutputNames:
    """Gives an input `<stem>.png`, or the first of `<stem>-2.png`... that is free or already its output."""

    def __init__(self, wanted: Iterable[Path]) -> None:
        self.wanted = {str(path).lower() for path in wanted}
        self.taken: set[str] = set()
        self.start: dict[Path, int] = {}  # lower numbers are all given out

    def claim(self, first: Path, mark: str) -> tuple[Path, bool]:
        """Return the output of the input with this mark, and whether that is already written."""
        number = self.start.setdefault(first, 1)
        while True:
            path = numbered(first.parent, first.stem, first.suffix, number)
            if (key := str(path).lower()) in self.taken or (number > 1 and key in self.wanted):
                if number == self.start[first]:
                    self.start[first] += 1
            elif not (exists := os.path.lexists(path)) or mark_of(path) == mark:
                self.taken.add(key)
                return path, exists
            number += 1


class _Job(NamedTuple):
    file: Path
    raw: bytes
    output: Path
    mark: str  # a hash of the model and the input, by which a later call knows its own output


def _jobs(model: Translator, wanted: dict[Path, Path], result: Converted) -> Iterator[_Job]:
    """Read each input and name its output in `result`, and yield those that are not yet written."""
    names = _OutputNames(wanted.values())
    for file, first in wanted.items():
        try:
            raw = inputs.read(file)
        except UserError as error:
            result.skipped[file] = str(error)
            continue
        about = f"{model.identity} {model.fitting['white_level']} {hashlib.sha256(raw).hexdigest()}"
        mark = hashlib.sha256(about.encode()).hexdigest()[:32]
        output, finished = names.claim(first, mark)
        result.outputs[file] = output
        if finished:
            result.finished += 1
            continue
        if output != first:
            say(printable(f"{first} is taken, so {file} becomes {output.name}"))
        yield _Job(file, raw, output, mark)


def convert(model: Translator, paths: list[Path], out: Path, format: str) -> Converted:
    """Write the model's output for each image in `paths`. Some are decoded or encoded as it runs another."""
    if format not in SUFFIXES:
        raise UserError(f"--format must be {' or '.join(SUFFIXES)}, not {format!r}")
    result = Converted()
    found = inputs.found(paths, result.skipped, out)
    wanted = {file: out / inside.with_name(inside.stem + SUFFIXES[format]) for file, inside in found.items()}
    # One thread runs the network: it takes every core and most of the memory.
    network = ThreadPoolExecutor(1)
    shared = replace(model, forward=lambda images: network.submit(model.forward, images).result())

    def write(job: _Job) -> None:
        try:
            data, halved = translate_file(shared, job.raw, format == "tiff", job.mark)
            create(job.output, data)
        except UserError as error:
            result.skipped[job.file] = str(error)
            del result.outputs[job.file]
            return
        if halved:
            say(printable(f"{job.output} is made of the {model.fitting['input_half']} half of a pair"))
        if has_pages(job.raw):
            say(printable(f"Warning: {job.output} is only the first page or frame of its input"))

    workers = min(cpu_count(), MAX_WORKERS)
    with network, bar() as show, ordered_map(write, _jobs(model, wanted, result), workers) as written:
        for done, _ in enumerate(written, 1):
            count = done + result.finished
            show(count / len(wanted), f"{count:,} of {len(wanted):,} images")
    inputs.report(paths, len(result.outputs), result.skipped)
    return result
