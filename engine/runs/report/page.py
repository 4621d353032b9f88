"""`report.html`: one file with no outside references or paths, made from the run folder alone."""

import base64
import io
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from html import escape
from importlib.resources import files
from pathlib import Path, PureWindowsPath
from string import Template
from typing import Any

from PIL import Image

from ganforge.base.files import write_atomic
from ganforge.base.pixels import opaque
from ganforge.base.terminal import clock, counted
from ganforge.config.settings import Config
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run
from ganforge.runs.report.charts import Series, chart
from ganforge.runtime.plan import Plan

FRAMES = 24  # grids on the slider
FRAME_SIDE = 1024
# The plan quotes libraries' errors. A path in one may hold spaces, so the rest of the line goes with it.
PATH_ONWARDS = re.compile(r"(?<!\w)([A-Za-z]:|~)?[\\/]\S.*", re.DOTALL)


@lru_cache(2 * FRAMES)
def _embedded(path: Path, modified: int) -> str:
    with Image.open(path) as file:
        image = opaque(file)
    image.thumbnail((FRAME_SIDE, FRAME_SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _frames(grids: dict[int, Path], best: int) -> list[str]:
    """Returns evenly spaced grids as HTML, with the first, the newest and the best."""
    steps, frames = list(grids), []
    shown = {*steps[:: -(-len(steps) // FRAMES) or 1], *steps[-1:], *grids.keys() & {best}}
    for step in sorted(shown):
        with suppress(OSError):  # the user may tidy `samples/` at any time
            source = _embedded(grids[step], grids[step].stat().st_mtime_ns)
            frames.append(f'<img src="{source}" alt="Step {step:,}{" (best)" * (step == best)}" hidden>')
    return frames


def _drawable(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and abs(value) < 1e100 for value in values)


def _charts(rows: list[dict[str, Any]], best: int, classifying: bool) -> str:
    def of(*keys: str, value: Callable[..., float] = float) -> Series:
        """Rows that lack a key, or hold no finite number under it, are left out."""
        found: Iterable[list[Any]] = ([row.get(key) for key in ("step", *keys)] for row in rows)
        return [(step, value(*values)) for step, *values in filter(_drawable, found)]

    d_score = of("d_real", "d_fake", value=lambda real, fake: (real + 1 - fake) / 2)
    quality = "Distance from the data: lower is better. Variety: 1 is the data's, and near 0 is collapse."
    if classifying:
        quality = "Distance is the error on labelled images. Variety is the share of the classes in use."
    return "".join([
        chart("Quality", quality, {key: of(key) for key in ("distance", "variety")}, best, not classifying),
        chart("PSNR", "On held-out images, in dB: higher is better.", {"PSNR": of("psnr")}, best),
        chart("Losses", "Along the bottom are steps; the dashed line is the best checkpoint.",
              {"G": of("loss_g"), "D": of("loss_d")}, best),
        chart("Scores", "G: how real D finds its images. D: how often it is right. 0.5 is a balance.",
              {"G": of("d_fake"), "D": d_score}, best),
        chart("Speed", "While stepping.", {"images/s": of("images_per_second")}, best),
    ])  # fmt: skip


def write(run: Run, header: Header, best: int, state: str, alert: str | None = None) -> None:
    """Writes the page. `state` is Training, Stopped or Finished. Users' text is escaped here."""
    about = {"data": header.data or "arrays", "recipe": header.recipe, "training images": f"{header.count:,}"}
    facts = about | {"classes learned": header.classes} | asdict(header.config)
    settings = {key: value for key, value in facts.items() if value not in (None, (), "")}
    plan = (PATH_ONWARDS.sub("...", line) for line in Plan.from_json(header.plan or "").describe())
    seen = counted(header.step * header.config.batch, "image")
    frames = _frames(run.grids(), best)
    page = Template(files("ganforge.runs.report").joinpath("page.html").read_text("utf-8")).substitute(
        name=escape(run.path.resolve().name),
        status=f"{state} at step {header.step:,}, after {seen} and {clock(header.seconds)}. "
        f"The best checkpoint is step {best:,}.",
        alert=f'<p class="alert">{escape(alert)}</p>' if alert else "",
        frames="".join(frames),
        grids=_about_grids(header.config),
        newest=len(frames) - 1,
        charts=_charts(run.rows(), best, header.config.task_spec.model == "classifier"),
        plan="".join(f"<li>{escape(line)}</li>" for line in plan),
        settings="".join(f"<div><dt>{k}</dt><dd>{escape(_text(v))}</dd></div>" for k, v in settings.items()),
        live=str(state == "Training").lower(),
    )
    write_atomic(run.report_file, page.encode(errors="backslashreplace"))


def _text(value: object) -> str:
    """Returns a setting as text. Of a path, from any platform, only the last name is shown."""
    return ", ".join(map(str, value)) if isinstance(value, tuple) else PureWindowsPath(str(value)).name


def _about_grids(config: Config) -> str:
    if config.task_spec.model == "generator":
        return "The first images of seed 0."
    layout = "held-out input, target, output" if config.paired else "by class, a labelled image, then guesses"
    if config.reads == "defects":
        layout = "a real defect, then three that were painted in its place"
    return f"<b>This page shows images from the training data</b>: {layout}."
