"""Time to quality: the default recipe against a plain DCGAN, judged as `ganforge eval` judges.

Both are whole `ganforge train` commands of one length, start-up and decoding included. They run side by side,
each on half of the cores, so that the machine's drift hits both alike; on a GPU they take turns. Every
finished run is kept under `--out`, so a second call does only what is missing.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ganforge import Model, load
from ganforge.base.pixels import sheet
from ganforge.base.terminal import say
from ganforge.config.settings import Config
from ganforge.data.loaders.dataset import Dataset
from ganforge.data.sources.cache_folder import cache_root
from ganforge.metrics import sets
from ganforge.metrics.evaluation import Judge
from ganforge.metrics.features import network
from ganforge.runs.folder import Run
from ganforge.runtime.plan import choose_device, hardware, usable_cores

RECIPES = {"plain DCGAN": str(Path(__file__).with_name("plain.toml")), "dcgan": "dcgan"}
SAVES = 14  # evenly over a run, so that the first is whole within a tenth of it
JUDGED = (0.1, 0.2, 0.5)  # the last of those within each share of the time, and then `best`
SHOWN = ("seconds", "images", "frechet", "kernel", "layout", "precision", "recall", "copies", "redrawn")

Point = dict[str, Any]  # seconds, images, an evaluation's figures, and a sheet of samples


def train(options: argparse.Namespace, seed: int, threads: int, recipe: str, folder: Path) -> None:
    """Runs the command, and notes when each checkpoint was whole."""
    if (clock := folder / "clock.json").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "size": options.size, "channels": 3, "seed": seed, "minutes": options.minutes, "threads": threads,
            "cache_dir": cache, "keep_checkpoints": 2 * SAVES,
            "checkpoint_every_minutes": options.minutes / SAVES,
        }  # fmt: skip
        command = [
            sys.executable,
            "-m",
            "ganforge",
            "train",
            options.data,
            f"--out={folder}",
            f"--recipe={recipe}",
        ]
        command += [
            f"--device={options.device}",
            *(f"--set={key}={value}" for key, value in settings.items()),
        ]
        began = time.time()
        subprocess.run(command, check=True)
    clock.write_text(json.dumps({n: file.stat().st_mtime - began for n, file in Run(folder).saved().items()}))


def curve(options: argparse.Namespace, folder: Path, real: Dataset, judge: Judge) -> list[Point]:
    run = Run(folder)
    times = {int(step): at for step, at in json.loads((folder / "clock.json").read_text()).items()}
    early = {
        max((n for n in times if times[n] <= share * 60 * options.minutes), default=0) for share in JUDGED
    }
    last, batch, points = max(times), run.load("last", None)[0].config.batch, []
    for step in [*sorted(early - {0, last}), last]:
        # A user who stops at the end gets `best`, so that is what stands for the whole time.
        model = load(folder, Model, checkpoint="best" if step == last else step, device=options.device)
        pictures = sets.of_model(model, options.count, 0, real)
        point = {
            "seconds": times[step],
            "images": step * batch,
            "sheet": sheet(pictures.read(0, min(25, options.count))),
        }
        points.append(point | asdict(judge(pictures)))
    return points


def first_as_good(rival: list[Point], ours: list[Point]) -> Point | None:
    """Returns our first judged checkpoint that reaches the rival's best. Its time is an upper bound."""
    best = min(point["frechet"] for point in rival)
    return next((point for point in ours if point["frechet"] <= best), None)


def verdict(rival: list[Point], ours: list[Point]) -> dict[str, float | None]:
    first = first_as_good(rival, ours)
    return {
        "the rival's best Frechet distance": min(point["frechet"] for point in rival),
        "seconds to reach it": first and first["seconds"],
        "times sooner": first and rival[-1]["seconds"] / first["seconds"],
        "kernel distance at the end, over the rival's": ours[-1]["kernel"] / rival[-1]["kernel"],
        "layout distance at the end, over the rival's": ours[-1]["layout"] / rival[-1]["layout"],
    }


