"""A slice of `make kernel-check`."""

import json
import re

import pytest

pytest.importorskip("triton")
from bench.checks.kernel_check import serialised
from ganforge.kernels import weight_grad
from ganforge.kernels.dialect import triton


@pytest.mark.parametrize(
    ("chip", "precision", "name"), [("90", "bf16", "dcgan"), ("89", "fp16", "dcgan-2015")]
)
def test_the_first_choices_compile_well(chip, precision, name, python):
    flags = "--chips", chip, "--precisions", precision, "--recipes", name, "--tiles", "1"
    output = python("-m", "bench.checks.kernel_check", *flags)
    assert int(re.search(r"(\d+) binaries, 0 faults", output)[1]) > 30  # the passes, and the kernels between


@pytest.fixture(scope="module")
def planted(python):
    return json.loads(python("tests/bench/planted_kernels.py"))


@pytest.mark.xdist_group("planted")
def test_faults_planted_in_the_weight_gradient_are_caught(planted):
    assert planted["sound on 90"] == planted["sound on 89"] == []
    assert planted["transposed late"] == ["loads an operand without cp.async"]
    assert [fault.split()[0] for fault in planted["oversized"]] == ["needs", "spills"]


@pytest.mark.xdist_group("planted")
def test_serialised_products_are_caught(planted):
    if not triton.__version__.startswith("3.6"):
        pytest.skip("only Triton 3.6's ptxas serialises this kernel")
    assert planted["unknown turns"] == ["waits for each wgmma"]


def test_products_count_as_serialised_only_if_each_is_awaited():
    overlapping, awaited = (
        "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR8], R24 ;\n",
        "HGMMA.64x128x16 R24, gsb0 ;\n",
    )
    assert serialised(4 * awaited) and not serialised(3 * overlapping + awaited)


def test_the_weight_gradient_is_built_for_a_known_number_of_turns():
    """On any release, this is what keeps its products overlapping on Triton 3.6."""
    assert "constexpr" in weight_grad._weight_grad.fn.__annotations__["TURNS"]
