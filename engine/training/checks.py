"""What is verified before a tuned step may train."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from ganforge.base.files import write_atomic
from ganforge.kernels.dialect import triton
from ganforge.kernels.race import Verdict, race
from ganforge.kernels.shapes import Pass
from ganforge.runtime.plan import hardware
from ganforge.tasks.task import Task

# Relative. On any path, bf16 rounding flips enough ReLUs to move G's gradients by a tenth at 64 px and a
# quarter at 512 px. The race checks each pass tightly; faults of wiring, compiling and capture are gross.
GRADIENT_TOLERANCE, TOLERANCE = 0.6, 0.05


def cached_race(jobs: list[Pass], device: torch.device, forced: bool, seconds: float) -> dict[str, Verdict]:
    """Returns the race's verdicts, which are kept beside Triton's kernels for each device and version."""
    key = json.dumps([hardware(device), forced, seconds, *map(str, jobs)])
    path = Path(triton.knobs.cache.dir, f"ganforge-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_atomic(path, json.dumps(race(jobs, device, forced, seconds), default=asdict).encode())
        return {name: Verdict.from_dict(each) for name, each in json.loads(path.read_text()).items()}


def probe(task: Task, run: Callable[[], object]) -> dict[str, Tensor]:
    """Returns what one step from a fresh state computes. It spoils the state."""
    task.optimizers["d"].scalars["lr"].zero_()  # or a large rate would amplify rounding into G's gradients
    for optimizer in task.optimizers.values():
        if "scale" in optimizer.scalars:
            optimizer.scalars["scale"].fill_(256)  # at the usual start, either path may or may not overflow
    before = task.optimizers["g"].flat[0].clone()
    run()
    found = {
        f"gradients of {net.upper()}": torch.cat([moment.flatten() for moment in each.moments().values()])
        for net, each in task.optimizers.items()
    }
    update = "gradients of G, as applied" if task.config.optimizer == "sgd" else "update"
    return found | {"losses": task.metrics.clone(), update: (task.optimizers["g"].flat[0] - before).norm()}


def verify(found: dict[str, Tensor], plain: dict[str, Tensor]) -> None:
    for name, value in plain.items():
        difference = ((found[name] - value).norm() / value.norm().clamp(min=1e-30)).item()
        if not difference <= (GRADIENT_TOLERANCE if name.startswith("gradients") else TOLERANCE):
            raise RuntimeError(
                f"the first step differs from plain PyTorch's by {difference:.0%} in its {name}"
            )
