"""`report.html`: one file with no outside references, made from the run folder alone."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from PIL import Image

from ganforge.checkpoint import Header
from ganforge.files import write_atomic
from ganforge.pictures import opaque
from ganforge.progress import clock
from ganforge.report.charts import Series, chart
from ganforge.run import Run
from ganforge.runtime.plan import Plan

FRAMES = 24  # grids on the slider
FRAME_SIDE = 1024


@lru_cache(2 * FRAMES)
def _embedded(path: Path, modified: int) -> str:
    with Image.open(path) as file:
        image = opaque(file)
    image.thumbnail((FRAME_SIDE, FRAME_SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _frames(grids: dict[int, Path], best: int) -> list[str]:
    """Evenly many of the grids, with the first, the newest and the best."""
    steps, frames = list(grids), []
    shown = {*steps[:: -(-len(steps) // FRAMES) or 1], *steps[-1:], *grids.keys() & {best}}
    for step in sorted(shown):
        with suppress(OSError):  # the user may tidy `samples/` at any time
            source = _embedded(grids[step], grids[step].stat().st_mtime_ns)
            frames.append(f'<img src="{source}" alt="Step {step:,}{" (best)" * (step == best)}" hidden>')
    return frames


def _charts(rows: list[dict[str, float]], best: int, classifying: bool) -> str:
    def of(key: str, value: Callable[[dict[str, float]], float] | None = None) -> Series:
        return [(row["step"], value(row) if value else row[key]) for row in rows if key in row]

    d_score = of("d_real", lambda row: (row["d_real"] + 1 - row["d_fake"]) / 2)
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
    """`state` is Training, Stopped or Finished. Every text from the user is escaped here."""
    about = {"data": header.data or "arrays", "recipe": header.recipe, "training images": f"{header.count:,}"}
    about |= {"classes learned": ", ".join(header.classes)} if header.classes else {}
    about |= {"grids": "held-out input, target, output"} if header.config.paired else {}
    about |= {"grids": "by class: a labelled image, then guesses"} if header.config.task == "classify" else {}
    settings = about | {
        key: value for key, value in asdict(header.config).items() if value not in (None, (), "")
    }
    frames = _frames(run.grids(), best)
    page = Template(files("ganforge.report").joinpath("page.html").read_text("utf-8")).substitute(
        name=escape(run.path.resolve().name),
        status=f"{state} at step {header.step:,}, after {header.step * header.config.batch:,} images and "
        f"{clock(header.seconds)}. The best checkpoint is step {best:,}.",
        alert=f'<p class="alert">{escape(alert)}</p>' if alert else "",
        frames="".join(frames),
        newest=len(frames) - 1,
        charts=_charts(run.rows(), best, header.config.task == "classify"),
        plan="".join(f"<li>{escape(line)}</li>" for line in Plan.from_json(header.plan or "").describe()),
        settings="".join(f"<div><dt>{k}</dt><dd>{escape(_text(v))}</dd></div>" for k, v in settings.items()),
        live=str(state == "Training").lower(),
    )
    write_atomic(run.report_file, page.encode(errors="backslashreplace"))


def _text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
