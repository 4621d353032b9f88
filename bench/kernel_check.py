"""Compiles every launch of a recipe's step for several chips, with no GPU, and inspects the binaries.

A binary must fit the chip's shared memory and spill no registers, and a large sm_90 tile must use wgmma.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench import workload
from ganforge import recipe
from ganforge.data.limits import cpu_count
from ganforge.kernels import passes
from ganforge.kernels.launch import CHIPS, Chip, compile_only
from ganforge.kernels.race import example
from ganforge.kernels.shapes import Pass, Tile
from ganforge.kernels.tiles import candidates
from ganforge.runtime.plan import DTYPES


def pretend(capability: int) -> None:
    """A stand-in driver, so that Triton's own JIT builds the binaries that it would on that chip."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # the JIT keeps a cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def resources(binary: Any) -> tuple[int, int]:
    """Registers a thread, and bytes of stack: spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def faults(binary: Any, chip: Chip, tile: Tile | None) -> list[str]:
    found, (_, stack) = [], resources(binary)
    if binary.metadata.shared > chip.shared_bytes:
        found.append(f"needs {binary.metadata.shared} bytes of shared memory, of {chip.shared_bytes}")
    if stack:
        found.append(f"spills {stack} bytes")
    if tile and tile.kernel != "head":
        large = chip.capability == 90 and min(tile.m, tile.n) >= 64
        if (instruction := "wgmma" if large else "mma") not in binary.asm["ptx"]:
            found.append(f"has no {instruction}")
    return found


def check(capability: int, precision: str, depth: int, name: str) -> tuple[int, list[str]]:
    """Builds the step, inference, cuDNN's tails and `depth` tiles a pass. Returns a count and the faults."""
    pretend(capability)
    chip, jobs = CHIPS[capability], dict[Pass, None]()
    config = (
        workload.config(ema_half_life_images=10_000) if name == "dcgan-2015" else workload.of_recipe(name)
    )
    task = workload.task(config, "cpu", DTYPES[precision], "triton")

    def first(job: Pass) -> Tile:
        jobs[job] = None
        return candidates(job, chip)[0]

    with compile_only(chip) as built, passes.choosing(first):
        task.step(*task.variants()[-1])
        with torch.no_grad():
            task.g.eval()(
                *(x.to(task.dtype) if x.is_floating_point() else x for x in task.calibration(config.batch))
            )
        named = {binary.hash: (binary, binary.name, None) for binary in built}
        for job in jobs:
            operands = example(job, torch.device("cpu"))
            for tile in [*candidates(job, chip)[:depth], None][: depth + (depth > 1)]:
                built.clear()
                passes.run_with(job, tile, *operands)
                named |= {b.hash: (b, f"{job}: {tile}", None if i else tile) for i, b in enumerate(built)}  # type: ignore[misc]
    return len(named), [
        f"{name} {fault}" for binary, name, tile in named.values() for fault in faults(binary, chip, tile)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, nargs="+", default=list(CHIPS), choices=CHIPS)
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp16"], choices=["bf16", "fp16"])
    parser.add_argument("--tiles", type=int, default=3, help="candidates to build for each pass")
    parser.add_argument("--recipes", nargs="+", default=["dcgan-2015"], choices=recipe.built_in())
    options, failed = parser.parse_args(), False
    print(f"Triton {triton.__version__}")
    cases = list(itertools.product(options.chips, options.precisions, [options.tiles], options.recipes))
    with ProcessPoolExecutor(min(len(cases), cpu_count()), get_context("spawn")) as pool:
        for (chip, precision, _, name), (count, found) in zip(
            cases, pool.map(check, *zip(*cases, strict=True)), strict=True
        ):
            print(f"{name}, sm_{chip} {precision}: {count} binaries, {len(found)} faults")
            print("".join(f"  {fault}\n" for fault in found), end="", flush=True)
            failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main())
