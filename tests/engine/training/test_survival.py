"""Whatever ends a run, it opens afterwards."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import ganforge
from ganforge import UserError
from ganforge.runs import checkpoint
from ganforge.runs.folder import Run
from ganforge.training.stepper import Stepper

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and resource limits")
LIMITED = """
import resource, sys, psutil, ganforge.cli, ganforge.training.rank, ganforge.training.loop
kind, room = sys.argv.pop(1), int(sys.argv.pop(1))
room += psutil.Process().memory_info().vms * (kind == "RLIMIT_AS")
resource.setrlimit(getattr(resource, kind), (room, room))
ganforge.cli.main()
"""


def limited(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", LIMITED, *map(str, arguments)], text=True, capture_output=True
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


@linux
def test_killed_runs_end_as_unbroken_ones(python, classes, tmp_path):
    call = f"survival.kills(8, pathlib.Path({str(tmp_path)!r}), {str(classes)!r})"
    tally = json.loads(
        python("-c", f"import json, pathlib; from bench.checks import survival; print(json.dumps({call}))")
    )
    assert tally["kills"] == 8


def test_any_damaged_byte_of_a_checkpoint_is_named_or_harmless(trained_copy):
    path, rng = Run(trained_copy).saved()[20], np.random.default_rng(0)
    whole, (header, tensors), named = path.read_bytes(), checkpoint.read(path), 0
    for place, bit in zip(rng.integers(len(whole), size=300), rng.integers(8, size=300), strict=True):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            found = checkpoint.read(path)
        except UserError as error:
            named += str(error).startswith(str(path))
        else:
            assert found[0] == header
            torch.testing.assert_close(found[1], tensors, rtol=0, atol=0)
    assert named > 290


@linux
def test_a_write_that_really_fails_leaves_the_run_whole(trained, trained_copy):
    room = Run(trained_copy).saved()[20].stat().st_size // 2
    said = limited("RLIMIT_FSIZE", room, "resume", trained_copy, "--steps=25")
    assert "File too large" in said and "checkpoint of step 20 is kept" in said
    assert sorted(os.listdir(trained_copy / "checkpoints")) == sorted(os.listdir(trained / "checkpoints"))
    steps = [row["step"] for row in Run(ganforge.resume(trained_copy, steps=25)).rows()]
    assert steps == sorted({*steps, 25})


@linux
def test_running_out_of_memory_names_the_cure(pictures, tmp_path):
    flags = ["--size=128", "--batch=8192", "--steps=1", "--device=cpu", "--set=threads=1", "--out", tmp_path]
    said = limited("RLIMIT_AS", 1_500_000_000, "train", pictures, *flags)
    assert "out of memory on cpu" in said and "accumulate" in said


def test_so_does_a_gpus_error_in_the_middle_of_a_run(trained_copy, monkeypatch):
    def step(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stepper, "step", step)
    with pytest.raises(UserError, match=r"out of memory.*step 20 is kept. Free some"):
        ganforge.resume(trained_copy, steps=30)


def test_a_huge_rate_under_fp16_with_a_penalty_stops_for_good(pictures, tiny, tmp_path):
    wild = {
        "precision": "fp16",
        "penalty": "r1",
        "loss": "wasserstein",
        "optimizer": "sgd",
        "lr_d": 1,
        "lr_g": 1,
    }
    with pytest.raises(UserError, match=r"not finite.*checkpoint of step \d+ is kept"):
        ganforge.train(pictures, tmp_path, steps=2000, **tiny | wild)
    assert all(tensor.isfinite().all() for tensor in Run(tmp_path).load()[1].values())
    assert all(np.isfinite(list(row.values())).all() for row in Run(tmp_path).rows())


def test_a_long_run_keeps_few_checkpoints_and_ever_fewer_grids(trained_copy):
    ganforge.resume(trained_copy, steps=150, checkpoint_every_steps=1, keep_checkpoints=1)
    run = Run(trained_copy)
    assert len(run.saved()) <= 2 and max(run.grids()) == 150
    assert 10 <= sum(step > 100 for step in run.grids()) <= 15
