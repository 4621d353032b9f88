"""What only a GPU can show: bf16 results, graph capture, stray memory accesses, and speed.

Each stage is a process with a time limit, since one illegal access spoils a CUDA context. The report
is rewritten after every stage, and each stage's output is kept beside it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

PYTHON = sys.executable


def stages(out: Path) -> dict[str, tuple[int, list[str]]]:
    """Each stage's limit in seconds, and its command."""
    pytest = [PYTHON, "-m", "pytest", "-q", "--tb=short"]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # Without the caching allocator, each tensor is an allocation of its own, with borders to check.
    memcheck = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
    tiny = ["tests/kernels", "-k", "bfloat16 and (running_statistics or float64_adam)"]
    every = [PYTHON, "bench/run.py", "--all", "--device", "cuda", "--skip", "+ compile", "commands"]
    return {
        "tests": (140, [*pytest, "-n", "auto", "--maxprocesses=12", "-m", "gpu or triton"]),
        "sanitizer": (50, [*memcheck, *pytest, *tiny]),
        "bench": (220, [PYTHON, "bench/run.py", "--device", "cuda", "--out", str(out / "bench.json")]),
        "inference": (60, [PYTHON, "bench/run.py", "--onnx", "--device", "cuda", "--counts"]),
        "profile": (40, [PYTHON, "-m", "bench.profile_step"]),
        "recipes": (3600, [*every, "--out", str(out / "recipes.json")]),  # most of it is compiling
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("reports/gpu"))
    parser.add_argument("--stages", nargs="+", choices=stages(Path()), default=list(stages(Path())))
    options = parser.parse_args()
    if subprocess.call([PYTHON, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]):
        sys.exit("gpu-check needs an NVIDIA GPU that PyTorch can see")
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.pop("TRITON_INTERPRET", None)
    report = {}
    for name in options.stages:
        limit, command = stages(options.out)[name]
        log, begun = options.out / f"{name}.txt", time.monotonic()
        with log.open("w") as file:  # `timeout` ends the stage's own children too
            code = subprocess.call(["timeout", str(limit), *command], stdout=file, stderr=file)
        report[name] = {"passed": code == 0, "exit_code": code, "seconds": round(time.monotonic() - begun)}
        (options.out / "report.json").write_text(json.dumps(report, indent=1))
        shown = log.read_text().splitlines()[
            -60 if code or name in ("bench", "inference", "recipes") else -2 :
        ]
        print(f"== {name}: {report[name]}", *shown, sep="\n", flush=True)
    return not all(stage["passed"] for stage in report.values())


if __name__ == "__main__":
    sys.exit(main())
