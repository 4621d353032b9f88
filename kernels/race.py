"""Never wrong, never slower: each pass is checked on its real shape, then raced against cuDNN."""

import functools
import hashlib
import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from . import passes, tail
from .dialect import triton
from .launch import chip_of, compile_in_parallel
from .replay import capture
from .shapes import Pass, Tile
from .tail import Outputs
from .tiles import candidates

BUDGET_SECONDS = 20.0


@dataclass(frozen=True)
class Verdict:
    tile: Tile | None  # None is cuDNN, followed by the tail as a launch of its own
    triton_us: float | None = None  # of the fastest correct tile
    cudnn_us: float | None = None
    faults: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        tile = fields["tile"] and Tile(**fields["tile"])
        return cls(tile, fields["triton_us"], fields["cudnn_us"], tuple(fields["faults"]))


@functools.cache
def source_hash() -> str:
    """Changes with the kernels' source, for caches to key on."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def passes_of(work: Callable[[], object], device: torch.device) -> list[Pass]:
    """Lists the passes that `work` makes and compiles its other kernels. What it computes is garbage."""
    seen: dict[Pass, None] = {}
    with compile_in_parallel(device), passes.choosing(seen.setdefault):  # type: ignore[arg-type]
        work()
    return list(seen)


def example(job: Pass, device: torch.device) -> tuple[Tensor, Tensor, Outputs]:
    """Seeded random operands that give results near 1."""
    rng = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=rng, device=device, dtype=dtype)

    first, second, result = job.shapes
    channels, terms = result[-1], job.flops / 2 / math.prod(result)
    operands: tuple[Tensor, ...] = ()
    if job.tail.kind == "infer":
        operands = (normal(channels), normal(channels), normal(channels), normal(channels).exp())
    elif job.tail.kind == "gate":
        operands = (normal(*result, dtype=job.dtype).tanh(),)
    elif job.tail.kind == "gate+sums":
        operands = (normal(*result, dtype=job.dtype), normal(job.groups, 4, channels))
    out = torch.empty(result, device=device, dtype=job.dtype)
    a, b = normal(*first, dtype=job.dtype), normal(*second, dtype=job.dtype) / terms**0.5
    return a, b, Outputs(out, normal(channels) if job.tail.bias else None, operands)


def expected(
    job: Pass, a: Tensor, b: Tensor, to: Outputs, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return tail.reference(passes.reference(job, a.to(dtype), b.to(dtype)), job.tail, to, job.groups)


def error(
    job: Pass, tile: Tile | None, a: Tensor, b: Tensor, to: Outputs, truth: tuple[Tensor, Tensor | None]
) -> float:
    """Relative error of the stored tensor or of the sums, whichever is worse. A missed store gives NaN."""
    out, sums = truth
    to.out.fill_(math.nan)
    partial = passes.run_with(job, tile, a, b, to)
    size = out.norm().clamp(min=1e-30)
    errors = [((partial if job.kind == "weight" else to.out) - out).norm() / size]
    if sums is not None:
        first, second, count = partial.to(out.dtype).unbind(2)
        pixels = out.numel() / out.shape[-1] / job.groups
        if job.tail.kind == "moments":
            mean = (first * count).sum(1, keepdim=True) / count.sum(1, keepdim=True)
            second = (second + count * (first - mean) ** 2) / 2
            first, sums = first * count, torch.stack([sums[:, 0] * pixels, sums[:, 1] / 2], 1)
        merged = torch.stack([first.sum(1), second.sum(1)], 1)
        # Terms cancel in a sum but their rounding errors do not, so those are judged by `size`.
        errors.append((merged - sums).norm() / (4 * size + sums.norm()))
    return torch.stack(errors).max().item()


def microseconds(work: Callable[[], object], repeats: int = 10) -> float:
    """By graph replay, as in training, so that the host's launch time does not count."""
    graph = capture(work, repeats)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / repeats


def precompile(entries: Iterable[tuple[Pass, Tile | None]], device: torch.device) -> None:
    with compile_in_parallel(device):
        for job, tile in entries:
            passes.run_with(job, tile, *example(job, device))


def measure(
    job: Pass, tiles: Iterable[Tile], device: torch.device
) -> tuple[dict[Tile | None, float], list[str]]:
    """Microseconds of cuDNN and of each sound tile, and the others' faults. A tile may err twice as much."""
    operands = example(job, device)
    truth = expected(job, *operands, torch.float32)
    allowed = 2 * max(error(job, None, *operands, truth), torch.finfo(job.dtype).eps / 4)
    times: dict[Tile | None, float] = {None: microseconds(lambda: passes.run_with(job, None, *operands))}
    faults = []
    for tile in tiles:
        try:
            if (found := error(job, tile, *operands, truth)) <= allowed:
                times[tile] = microseconds(functools.partial(passes.run_with, job, tile, *operands))
            else:
                faults.append(f"{tile}: error {found:.1e}, over the {allowed:.1e} allowed")
        except torch.OutOfMemoryError:
            raise
        except (triton.TritonError, RuntimeError) as fault:
            faults.append(f"{tile}: {str(fault).strip().splitlines()[-1]}")
    torch.cuda.empty_cache()  # each graph had a memory pool of its own
    return times, faults


def judge(job: Pass, tiles: Iterable[Tile], device: torch.device, forced: bool) -> Verdict:
    """With `forced`, the best tile wins even if cuDNN is faster."""
    times, faults = measure(job, tiles, device)
    cudnn = times.pop(None)
    best = min(times, key=times.__getitem__, default=None)
    wins = best is not None and (forced or times[best] < cudnn)
    return Verdict(best if wins else None, times.get(best), cudnn, tuple(faults))


def race(jobs: list[Pass], device: torch.device, forced: bool = False) -> dict[str, Verdict]:
    """Every pass's first tile is tried. The other two are tried if the time budget has room for them."""
    start, chip = time.monotonic(), chip_of(device)
    tiles = {job: candidates(job, chip) for job in jobs}
    precompile(((job, each[0]) for job, each in tiles.items()), device)
    depth = max(1, min(3, int(BUDGET_SECONDS * 0.75 / (time.monotonic() - start))))
    precompile(((job, tile) for job, each in tiles.items() for tile in each[1:depth]), device)
    return {str(job): judge(job, each[:depth], device, forced) for job, each in tiles.items()}
