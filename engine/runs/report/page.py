"""`report.html`: one file with no outside references or paths, made from the run folder alone."""

import base64
import io
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from html import escape
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path, PureWindowsPath
from string import Template
from typing import Any

from PIL import Image

from ganforge.base.files import write_atomic
from ganforge.base.pixels import GAP, opaque
from ganforge.base.terminal import clock, counted
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.runs.report.charts import Series, chart
from ganforge.runs.report.contents import Contents, Line, contents, settings
from ganforge.runtime.plan import Plan

FRAMES = 24  # grids on the slider
FRAME_SIDE = 1024
# A page that says Training is taken for abandoned once it is so many seconds and steps old.
PATIENCE_SECONDS, PATIENCE_STEPS = 120, 10
# The plan quotes libraries' errors. A path in one may hold spaces, so the rest of the line goes with it.
PATH_ONWARDS = re.compile(r"(?<!\w)([A-Za-z]:|~)?[\\/]\S.*", re.DOTALL)


@lru_cache(2 * FRAMES)
def _embedded(path: Path, modified: int) -> tuple[str, tuple[int, int]]:
    """Returns a grid as a URL, and the size of its file."""
    with Image.open(path) as file:
        image, size = opaque(file), file.size
    image.thumbnail((FRAME_SIDE, FRAME_SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode(), size


def _frame(path: Path, step: int, best: int, shown: Contents, tile: tuple[int, int]) -> str:
    source, size = _embedded(path, path.stat().st_mtime_ns)
    across, down = (max((whole + GAP) // (side + GAP), 1) for whole, side in zip(size, tile, strict=True))
    labels = ""
    for kind, count in (("columns", across), ("rows", down), ("tiles", across * down)):
        if names := [escape(name) for name in islice(cycle(getattr(shown, kind)), count)]:
            labels += f'<div class="{kind}">{"".join(f"<span>{name}</span>" for name in names)}</div>'
    return (
        f'<div class="frame" data-step="{step}" style="--across: {across}; --aspect: {size[0] / size[1]:.3f}"'
        f' hidden><img src="{source}" alt="Step {step:,}{" (best)" * (step == best)}">{labels}</div>'
    )


def _frames(grids: dict[int, Path], best: int, shown: Contents, tile: tuple[int, int]) -> list[str]:
    """Returns evenly spaced grids as HTML, with the first, the newest and the best."""
    steps, frames = list(grids), []
    for step in sorted({*steps[:: -(-len(steps) // FRAMES) or 1], *steps[-1:], *grids.keys() & {best}}):
        with suppress(OSError):  # the user may tidy `samples/` at any time
            frames.append(_frame(grids[step], step, best, shown, tile))
    return frames


def _drawable(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and abs(value) < 1e100 for value in values)


def _series(rows: list[dict[str, Any]], line: Line) -> Series:
    """Rows that lack a key, or hold no finite number under it, are left out."""
    found: Iterable[list[Any]] = ([row.get(key) for key in ("step", *line.keys)] for row in rows)
    return [(step, line.value(*values)) for step, *values in filter(_drawable, found)]


def _text(value: object) -> str:
    """Returns a setting as text. Of a path, from any platform, only the last name is shown."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return escape(
        ", ".join(map(str, value)) if isinstance(value, tuple) else PureWindowsPath(str(value)).name
    )


def _settings(header: Header) -> str:
    about = {"data": header.data or "arrays", "recipe": header.recipe, "training images": f"{header.count:,}"}
    groups = settings(header.config)
    groups["Data"] = about | ({"classes learned": header.classes} if header.classes else {}) | groups["Data"]
    parts = []
    for name, group in groups.items():
        rows = "".join(f"<div><dt>{key}</dt><dd>{_text(value)}</dd></div>" for key, value in group.items())
        parts.append(f"<h3>{name}</h3><dl>{rows}</dl>")
    return "".join(parts)


def write(
    run: Run, header: Header, best: int, state: str, alert: str | None = None, pace: float | None = None
) -> None:
    """Writes the page. `state` is Training, Stopped or Finished, and `pace` the seconds that a step takes.

    Users' text is escaped here.
    """
    shown, rows, (share, seconds_left) = contents(header), run.rows(), header.progress(pace or 0)
    plan = (PATH_ONWARDS.sub("...", line) for line in Plan.from_json(header.plan or "").describe())
    seen = counted(header.step * header.config.batch, "image")
    frames = _frames(run.grids(), best, shown, header.config.size)
    charts = (
        chart(
            each.title,
            each.note,
            {line.name: _series(rows, line) for line in each.lines},
            best,
            each.from_zero,
        )
        for each in shown.charts
    )
    page = Template(files("ganforge.runs.report").joinpath("page.html").read_text("utf-8")).substitute(
        name=escape(run.path.resolve().name),
        written=round(1000 * time.time()),
        patience=round(PATIENCE_SECONDS + PATIENCE_STEPS * (pace or 0)),
        state=state,
        status=f"at step {header.step:,}, after {seen} and {clock(header.seconds)}. "
        f"The best checkpoint is step {best:,}.",
        share=f"{share:.3f}",
        pace=f"{share:.0%} done, {clock(seconds_left)} left." if state == "Training" else "",
        alert=f'<p class="alert">{escape(alert)}</p>' if alert else "",
        frames="".join(frames),
        grids=shown.about + " <b>This page shows images from the training data.</b>" * shown.private,
        newest=len(frames) - 1,
        charts="".join(charts),
        plan="".join(f"<li>{escape(line)}</li>" for line in plan),
        settings=_settings(header),
    )
    write_atomic(run.report_file, page.encode(errors="backslashreplace"))
