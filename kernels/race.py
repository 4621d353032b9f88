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

from . import norm, passes, tail
from .dialect import triton
from .launch import chip_of, compile_in_parallel
from .replay import capture
from .shapes import Pass, Tail, Tile
from .tail import Outputs
from .tiles import candidates

Truth = tuple[Tensor, Tensor | None]  # from `tail.reference`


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
        # On a coarse grid BatchNorm is exact in fp32, so no rounding can move a value across the ReLU's kink.
        y, coefficients = (
            normal(*shape).mul(16).round() / 16 for shape in (result, (job.groups, 4, channels))
        )
        operands = (y.to(job.dtype), coefficients)
    out = torch.empty(result, device=device, dtype=job.dtype)
    a, b = normal(*first, dtype=job.dtype), normal(*second, dtype=job.dtype) / terms**0.5
    return a, b, Outputs(out, normal(channels) if job.tail.bias else None, operands)


def expected(job: Pass, a: Tensor, b: Tensor, to: Outputs, dtype: torch.dtype) -> Truth:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return tail.reference(passes.reference(job, a.to(dtype), b.to(dtype)), job.tail, to, job.groups)


def error(job: Pass, tile: Tile | None, a: Tensor, b: Tensor, to: Outputs, truth: Truth) -> float:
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


def _second_half(job: Pass, partial: Tensor, to: Outputs) -> list[tuple[Tensor, Tensor]]:
    """Finishes BatchNorm from a tail's sums. Returns each result beside the reference's."""
    channels, like = to.out.shape[-1], partial.new_empty
    if job.tail.kind == "moments":
        gamma, beta = torch.linspace(0.5, 1.5, 2 * channels, device=partial.device).view(2, -1)
        gamma, beta, out, activation = gamma.clone(), beta.clone(), torch.empty_like(to.out), Tail(eps=1e-5)
        running = (
            partial.new_zeros(channels),
            partial.new_ones(channels),
            partial.new_zeros((), dtype=torch.int64),
        )
        norm.forward(
            partial, to.out, out, like(job.groups, 4, channels), gamma, beta, running, 0.1, activation
        )
        return [(out, norm.forward_reference(to.out, gamma, beta, activation.eps, job.groups))]
    (y, coefficients), of_affine = to.operands, (like(channels), like(channels))
    truths = norm.backward_reference(y, to.out, coefficients)
    norm.backward(partial, y, to.out, coefficients, *of_affine)
    return list(zip((to.out, *of_affine), truths, strict=True))


def shared_error(job: Pass, a: Tensor, b: Tensor, to: Outputs) -> float:
    """Returns the relative error of the kernels that run whichever convolution wins: the tail and BatchNorm.

    Their truth starts from the library's own product, so that its error does not count.
    """
    if job.tail == Tail():
        return 0.0
    truth = tail.reference(passes.reference(job, a, b).float(), job.tail, to, job.groups)
    errors = [to.out.new_tensor(error(job, None, a, b, to, truth), dtype=torch.float32)]
    if job.tail.sums:
        pairs = _second_half(job, passes.run_with(job, None, a, b, to), to)
        errors += [(found - right).norm() / right.norm().clamp(min=1e-30) for found, right in pairs]
    return torch.stack(errors).max().item()


def precompile(entries: Iterable[tuple[Pass, Tile | None]], device: torch.device) -> None:
    with compile_in_parallel(device):
        for job, tile in entries:
            a, b, to = example(job, device)
            partial = passes.run_with(job, tile, a, b, to)
            if tile is None and job.tail.sums:
                _second_half(job, partial, to)


def check(job: Pass, tiles: Iterable[Tile], device: torch.device) -> tuple[list[Tile], list[str]]:
    """Returns the sound tiles and the others' faults. It raises if cuDNN's path is unsound too.

    The bound is absolute: rounding a result gives about a quarter of it.
    """
    operands, allowed = example(job, device), torch.finfo(job.dtype).eps
    if not (found := shared_error(job, *operands)) <= allowed:
        raise ArithmeticError(
            f"the tail of {job} has an error of {found:.1e}, over the {allowed:.1e} allowed"
        )
    truth, sound, faults = expected(job, *operands, torch.float32), [], []
    for tile in tiles:
        try:
            if (found := error(job, tile, *operands, truth)) <= allowed:
                sound.append(tile)
            else:
                faults.append(f"{tile}: error {found:.1e}, over the {allowed:.1e} allowed")
        except torch.OutOfMemoryError:
            raise
        except (triton.TritonError, RuntimeError) as fault:
            faults.append(f"{tile}: {str(fault).strip().splitlines()[-1]}")
    return sound, faults


def measure(
    job: Pass, tiles: Iterable[Tile], device: torch.device
) -> tuple[dict[Tile | None, float], list[str]]:
    """Returns the microseconds of cuDNN and of each sound tile, and the others' faults."""
    (sound, faults), operands = check(job, tiles, device), example(job, device)
    times = {
        tile: microseconds(functools.partial(passes.run_with, job, tile, *operands))
        for tile in (None, *sound)
    }
    torch.cuda.empty_cache()  # each graph had a memory pool of its own
    return times, faults


def judge(job: Pass, tiles: Iterable[Tile], device: torch.device, forced: bool) -> Verdict:
    """With `forced`, the best tile wins even if cuDNN is faster."""
    times, faults = measure(job, tiles, device)
    cudnn = times.pop(None)
    best = min(times, key=times.__getitem__, default=None)
    wins = best is not None and (forced or times[best] < cudnn)
    return Verdict(best if wins else None, times.get(best), cudnn, tuple(faults))


def race(jobs: list[Pass], device: torch.device, forced: bool, seconds: float) -> dict[str, Verdict]:
    """Tries every pass's first tile, then its second and so on, while compiling them fits in `seconds`."""
    precompile(((job, None) for job in jobs), device)
    start, chip = time.monotonic(), chip_of(device)
    tiles = {job: candidates(job, chip) for job in jobs}
    for depth in range(1, 1 + max(map(len, tiles.values()), default=0)):
        precompile(((job, each[depth - 1]) for job, each in tiles.items() if len(each) >= depth), device)
        if (time.monotonic() - start) * (depth + 1) / depth > seconds:
            break
    return {str(job): judge(job, each[:depth], device, forced) for job, each in tiles.items()}
