"""Times each command on a small and a large input: as a whole process, and from a warm Python.

The models are the recipes' own networks after one step, and the inputs are seeded JPEG files.
"""

import argparse
import io
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import ganforge

FLAGS = ("out", "data", "count", "recipe", "steps", "size", "device", "features")  # the rest go by --set
SMALL, LARGE = (311, 171), (3110, 1710)
Job = tuple[str, str, list[Path], dict[str, Any]]  # a title, and the command with its arguments and options


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of one whole command."""
    # Through a small process: a child's peak would otherwise start from this one's.
    report = (
        "import resource as r, subprocess as s, sys, time; t = time.time(); s.run(sys.argv[1:], check=True); "
    )
    report += "print(time.time() - t, r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss / 1000)"
    line = [sys.executable, "-c", report, sys.executable, "-m", "ganforge", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, peak = done.stdout.split()[-2:]
    return float(seconds), float(peak)


def photos(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """In two classes."""
    rng = np.random.default_rng(count)
    for number in range(count):
        (place := folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (24, 40, 3), np.uint8))
        coarse.resize(size, Image.Resampling.BILINEAR).save(place / f"{number}.jpg", quality=90)
    return folder


def jobs(root: Path, device: str, many: int, features: str) -> Iterator[Job]:
    few, pile = photos(root / "few", 40, SMALL), photos(root / "pile", many, SMALL)
    large, here = photos(root / "large", 4, LARGE), {"device": device}
    yield f"`inspect`, {many:,} files", "inspect", [pile], {}
    for name, more in (("dcgan", {"size": 48}), ("colorize", {}), ("semi-photos", {"size": 48})):
        run, file = root / name, root / f"{name}.onnx"
        first = {"recipe": name, "steps": 1, "out": run} | more | here
        yield f"`train --recipe {name} --steps 1`", "train", [few], first
        yield f"`export` of `{name}`", "export", [run], {"out": file}
        for kind, model in (("run", run), ("ONNX", file)):
            made = {"out": root / "made"} | here
            if name == "dcgan":
                for count in (16, many):
                    yield f"`sample`, {kind}, {count:,} images", "sample", [model], {"count": count} | made
            elif name == "colorize":
                yield f"`colorize`, {kind}, 40 photos of 311x171", "colorize", [model, few], made
                yield f"`colorize`, {kind}, 4 photos of 5 MP", "colorize", [model, large], made
            else:
                yield f"`classify`, {kind}, 40 photos", "classify", [model, few], here
                yield f"`classify`, {kind}, {many:,} photos", "classify", [model, pile], here
        judged = {"features": features, "count": 200} if name == "dcgan" else {}
        yield f"`eval` of `{name}`, 40 photos", "eval", [run], {"data": few} | judged | here


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--many", type=int, default=2000, help="images in the large inputs")
    parser.add_argument("--features", default="dinov2", help="of `eval`")
    options, numbers = parser.parse_args(argv), itertools.count()
    print("\n| Command | Process, s | Peak MB | Python, s |\n|---|---|---|---|")
    print("| `--help` | {:.2f} | {:.0f} | |".format(*command("--help")))
    with tempfile.TemporaryDirectory() as scratch:
        for title, name, paths, given in jobs(Path(scratch), options.device, options.many, options.features):

            def fresh(given: dict[str, Any] = given) -> dict[str, Any]:
                """With an output of its own."""
                out = given.get("out")
                return given | ({"out": out.with_stem(f"{out.stem}{next(numbers)}")} if out else {})

            flags = [
                f"--{key}={value}" if key in FLAGS else f"--set={key}={value}"
                for key, value in fresh().items()
            ]
            seconds, peak = command(name, *paths, *flags)
            with redirect_stderr(io.StringIO()):
                begun = time.perf_counter()
                getattr(ganforge, name)(*paths, **given if name in ("train", "export") else fresh())
            print(f"| {title} | {seconds:.2f} | {peak:.0f} | {time.perf_counter() - begun:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