def plot(curves: dict[str, list[list[Point]]], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (label, runs), colour in zip(curves.items(), ("#777777", "#d9480f"), strict=True):
        for points in runs:
            seconds, distances = np.array([(point["seconds"], point["frechet"]) for point in points]).T
            axes.plot(
                seconds, distances, "o-", color=colour, ms=3, label=label if points is runs[0] else None
            )
    axes.set(xscale="log", xlabel="Seconds, start-up included", ylabel="Fréchet distance", title=title)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(which="both", alpha=0.2)
    axes.legend()
    figure.savefig(file)


def compare(rival: list[Point], ours: list[Point], file: Path) -> None:
    from matplotlib.figure import Figure

    early = first_as_good(rival, ours) or ours[0]
    shown = ("A plain DCGAN", rival[-1]), ("ganforge", early), ("ganforge", ours[-1])
    figure = Figure((10.2, 3.7), dpi=100, layout="constrained")
    for axes, (name, point) in zip(figure.subplots(1, 3), shown, strict=True):
        axes.set_axis_off()
        axes.imshow(point["sheet"], interpolation="nearest")
        axes.set_title(f"{name}, {point['seconds']:,.0f} s")
    figure.savefig(file)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench/run.py --quality", description=__doc__)
    parser.add_argument("data", type=lambda name: str(Path(name).resolve()) if Path(name).exists() else name)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--in-turn", action="store_true", help="give each run the whole machine")
    parser.add_argument("--count", type=int, default=1000, help="generated images for each distance")
    parser.add_argument("--real-count", type=int, default=2000)
    parser.add_argument("--features", default="dinov2")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--out", type=Path, help="[default: a folder under reports/ for these options]")
    options = parser.parse_args(argv)
    name, device = Path(options.data).name, choose_device(options.device)
    options.device = device.type
    at_once = 1 if options.in_turn or device.type == "cuda" else min(len(RECIPES), usable_cores())
    threads = usable_cores() // at_once
    out = options.out or Path(
        f"reports/quality-{name}-{options.size}px-{options.minutes:g}min-{threads}cores"
    )
    folders = {
        seed: [out / f"{Path(recipe).stem}-{seed}" for recipe in RECIPES.values()] for seed in options.seeds
    }
    for seed in options.seeds:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(partial(train, options, seed, threads), RECIPES.values(), folders[seed]))
    with ExitStack() as stack:
        config = Config(size=(options.size, options.size))
        real = sets.opened(stack, options.data, config, (), say)
        net, pictures = (
            network(options.features, real.size, device),
            sets.of_data(real, options.real_count, "real images"),
        )
        judge = Judge(pictures, net, device, cache_root(config) / "features", say)
        curves = {
            label: [curve(options, folders[seed][place], real, judge) for seed in options.seeds]
            for place, label in enumerate(RECIPES)
        }
    print(f"{name} at {options.size} px; {net.name}; {hardware(device)}; {threads} of them a run")
    rows = [verdict(*pair) for pair in zip(*curves.values(), strict=True)]
    for place, (seed, row) in enumerate(zip(options.seeds, rows, strict=True)):
        print(f"\n{f'seed {seed}':12}" + "".join(f"{key:>11}" for key in SHOWN))
        for label, runs in curves.items():
            for point in runs[place]:
                print(f"{label:12}" + "".join(f"{point[key]:11.5g}" for key in SHOWN))
        print(
            *(f"{key}: {'never' if value is None else f'{value:,.2f}'}" for key, value in row.items()),
            sep="\n",
        )
    report = {"hardware": hardware(device), "arguments": argv, "rows": rows, "curves": curves}
    (out / "quality.json").write_text(json.dumps(report, indent=1, default=lambda _sheet: None))
    rival, ours = (runs[0] for runs in curves.values())
    compare(rival, ours, out / "samples.png")
    plot(curves, f"{name}, {options.size} px: lower is better", out / "quality.png")
