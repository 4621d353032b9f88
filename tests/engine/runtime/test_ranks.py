"""Several processes on one run, over gloo on the loopback interface."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import ganforge
from bench import workload
from ganforge import UserError
from ganforge.runs.folder import Run
from ganforge.runtime.compiling import compile_step, trace
from ganforge.runtime.plan import Plan, common
from ganforge.runtime.ranks import Ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and loopback name")
SCRIPT = Path(__file__).with_name("on_each_rank.py")
SGD = {"optimizer": "sgd", "lr_g": 0.05, "lr_d": 0.05}  # Adam would magnify a rounding to a whole step
NOISY = {"flip": True, "dropout": 0.1, "label_flip": 0.2, "penalty": "gp", "warp_shift": 0.1}
RECIPES = list(ganforge.recipes())


def torchrun(*arguments, **options):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def weights(run, step="last"):
    return {
        name: t for name, t in Run(run).load(step)[1].items() if ".master." in name or ".average." in name
    }


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory, classes, marked, tiny):
    """Two torchrun nodes, with a folder and a cache each, go through many runs."""
    root, settings = tmp_path_factory.mktemp("nodes"), {}
    (pairs := root / "pairs").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 16, 32, 3), np.uint8)):
        Image.fromarray(pixels).save(pairs / f"{number}.png")
    base = tiny | {"data": str(classes), "size": 16, "steps": 4}
    special = {
        "colorize": {"encoder": "none"},
        "translate": {"data": str(pairs)},
        "paint": {"data": str(marked)},
    }
    settings = {name: base | {"recipe": name} | special.get(name, {}) for name in RECIPES}
    settings["translate"] |= {"pairs": "left-right"}
    settings["semi"] |= {"labels": 4, "confidence": 0, "batch": None}
    settings["semi-photos"] |= {"labels": 4, "confidence": 0, "batch": None}
    settings["split"] = base | SGD | NOISY | {"conditional": True, "loader": "cache"}
    settings["own"] = {k: v for k, v in base.items() if k != "width"} | SGD | NOISY | {"size": 8}
    settings["half"], settings["fp16"] = (
        settings["semi"] | {"steps": 2},
        base | {"precision": "fp16", "steps": 12},
    )
    jobs = [("train", each | {"out": name}) for name, each in settings.items()]
    jobs += [("resume", {"run": "half", "steps": 4}), ("resume", {"run": "half"})]
    jobs += [("resume", {"run": "alone", "steps": 4})]
    jobs += [("train", settings["split"] | {"out": "tuned", "from_run": "split"})]
    (root / "jobs.json").write_text(json.dumps(jobs))
    ganforge.train(out=root / "0/alone", **settings["split"] | {"steps": 2})
    (root / "1").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    nodes = [
        torchrun(
            "--nnodes=2", f"--node-rank={node}", *where, SCRIPT, root / "jobs.json", cwd=root / str(node),
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "GANFORGE_CACHE": str(root / f"cache{node}")},
        )
        for node in range(2)
    ]  # fmt: skip
    said = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], "\n".join(said)
    return root, settings, said


@pytest.mark.xdist_group("nodes")
class TestTwoNodes:
    @pytest.mark.parametrize("name", [*RECIPES, "own", "fp16", "alone", "tuned"])
    def test_the_ranks_keep_identical_weights(self, two_nodes, name):
        run = Run(two_nodes[0] / "0" / name)
        first, second = run.rows()[-1]["weight_hashes"]
        state, name = run.load()[1], next(iter(run.load("last", "d.m.")[1]))
        assert first == second and state.get(f"d.momentum.{name}", state[f"d.m.{name}"]).any()

    def test_only_rank_0_writes_or_speaks(self, two_nodes):
        root, _, said = two_nodes
        assert not list((root / "1").iterdir()) and list((root / "cache1/decoded").iterdir())
        assert ["Training " in each for each in said] == [True, False]

    def test_without_batch_norm_they_match_one_process(self, two_nodes, tmp_path):
        root, settings, _ = two_nodes
        nets = runpy.run_path(SCRIPT)["without_batch_norm"]()
        alone = ganforge.train(out=tmp_path, **settings["own"] | nets | {"keep_checkpoints": 9})
        torch.testing.assert_close(weights(root / "0/own"), weights(alone), rtol=0, atol=1e-6)
        assert all(
            (t - weights(alone, 0)[name]).abs().max() > 1e-4
            for name, t in weights(alone).items()
            if t.dim() > 1
        )

    def test_with_it_they_match_a_batch_in_two_passes(self, two_nodes, tmp_path):
        root, settings, _ = two_nodes
        alone = ganforge.train(out=tmp_path, accumulate=2, **settings["split"])
        torch.testing.assert_close(weights(root / "0/split"), weights(alone), rtol=0, atol=1e-6)
        for key in ("images", "loss_d", "loss_g"):
            assert Run(root / "0/split").rows()[-1][key] == pytest.approx(
                Run(alone).rows()[-1][key], rel=1e-4
            )

    def test_resume_is_exact_and_the_default_batches_grow(self, two_nodes):
        half, whole = (Run(two_nodes[0] / "0" / name) for name in ("half", "semi"))
        torch.testing.assert_close(weights(half.path), weights(whole.path), rtol=0, atol=0)
        assert (whole.load()[0].config.batch, whole.load()[0].config.labelled_batch) == (2 * 96, 2 * 32)

    def test_a_run_resumes_with_another_number_of_ranks(self, two_nodes, tmp_path):
        run = Run(shutil.copytree(two_nodes[0] / "0/alone", tmp_path / "run"))
        assert run.load()[0].ranks == 2
        ganforge.resume(run.path, steps=6)
        assert run.load()[0].config.accumulate == 2  # each pass is what a rank had
        assert (run.load()[0].ranks, run.rows()[-1]["images"]) == (1, 24)


@pytest.fixture
def pair(pictures, tiny, tmp_path):
    """Starts `--gpus 2` on an endless run, and gives both processes once it trains."""
    started = []

    def start(**environment):
        flags = [f"--set={key}={value}" for key, value in tiny.items() if key != "device"]
        command = [sys.executable, "-m", "ganforge", "train", pictures, "--out", tmp_path, "--gpus=2", *flags]
        first = subprocess.Popen(
            [*command, "--device=cpu"], stderr=subprocess.PIPE, text=True, env=os.environ | environment
        )
        started.append(psutil.Process(first.pid))
        while first.poll() is None and len(Run(tmp_path).rows()) < 2:
            time.sleep(0.05)
        started.extend(
            each for each in started[0].children() if "ganforge.training.follower" in each.cmdline()
        )
        return first, started[1]

    yield start
    for each in started:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def test_a_signal_to_any_rank_saves_and_stops_all(pair, tmp_path):
    first, second = pair()
    second.send_signal(signal.SIGHUP)
    assert "Traceback" not in first.communicate(timeout=60)[1] and first.returncode == 128 + signal.SIGHUP
    last = Run(tmp_path).rows()[-1]
    assert Run(tmp_path).load()[0].step == last["step"] > 0 and len(set(last["weight_hashes"])) == 1
    assert not second.is_running()


@pytest.mark.parametrize(
    ("how", "message"), [(signal.SIGKILL, "another rank has stopped"), (signal.SIGSTOP, "has not heard from")]
)
def test_a_dead_or_frozen_rank_is_a_message_and_no_hang(pair, how, message, tmp_path):
    first, second = pair(GANFORGE_RANK_TIMEOUT="6")
    second.send_signal(how)
    assert first.wait(60) == 2
    with suppress(psutil.NoSuchProcess):
        second.kill()
    assert message in (said := first.stderr.read()) and "Traceback" not in said
    assert ganforge.load(ganforge.resume(tmp_path, steps=Run(tmp_path).load()[0].step + 1)).step > 0


def test_the_others_leave_when_rank_0_is_killed(pair):
    first, _ = pair()
    first.kill()
    assert "Traceback" not in first.communicate(timeout=60)[1]  # the pipe closes once both have gone


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpus": 0}, "--gpus must be a whole number"),
        ({"gpus": 200, "device": None}, "--gpus is 200, but PyTorch sees"),
        ({"gpus": 2, "batch": 5}, "batch is 5, which 2 ranks cannot share equally"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(change, message, pictures, tiny, tmp_path):
    with pytest.raises(UserError, match=message):
        ganforge.train(pictures, tmp_path / "run", steps=1, **tiny | change)
    assert not list(tmp_path.iterdir()) and not torch.distributed.is_initialized()
    assert not any(
        "ganforge.training.follower" in each.cmdline()
        for each in psutil.Process().children()
        if each.status() != "zombie"
    )


def test_each_gradient_is_averaged_once_inside_the_compiled_step():
    config = workload.of_recipe("semi", size=16, width=8, batch=4, labelled_batch=2)
    eager, task = (workload.task(config, "cpu", torch.float32, "cpu", Ranks(group=object())) for _ in "ab")
    for each in (eager, task):
        each.draw(torch.Generator().manual_seed(0))
        for optimizer in each.optimizers.values():
            optimizer.scalars["lr"].zero_()
    names = [str(node.target) for node in trace(eager.step).graph.nodes]
    assert names.count("ganforge.averaged.default") == 3  # G, D, and the shares of the guesses
    eager.step()
    compile_step(partial(task.step), "aot_eager")()
    torch.testing.assert_close(task.tensors(), eager.tensors(), rtol=1e-3, atol=1e-4)


def test_the_ranks_agree_on_what_all_can_do():
    full = Plan("a GPU", "bf16", "triton", True, True, 1)
    less = replace(full, kernels="torch", compile=False, notes=("why",))
    assert common([full, less], full) == common([full, less], less) == less
    with pytest.raises(UserError, match="suits bf16 and fp16"):
        common([full, replace(full, precision="fp16")], full)


@pytest.mark.gpu
def test_nccl_is_captured_with_one_rank(pictures, tmp_path):
    flags = [
        "--size=16",
        "--steps=20",
        "--set=width=16",
        "--set=deterministic=true",
        "--out",
        tmp_path / "run",
    ]
    process = torchrun("--standalone", "--local-addr=127.0.0.1", "-m", "ganforge", "train", pictures, *flags)
    said = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and "one CUDA graph" in said, said
    alone = ganforge.train(pictures, tmp_path / "alone", size=16, steps=20, width=16, deterministic=True)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(alone), rtol=0, atol=0)
