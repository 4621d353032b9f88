"""The GPU path's host code, on the null GPU. CI runs a slice, and `make kernel-check` all of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.speed.racing import stock_levels
from ganforge.config import recipe

HERE, UNAVAILABLE = Path(__file__).parent, 77
PATHS = {"H100": ("bf16", "triton"), "4090": ("bf16", "triton"), "T4": ("fp16", "torch")}
SMALL = {"size": 16, "width": 16, "batch": 16}
exhaustive = pytest.mark.exhaustive


def on(chip, scenario, *arguments):
    command = [HERE / "run.py", chip, HERE / "scenarios.py", scenario, *map(json.dumps, arguments)]
    done = subprocess.run([sys.executable, *command], text=True, capture_output=True)
    if done.returncode == UNAVAILABLE:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr[-6000:]
    print(done.stderr)  # shown if the test fails
    return json.loads(done.stdout)


def assert_whole(chip, names, **settings):
    """Asserts that each recipe trains, resumes and runs with every part of the plan that the chip allows."""
    precision, kernels = PATHS[chip]
    plan = {
        "precision": precision,
        "kernels": kernels,
        "compile": settings.get("compile", False),
        "graph": True,
    }
    whole = plan | {"failures": [], "replayed": True}
    assert on(chip, "recipes", names, settings) == dict.fromkeys(names, whole)


def test_every_recipe_is_captured_on_an_h100():
    assert_whole("H100", list(recipe.built_in()), **SMALL | {"size": 32})


def test_the_default_recipe_compiles_on_a_t4():
    """Its latent is a 1x1 map and its images are grey, so cuDNN may take either for the other layout."""
    assert_whole("T4", ["dcgan"], compile=True, channels=1, critic="none", deep=False, **SMALL)


@exhaustive
@pytest.mark.parametrize("chip", PATHS)
def test_every_recipe_is_captured_at_its_own_size(chip):
    assert_whole(chip, list(recipe.built_in()))


@exhaustive
@pytest.mark.parametrize("chip", ["H100", "T4"])
@pytest.mark.parametrize("name", recipe.built_in())
def test_every_recipe_compiles(name, chip):
    assert_whole(chip, [name], compile=True, **SMALL | {"size": 32})


def test_the_compiled_stock_row_starts():
    assert on("H100", "stock_rows", [name := "+ compile, CUDA graph"], SMALL | {"size": 8})[name] > 20


@exhaustive
@pytest.mark.parametrize("chip", ["H100", "T4"])
def test_every_stock_row_starts(chip):
    levels = stock_levels(cuda=True)
    nodes = on(chip, "stock_rows", list(levels), {})
    assert {name for name in nodes if nodes[name]} == {name for name in levels if levels[name].graph}


@pytest.mark.parametrize("built", [False, pytest.param(True, marks=exhaustive)])
def test_each_schedule_is_captured_and_does_what_it_is_for(built):
    graphs = on("H100", "schedules", built, {})
    plain = graphs["plain"]
    assert graphs["early_launch"] == plain and plain["chain"] == plain["nodes"]
    assert graphs["second_stream"]["nodes"] == plain["nodes"]
    assert graphs["second_stream"]["chain"] <= plain["chain"] - 10
    assert graphs["few_launches"]["nodes"] <= plain["nodes"] - 15


def test_the_variants_of_a_step_share_their_memory():
    (one, alone), (four, together) = on("H100", "pools")
    assert (one, four) == (1, 4) and together < 1.3 * alone


def test_training_can_go_on_after_a_spoiled_capture():
    found = on("H100", "spoiled_captures")
    assert len(found["errors"]) == 2 and found["reserved"] < 2**28
