"""What is verified before a tuned step may train."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from filelock import FileLock

from ganforge.kernels.dialect import triton
from ganforge.kernels.race import Verdict, race, source_hash
from ganforge.kernels.shapes import Pass
from ganforge.tasks.generate import Generate

from .plan import hardware

# Relative. The last of a step's gradients pass through both networks and an update, in 16 bits.
TOLERANCE = 0.25


def cached_race(jobs: list[Pass], device: torch.device, forced: bool) -> dict[str, Verdict]:
    """Verdicts are kept beside Triton's compiled kernels, for each device, version and set of passes."""
    key = json.dumps([hardware(device), source_hash(), forced, *map(str, jobs)])
    path = Path(triton.knobs.cache.dir, f"ganforge-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".part")
            draft.write_text(json.dumps({name: asdict(each) for name, each in race(jobs, device, forced).items()}))
            draft.replace(path)
        return {name: Verdict.from_dict(each) for name, each in json.loads(path.read_text()).items()}


def differences(task: Generate) -> dict[str, float]:
    """How far a task's first step is from one on plain PyTorch operators, with the same random numbers."""
    plain = Generate(task.config, task.batches, task.dtype, triton=False)
    plain.latents, plain.mirror = task.latents, task.mirror
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        plain.step()
    # After one update, Adam's first moment is the gradient times a constant.
    pairs = {f"gradients of {net.upper()}": (each.flat[1], plain.optimizers[net].flat[1]) for net, each in task.optimizers.items()}
    pairs["losses"] = (task.metrics, plain.metrics)
    return {name: ((a - b).norm() / b.norm().clamp(min=1e-30)).item() for name, (a, b) in pairs.items()}


def disagreement(task: Generate) -> str | None:
    for name, difference in differences(task).items():
        if not difference <= TOLERANCE:
            return f"the first step's {name} differ from plain PyTorch's by {difference:.0%}"
    return None
