"""A slice of `make kernel-check`."""

import re

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("chip", "precision"), [("90", "bf16"), ("89", "fp16")])
def test_the_first_choices_compile_well(chip, precision, python):
    output = python("-m", "bench.kernel_check", "--chips", chip, "--precisions", precision, "--tiles", "1")
    assert int(re.search(r"(\d+) binaries, 0 faults", output)[1]) > 38  # the passes, and the kernels between


def test_an_oversized_tile_is_caught(python):
    script = """
from bench.kernel_check import *
from ganforge.kernels.shapes import Geometry
pretend(89)
job = Pass("down", Geometry(8, 8, 64, 256, 4, 4, 2, 1), 8, torch.bfloat16)
tile = Tile("gather", 128, 256, 64, 4, 4)
with compile_only(CHIPS[89]) as built:
    passes.run_with(job, tile, *example(job, torch.device("cpu")))
print(faults(built[0], CHIPS[89], tile), faults(built[0], CHIPS[90], tile))
"""
    output = python("-c", script)
    assert all(fault in output for fault in ("shared memory", "spills", "no wgmma"))
