"""Time to quality: the default recipe against the stock eager DCGAN, judged as `ganforge eval` judges.

The stock run sets the time. Ours is a whole `ganforge train` command of that length, decoding included.
Every finished part is kept under `--out`, so a second call does only what is missing.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from bench.speed.stock import plain_layers
from ganforge import Model, load
from ganforge.base.pixels import sheet
from ganforge.base.terminal import say
from ganforge.config.settings import Config
from ganforge.data.loaders.dataset import Dataset, open_dataset
from ganforge.data.sources.cache_folder import cache_root
from ganforge.metrics import sets
from ganforge.metrics.evaluation import MOST, Judge, Pictures
from ganforge.metrics.features import network
from ganforge.nets.families import generator
from ganforge.runs.folder import Run
from ganforge.runtime.plan import choose_device, hardware
from ganforge.tasks.task import TrainingData
from ganforge.training.stepper import Start, Stepper

SAVES = 50  # evenly over our run
JUDGED = (1, 2, 3, 4, 8, 15, 25, 37)  # of those, and then `best`

Point = dict[str, Any]  # seconds, images, an evaluation's figures, and a sheet of samples


class Race:
    def __init__(self, options: argparse.Namespace, dataset: Dataset) -> None:
        self.options, self.dataset, self.device = options, dataset, choose_device(options.device)
        self.config = Config(size=dataset.size)
        self.flags = ["--size", str(options.size), "--device", self.device.type]
        real = sets.of_data(dataset, options.real_count, "real images")
        net = network(options.features, dataset.size, self.device)
        self.judge = Judge(real, net, self.device, cache_root(self.config) / "features", say)

    def stock(self, folder: Path, seed: int) -> list[Point]:
        if not (clock := folder / "clock.json").exists():
            command = [
                sys.executable,
                "-m",
                "bench.quality.stock_run",
                self.options.data,
                str(folder),
                *self.flags,
            ]
            command += ["--seed", str(seed), "--images", str(self.options.images)]
            subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
        rows = json.loads(clock.read_text())
        return [row | self._judged(self._stock_pictures(folder, row["step"])) for row in rows]

    def _stock_pictures(self, folder: Path, step: int) -> Pictures:
        """As the example draws them: in batches of 64, with each batch's own BN statistics."""
        net = plain_layers(generator(self.config))
        net.load_state_dict(load_file(folder / f"{step}.safetensors"))
        count, rng = self.options.count, torch.Generator().manual_seed(0)
        with torch.no_grad():
            noise = torch.randn(-(-count // 64), 64, self.config.latent, 1, 1, generator=rng)
            images = torch.cat([net.to(self.device)(part.to(self.device)) for part in noise])
        pixels = ((images + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        return Pictures(count, lambda first, length: pixels[first : first + length])

    def ours(self, folder: Path, seed: int, seconds: float) -> list[Point]:
        run = Run(folder)
        if not (clock := folder / "clock.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            command = [sys.executable, "-m", "ganforge", "train", self.options.data, "--out", str(folder)]
            command += [*self.flags, "--seed", str(seed), "--minutes", str(seconds / 60)]
            with tempfile.TemporaryDirectory() as cache:
                settings = {"channels": 3, "cache_dir": cache, "keep_checkpoints": 2 * SAVES}
                settings["checkpoint_every_minutes"] = seconds / 60 / SAVES
                began = time.time()
                subprocess.run([*command, *(f"--set={k}={v}" for k, v in settings.items())], check=True)
            clock.write_text(json.dumps({n: file.stat().st_mtime - began for n, file in run.saved().items()}))
        times = {int(step): at for step, at in json.loads(clock.read_text()).items()}
        steps = {min(times, key=lambda step: abs(times[step] - seconds * n / SAVES)) for n in JUDGED}
        batch, last = run.load("last", None)[0].config.batch, max(times)
        # A user who stops at the end gets `best`, so that is what stands for the whole time.
        marks = [*((step, step) for step in sorted(steps - {last})), (last, run.step_of("best"))]
        return [
            {"step": step, "images": at * batch, "seconds": times[at]}
            | self._judged(self._drawn(load(folder, Model, checkpoint=step, device=self.device.type)))
            for at, step in marks
        ]

    def _drawn(self, model: Model) -> Pictures:
        return sets.of_model(model, self.options.count, 0, self.dataset)

    def _judged(self, pictures: Pictures) -> Point:
        return asdict(self.judge(pictures)) | {"sheet": sheet(pictures.read(0, min(25, pictures.count)))}

    def engine_gain(self, run: Run) -> float:
        """The recipe's step on plain fp32 PyTorch operators, over its time as planned. They take turns."""
        config = run.load("last", None)[0].config
        plain = replace(config, precision="fp32", kernels="torch", compile=False, graph=False)
        with closing(open_dataset(self.options.data, self.config, device=self.device, say=say)) as data:
            learners = [
                Stepper(each, TrainingData(data.batches(config.batch, 0)), Start(seconds_left=600), say=say)
                for each in (plain, config)
            ]
            return statistics.median(_pace(learners[0]) / _pace(learners[1]) for _ in range(7))


def _pace(stepper: Stepper) -> float:
    stepper.step()
    stepper.metrics()  # waits for the device
    began = time.perf_counter()
    for _ in range(5):
        stepper.step()
    stepper.metrics()
    return time.perf_counter() - began


def _best(points: list[Point]) -> Point:
    return min(points, key=lambda point: point["frechet"])


def _at_a_tenth(stock: list[Point], ours: list[Point]) -> Point | None:
    return next((point for point in ours[::-1] if point["seconds"] <= stock[-1]["seconds"] / 10), None)


def verdict(stock: list[Point], ours: list[Point]) -> dict[str, float | None]:
    """Ours reaches the stock run's best at its first judged checkpoint that is as good: an upper bound."""
    best, tenth = _best(stock), _at_a_tenth(stock, ours)
    first = next((point for point in ours if point["frechet"] <= best["frechet"]), None)
    return {
        "stock seconds": stock[-1]["seconds"],
        "stock best": best["frechet"],
        "reached at, s": first and first["seconds"],
        "after images": first and first["images"],
        "x sooner": first and stock[-1]["seconds"] / first["seconds"],
        "at a tenth": tenth and tenth["frechet"],
        "equal time": ours[-1]["frechet"],
        "% lower": 100 * (1 - ours[-1]["frechet"] / best["frechet"]),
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


def compare(stock: list[Point], ours: list[Point], file: Path) -> None:
    from matplotlib.figure import Figure

    shown = (
        ("Stock DCGAN's best", _best(stock)),
        ("ganforge", _at_a_tenth(stock, ours)),
        ("ganforge", ours[-1]),
    )
    figure = Figure((10.2, 3.7), dpi=100, layout="constrained")
    for axes, (name, point) in zip(figure.subplots(1, 3), shown, strict=True):
        axes.set_axis_off()
        if point:
            axes.imshow(point["sheet"], interpolation="nearest")
            axes.set_title(f"{name}, {point['seconds']:,.0f} s")
    figure.savefig(file)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench/run.py --quality", description=__doc__)
    parser.add_argument("data", type=lambda name: str(Path(name).resolve()) if Path(name).exists() else name)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--size", type=int, default=64, help="4 to 7 times a power of two")
    parser.add_argument("--images", type=int, default=90_000, help="that the stock run trains on")
    parser.add_argument("--count", type=int, default=1000, help="generated images for each distance")
    parser.add_argument("--real-count", type=int, default=MOST)
    parser.add_argument("--features", default="dinov2")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--out", type=Path, help="[default: a folder under reports/ for these options]")
    options = parser.parse_args(argv)
    name = Path(options.data).name
    out = (options.out or Path(f"reports/quality-{name}-{options.size}-{options.images}")).resolve()
    curves: dict[str, list[list[Point]]] = {"stock DCGAN, eager": [], "ganforge": []}
    with ExitStack() as stack:
        race = Race(options, sets.opened(stack, options.data, Config(size=(options.size,) * 2), (), say))
        for seed in options.seeds:
            stock = race.stock(out / f"stock-{seed}", seed)
            curves["stock DCGAN, eager"].append(stock)
            curves["ganforge"].append(race.ours(out / f"ours-{seed}", seed, stock[-1]["seconds"]))
        gain = race.engine_gain(Run(out / f"ours-{options.seeds[0]}"))
    rows = [verdict(*pair) for pair in zip(*curves.values(), strict=True)]
    machine, features = hardware(race.device), race.judge.network.name
    print(f"{name} at {options.size} px; {features}; {machine}\n")
    print("seed" + "".join(f"{title:>15}" for title in rows[0]))
    for seed, row in zip(options.seeds, rows, strict=True):
        print(f"{seed:4}" + "".join(f"{'never' if v is None else f'{v:,.1f}':>15}" for v in row.values()))
    print(
        f"\nThe engine makes the recipe's step {gain:.2f}x as fast; the rest of `x sooner` is the recipe's."
    )
    report = {"hardware": machine, "arguments": argv, "engine_gain": gain, "rows": rows, "curves": curves}
    (out / "quality.json").write_text(json.dumps(report, indent=1, default=lambda _sheet: None))
    compare(curves["stock DCGAN, eager"][0], curves["ganforge"][0], out / "samples.png")
    plot(curves, f"{name}, {options.size} px: lower is better", out / "quality.png")
