"""A slice of `make kernel-check`."""

import re

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("chip", "precision"), [("90", "bf16"), ("89", "fp16")])
def test_the_first_choices_compile_well(chip, precision, python):
    output = python("-m", "bench.kernel_check", "--chips", chip, "--precisions", precision, "--tiles", "1")
    assert int(re.search(r"(\d+) binaries, 0 faults", output)[1]) > 38  # the passes, and the kernels between
