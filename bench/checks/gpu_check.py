"""What only a GPU can show, most valuable first. The default stages end within eight minutes.

Each stage is a process of its own, since one illegal access spoils a CUDA context. It has its own time limit
and whatever the earlier ones left of theirs. Every result is written as it comes, into at most eight files.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

PYTHON = sys.executable
TIMED_OUT = (124, -9)  # how `timeout` ends, without and with a kill
GRACE_SECONDS = 2  # for a stage that is out of time to end by itself


class Stage(NamedTuple):
    seconds: int
    command: list[str]
    default: bool = True


def stages(out: Path, data: str) -> dict[str, Stage]:
    pytest = [PYTHON, "-m", "pytest", "-q", "--tb=short"]
    parallel = [*pytest, "-n", "auto", "--maxprocesses=12", "-m", "gpu or triton"]
    in_bf16 = [
        "tests/kernels",
        "tests/engine/training/test_stepper.py",
        "-k",
        "bfloat16 or not (float16 or fp16)",
    ]
    bench, module = [PYTHON, "bench/run.py"], [PYTHON, "-m"]
    step = [*bench, "--device", "cuda", "--no-cold"]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # Without the caching allocator, each tensor is an allocation of its own, with borders to check.
    memcheck = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
    tiny = ["tests/kernels", "-k", "bfloat16 and (each_candidate or running_statistics or float64_adam)"]
    recipes = [*bench, "--all", "--device", "cuda", "--skip", "max-autotune", "commands"]
    return {
        "bf16": Stage(80, [*parallel, *in_bf16]),
        "step": Stage(160, [*step, "--out", f"{out}/step.json"]),
        "tiles": Stage(45, [*module, "bench.speed.sweep", "--out", f"{out}/tiles.json"]),
        "variants": Stage(80, [*step, "--variants", "--out", f"{out}/variants.json"]),
        "profile": Stage(20, [*module, "bench.speed.profile_step", "--timeline"]),
        "minute": Stage(75, [*module, "bench.checks.minute", data, "--out", f"{out}/samples.png"]),
        "tests": Stage(300, parallel, False),
        "sanitizer": Stage(180, [*memcheck, *pytest, *tiny], False),
        "sampling": Stage(60, [*bench, "--onnx", "--device", "cuda", "--counts"], False),
        "wide": Stage(480, [*module, "bench.speed.sweep", "--wide", "--out", f"{out}/wide.json"], False),
        "recipes": Stage(3600, [*recipes, "--out", f"{out}/recipes.json"], False),  # most of it is compiling
    }


def run(chosen: dict[str, Stage], out: Path) -> bool:
    """Runs the stages in turn, and returns whether all of them passed."""
    out.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    report, deadline = {}, time.monotonic()
    with (out / "log.txt").open("a", buffering=1) as log:
        for name, stage in chosen.items():
            begun, deadline = time.monotonic(), deadline + stage.seconds
            limit = [
                "timeout",
                f"--kill-after={GRACE_SECONDS}",
                f"{max(deadline - begun, 1):.1f}",
            ]  # ends children too
            log.write(f"\n== {name}\n")
            start = log.tell()
            status = subprocess.call(
                [*limit, *stage.command], stdout=log, stderr=log, env=environment | {"PYTHONUNBUFFERED": "1"}
            )
            outcome = "passed" if status == 0 else "out of time" if status in TIMED_OUT else "failed"
            report[name] = {"outcome": outcome, "seconds": round(time.monotonic() - begun)}
            (out / "report.json").write_text(json.dumps(report, indent=1))
            lines = (out / "log.txt").read_bytes()[start:].decode(errors="replace").splitlines()
            print(f"== {name}: {outcome}, in {report[name]['seconds']} s", *lines[-20:], sep="\n", flush=True)
    return all(stage["outcome"] == "passed" for stage in report.values())


def main() -> int:
    known = stages(Path(), "")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("reports/gpu"))
    parser.add_argument("--data", default="demo", help="what the default recipe trains on for a minute")
    parser.add_argument("--stages", nargs="+", choices=known, default=[n for n in known if known[n].default])
    options = parser.parse_args()
    if subprocess.call([PYTHON, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]):
        sys.exit("gpu-check needs an NVIDIA GPU that PyTorch can see")
    every = stages(options.out, options.data)
    return not run({name: every[name] for name in options.stages}, options.out)


if __name__ == "__main__":
    sys.exit(main())
