"""Compiles every launch of a recipe's step for several chips, with no GPU, and inspects the binaries.

A binary must fit the chip's shared memory and spill no registers. A tile must run on the tensor cores, with
its operands copied asynchronously, and on sm_90 with products that overlap.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench import workload
from ganforge.base.limits import cpu_count
from ganforge.config import recipe
from ganforge.kernels import passes
from ganforge.kernels.launch import CHIPS, Chip, Schedule, compile_only, scheduled
from ganforge.kernels.race import example
from ganforge.kernels.shapes import Pass, Tile
from ganforge.kernels.tiles import PAIRED, candidates
from ganforge.runtime.plan import DTYPES

HARMLESS_SPILL = 16  # bytes, allowed in the tiles that only the race can choose


def pretend(capability: int) -> None:
    """A stand-in driver, so that Triton's own JIT builds the binaries that it would on that chip."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # the JIT keeps a cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def dump(binary: Any, what: str) -> str:
    """Returns what `cuobjdump` says of a binary."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        beside = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, what, file.name], text=True, env=beside)


def serialised(machine_code: str) -> bool:
    """Returns whether each wgmma is awaited before the next starts, which ptxas reports as C7510 to C7520."""
    products = re.findall(r"HGMMA.*", machine_code)
    return len(products) > 1 and all("gsb0" in each for each in products)


def main_loop(binary: Any) -> str:
    """Returns the body of the loop that holds the product, in Triton's IR for the GPU."""
    loops = re.findall(r"^( +)[^\n]*scf\.for[^\n]*\n(.*?)^\1\}", binary.asm["ttgir"], re.M | re.S)
    return "".join(body for _, body in loops if "dot" in body)


def faults(binary: Any, chip: Chip, job: Pass | None = None, tile: Tile | None = None) -> list[str]:
    found, shared = [], binary.metadata.shared
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", dump(binary, "-res-usage"))[0])
    if shared > chip.shared_bytes:
        found.append(f"needs {shared} bytes of shared memory, of {chip.shared_bytes}")
    if stack > (HARMLESS_SPILL if tile and tile.kernel == "tma" else 0):
        found.append(f"spills {stack} bytes")
    if not (job and tile) or tile.kernel == "head":
        return found
    large = chip.capability == 90 and min(tile.m, tile.n) >= 64
    if (instruction := "wgmma" if large else "mma") not in binary.asm["ptx"]:
        found.append(f"has no {instruction}")
    elif large and tile.k > 16 and serialised(dump(binary, "-sass")):
        found.append("waits for each wgmma")
    wide = job.g.K % 8 == 0 and (tile.kernel == "padded" or job.g.C % 8 == 0)
    if wide and tile.kernel != "thin" and "tt.load" in main_loop(binary):
        found.append("loads an operand without cp.async")
    if tile.kernel == "tma" and "local_load" in main_loop(binary):
        found.append("moves an operand through registers")
    paired = chip.capability == 90 and (tile.m, tile.n, tile.warps, tile.stages) == PAIRED[:4]
    if paired and (2 * (shared + 1024) > chip.shared_bytes + 1024 or 2 * registers * 32 * tile.warps > 65536):
        found.append("does not fit twice on a processor")
    return found


def check(capability: int, precision: str, depth: int | None, name: str) -> tuple[int, list[str]]:
    """Builds the step, inference and `depth` tiles a pass. Returns a count and the faults.

    With no `depth` it builds every tile, cuDNN's tails, and the step under the other schedules.
    """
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
        for schedule in [Schedule()] if depth else [Schedule(), Schedule(True, True, True)]:
            with scheduled(schedule):
                task.step(*task.variants()[-1])
        with torch.no_grad():
            typical = task.calibration(config.batch)
            task.g.eval()(*(x.to(task.dtype) if x.is_floating_point() else x for x in typical))
        found = {
            binary.hash: [f"{binary.name} {each}" for each in faults(binary, chip)] for binary in set(built)
        }
        for job in jobs:
            operands = example(job, torch.device("cpu"))
            for tile in [*candidates(job, chip), None][:depth]:
                built.clear()
                passes.run_with(job, tile, *operands)
                for binary in built:
                    product = None if binary.name in ("_pad", "_add_parts") else tile
                    found[binary.hash] = [
                        f"{job}: {tile} {each}" for each in faults(binary, chip, job, product)
                    ]
    return len(found), list(itertools.chain(*found.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, nargs="+", default=list(CHIPS), choices=CHIPS)
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp16"], choices=["bf16", "fp16"])
    parser.add_argument("--tiles", type=int, help="candidates to build for each pass [default: all]")
    parser.add_argument("--recipes", nargs="+", default=["dcgan-2015", "dcgan"], choices=recipe.built_in())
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
