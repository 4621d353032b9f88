"""How fast data loads, against torchvision, and what it costs a training step.

Every timing is of a fresh process, rivals take turns, and a ratio is the median over the turns. Files are
generated, and read from the operating system's file cache.
"""

import argparse
import io
import json
import multiprocessing
import platform
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from bench import workload
from ganforge.base.limits import cpu_count
from ganforge.config.data import DataSettings
from ganforge.data.loaders.dataset import Dataset, has_dali, open_dataset
from ganforge.runtime.plan import choose_device
from ganforge.tasks.task import TrainingData
from ganforge.training.stepper import Stepper

Row = dict[str, Any]

# name: width, height, and the files for each core
PHOTOS = {"12 MP": (4000, 3000, 24), "500x375": (500, 375, 500), "96x96": (96, 96, 4000)}
BUDGET_GB = 0.1


def write_photos(folder: Path, width: int, height: int, count: int) -> Path:
    """Noise at every scale, weighted to take about 2.5 bits a pixel at quality 90, as photos do."""
    rng, files = np.random.default_rng(0), []
    for _ in range(min(count, 2 if width > 1000 else 32)):
        total = np.full((height, width, 3), 128, np.float32)
        for cell, strength, channels in ((64, 40, 3), (16, 16, 3), (4, 10, 1), (1, 4, 1)):
            noise = torch.from_numpy(
                rng.standard_normal((1, channels, height // cell, width // cell), np.float32)
            )
            layer = torch.nn.functional.interpolate(noise, (height, width), mode="bilinear")
            total += strength * layer[0].permute(1, 2, 0).numpy()
        files.append(io.BytesIO())
        Image.fromarray(total.clip(0, 255).astype(np.uint8)).save(files[-1], "JPEG", quality=90)
    for index in range(count):
        path = folder / f"class{index // 2000:03}" / f"photo_{index:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[index % len(files)].getvalue())
    return folder


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    """In a new process, whose imports are done: they are not what is measured."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchvision", __name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def open_folder(folder: Path, device: torch.device | str = "cpu", **settings: Any) -> Dataset:
    chosen = DataSettings(size=(64, 64), cache_dir=f"{folder}-cache", **settings)
    return open_dataset(folder, chosen, device=device, say=lambda _: None)


def time_ganforge(folder: Path, cold: bool) -> float:
    if cold:
        shutil.rmtree(f"{folder}-cache", ignore_errors=True)
    start = time.perf_counter()
    open_folder(folder).batches(128, 0).prepare(0)
    return time.perf_counter() - start


def time_torchvision(folder: Path, reader: str, workers: int) -> float:
    """One pass to 64x64 uint8, with the same filter and no normalisation."""
    from torchvision import datasets, transforms
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    start, cubic = time.perf_counter(), transforms.InterpolationMode.BICUBIC
    if reader == "Pillow":
        steps = [transforms.Resize(64, cubic), transforms.CenterCrop(64), transforms.PILToTensor()]
        images = datasets.ImageFolder(folder, transforms.Compose(steps))
    else:
        images = datasets.ImageFolder(
            folder, v2.Compose([v2.Resize(64, cubic), v2.CenterCrop(64)]), loader=decode_image
        )
    batch = min(max(len(images) // (8 * workers), 1), 128)  # small enough to keep every worker busy
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # Any other way to start workers would charge the baseline for importing torch again.
    loader = torch.utils.data.DataLoader(images, batch, num_workers=workers, multiprocessing_context="fork")
    assert sum(len(pixels) for pixels, _ in loader) == len(images)
    return time.perf_counter() - start


def spread(values: list[float]) -> Row:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def show(values: Row, digits: int = 2) -> str:
    return "{median:.{0}f} ({least:.{0}f} to {most:.{0}f})".format(digits, **values)


def first_load(work: Path, args: argparse.Namespace) -> Row:
    """Against ImageFolder with each of torchvision's readers, at the better of two worker counts."""
    results, cores = dict[str, Row](), cpu_count()
    for name, (width, height, per_core) in PHOTOS.items():
        folder = write_photos(work / f"first-{width}", width, height, count := per_core * cores)
        calls: dict[str, tuple[Any, ...]] = {"ganforge": (time_ganforge, folder, True)}
        for reader in ("Pillow", "decode_image"):
            choices = [(time_torchvision, folder, reader, workers) for workers in (cores, 2 * cores)]
            calls[reader] = min(choices, key=lambda call: fresh(*call))
        turns = [{who: fresh(*call) for who, call in calls.items()} for _ in range(args.turns)]
        row = results[name] = {"files": count, "file_bytes": next(folder.rglob("*.jpg")).stat().st_size}
        for who in calls:
            rate = count / statistics.median(turn[who] for turn in turns)
            ratio = spread([turn[who] / turn["ganforge"] for turn in turns])
            row[who] = {"images_per_second": rate, "ganforge_faster_by": ratio}
            against = "" if who == "ganforge" else f", {calls[who][-1]} workers; ganforge is {show(ratio)}x"
            print(f"First load, {name}, {who}: {rate:,.0f} images/s{against}")
    return results


def second_start(work: Path, args: argparse.Namespace) -> Row:
    folder = write_photos(work / "second", 96, 96, 100_000)
    fresh(time_ganforge, folder, True)
    seconds = spread([fresh(time_ganforge, folder, False) for _ in range(args.turns)])
    print(f"Second start, 100,000 files, resident: {show(seconds)} s")
    return {"files": 100_000, "seconds": seconds}


def time_steps(folder: Path, device: torch.device, loader: str, settings: Row) -> Row:
    """The share of a step that data takes, by the two measures that `step_cost` describes."""
    config, cuda = workload.config(), device.type == "cuda"

    def per_step(action: Callable[[int], object], steps: int) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        for step in range(steps):
            action(step)
        if cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - wall) / steps, (time.process_time() - cpu) / steps

    with closing(open_folder(folder, device, loader=loader, **settings)) as dataset:
        batches = dataset.batches(config.batch, 0)
        batches.prepare(0)
        alone, processor = per_step(batches.prepare, 32 if loader == "dali" else 1024)
        stepper, prepare = Stepper(config, TrainingData(batches)), batches.prepare
        steps, times = (512 if cuda else 2), dict[bool, list[float]]({True: [], False: []})
        per_step(lambda _: stepper.step(), steps)
        for loading in [True, False, False, True] * 3:
            batches.prepare = prepare if loading else lambda step: None  # type: ignore[method-assign]
            times[loading].append(per_step(lambda _: stepper.step(), steps)[0])
    step = statistics.median(times[False])
    return {
        "step_ms": 1e3 * step,
        "loader_images_per_second": config.batch / alone,
        "processor_percent": 100 * processor / (step * stepper.plan.threads),
        "slowdown_percent": spread(
            [100 * (a / b - 1) for a, b in zip(times[True], times[False], strict=True)]
        ),
    }


def step_cost(work: Path, args: argparse.Namespace) -> Row:
    """`dcgan-2015` at batch 128. The slowdown is against the same step on a batch that never changes.

    A CPU step varies by more than data costs, so the loader's processor time is given too, as a share of
    what the step's threads have.
    """
    folder, device, results = write_photos(work / "step", 96, 96, 20_000), choose_device(args.device), {}
    cases: dict[str, tuple[str, Row]] = {
        "resident": ("resident", {}),
        "cache": ("cache", {}),
        "cache, over budget": ("cache", {"memory_gb": BUDGET_GB}),
    }
    for name, (loader, settings) in (cases | ({"dali": ("dali", {})} if has_dali() else {})).items():
        row = results[name] = fresh(time_steps, folder, device, loader, settings)
        print(
            f"Step on {device}, {name}: {row['step_ms']:.2f} ms, "
            f"slowed by {show(row['slowdown_percent'], 1)}%; "
            f"loader alone {row['loader_images_per_second']:,.0f} images/s, "
            f"{row['processor_percent']:.3f}% of the step's processor time"
        )
    return results


def watch_epoch(folder: Path) -> Row:
    """Seconds to start and for one epoch of batches, and the peak growth of resident memory."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with closing(open_folder(folder, memory_gb=BUDGET_GB)) as dataset:
        batches, opened, seen = dataset.batches(128, 0), time.perf_counter(), len(samples)
        for step in range(dataset.count // 128):
            batches.prepare(step)
        epoch = time.perf_counter() - opened
    done.set()
    peaks = {"start_mb": samples[:seen], "epoch_mb": samples[seen:]}
    return {"start_s": opened - start, "epoch_s": epoch} | {
        k: (max(v) - samples[0]) / 1e6 for k, v in peaks.items()
    }


def scale(work: Path, args: argparse.Namespace) -> Row:
    results = {}
    for count in (20_000, 200_000):
        folder = write_photos(work / f"scale-{count}", 96, 96, count)
        row = results[str(count)] = {start: fresh(watch_epoch, folder) for start in ("first", "second")}
        for start, values in row.items():
            print(
                f"{count:,} files, memory_gb={BUDGET_GB}, {start} start:",
                *(f"{k}={v:.2f}" for k, v in values.items()),
            )
    return results


PARTS = {"first": first_load, "second": second_start, "step": step_cost, "scale": scale}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench/run.py --data", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="for the step; a GPU if there is one")
    parser.add_argument("--json", type=Path, default=Path("runs/bench-loading.json"))
    args = parser.parse_args(argv)
    results: Row = {"cores": cpu_count(), "system": platform.platform()}
    results["versions"] = {name: version(name) for name in ("torch", "pillow", "numpy")}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for part in args.only:
        with tempfile.TemporaryDirectory(prefix="ganforge-bench-") as work:  # 4 GB at most
            results[part] = PARTS[part](Path(work), args)
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {args.json}")
