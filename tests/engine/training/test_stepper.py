from dataclasses import replace

import pytest
import torch

from bench import workload
from ganforge.base.errors import UserError
from ganforge.kernels import race
from ganforge.kernels.shapes import Tile
from ganforge.runtime import plan as plan_module
from ganforge.runtime.plan import Plan, choose_plan
from ganforge.tasks.task import TrainingData
from ganforge.training import checks
from ganforge.training import stepper as stepper_module
from ganforge.training.stepper import Start, Stepper

TINY = {"size": (16, 16), "width": 8, "latent": 12, "batch": 4, "flip": True, "ema_half_life_images": 40}


def make(device="cpu", stored=None, **changes):
    config = workload.config(**TINY | changes)
    return Stepper(config, TrainingData(workload.batches(config, device)), Start(plan=stored))


def after(stepper, steps):
    for _ in range(steps):
        stepper.step()
    return stepper.state()


def assert_same(a, b):
    assert a.keys() == b.keys()
    assert [name for name in a if not torch.equal(a[name], b[name])] == []


def assert_follows(found, truth, start, tolerance):
    """Each kind of state has moved as the truth did."""
    for kind in ("g.master", "d.master", "g.average", "g.buffer", "d.buffer", "metrics"):
        a, b, zero = (
            torch.cat([t.flatten() for n, t in s.items() if n.startswith(kind)])
            for s in (found, truth, start)
        )
        assert (a - b).norm() < tolerance * (b - zero).norm(), kind


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_exact(precision):
    halfway, resumed = after(make(precision=precision), 3), make(precision=precision)
    resumed.load(halfway)
    resumed.model()  # pictures change no training state
    assert_same(after(resumed, 3), after(make(precision=precision), 6))


def test_state_opens_in_another_precision():
    state, other = after(make(precision="fp32"), 2), make(precision="fp16")
    other.load(state)
    assert_same({name: t for name, t in other.state().items() if name in state}, state)


def test_the_callers_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    stepper = make()
    stepper.step()
    stepper.model()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # fp16 overflows while its loss scale settles
def test_a_run_through_the_kernels_follows_the_reference(kernel_device, kernel_dtype):
    precision = {dtype: name for name, dtype in plan_module.DTYPES.items()}[kernel_dtype]
    fused, plain = (
        make(kernel_device, precision=precision, kernels=kernels) for kernels in ("triton", "torch")
    )
    start = plain.state()
    assert_follows(after(fused, 5), after(plain, 5), start, 1e-3 if precision == "fp32" else 0.3)


def test_inductor_follows_eager():
    compiled, eager = make(precision="fp32", compile=True), make(precision="fp32")
    assert compiled.plan.compile
    assert_same(compiled.state(), start := eager.state())
    assert_follows(after(compiled, 4), after(eager, 4), start, 1e-3)


def test_a_wrong_compiled_step_is_caught(monkeypatch):
    monkeypatch.setattr(stepper_module, "compile_step", lambda step: lambda: None)
    with pytest.raises(UserError, match="differs from plain PyTorch's by 100%"):
        make(compile=True)
    stored = replace(make().plan, compile=True)  # chosen by the rule, not by name
    stepper = make(stored=stored)
    assert not stepper.plan.compile and "without compiling" in stepper.plan.failures[0]
    assert_same(after(stepper, 2), after(make(), 2))


def test_a_fault_inside_a_compiled_step_keeps_its_name():
    calls = []

    @torch.library.custom_op("test::second_call_fails", mutates_args=["x"])
    def second_call_fails(x: torch.Tensor) -> None:
        calls.append(None)
        if len(calls) > 1:
            raise RuntimeError("planted")

    x = torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"^planted"):
        stepper_module.compile_step(lambda: second_call_fails(x), "aot_eager")()


def test_a_plan_is_reused_only_on_its_hardware():
    stored = replace(
        make().plan, precision="fp16", verdicts={"up": race.Verdict(Tile("gather", 64, 64, 64), 1.0, 2.0)}
    )
    assert Plan.from_json(stored.to_json()) == stored
    assert make(stored=stored).plan == stored
    assert make(stored=replace(stored, hardware="another")).plan == make().plan


def test_threads_follow_the_machine_not_an_earlier_run(monkeypatch):
    monkeypatch.setattr(plan_module, "_TORCH_THREADS", 4)
    monkeypatch.setattr(plan_module, "core_count", lambda: 2)
    make(threads=1)
    roomy = make().plan
    assert roomy.threads == 2
    monkeypatch.setattr(plan_module, "core_count", lambda: 1)
    assert make(stored=roomy).plan.threads == 1


def test_a_path_asked_for_by_name_must_exist(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"compile=true cannot be used: no compiler"):
        choose_plan(workload.config(compile=True), torch.device("cpu"), None, None)


def test_training_needs_no_triton(python):
    script = """
import sys
sys.modules["triton"] = None
from bench import workload
config = workload.config(size=(8, 8), width=4, batch=2)
stepper = workload.stepper(config, workload.batches(config, "cpu"))
stepper.step()
print(stepper.plan.kernels, round(stepper.metrics()["loss_d"]))
"""
    assert python("-c", script).split() == ["cpu", "1"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_replay_is_the_eager_step_and_resumes_exactly(kernels):
    replayed = make("cuda", kernels=kernels, deterministic=True)
    eager = make("cuda", replace(replayed.plan, graph=False), deterministic=True)
    assert replayed.plan.graph and replayed.plan.kernels == kernels
    halfway, end = after(replayed, 150), after(replayed, 150)  # past a refill of the data order
    assert_same(after(eager, 300), end)
    resumed = make("cuda", replayed.plan, deterministic=True)
    resumed.load(halfway)
    assert_same(after(resumed, 150), end)
    make().load(end)


@pytest.mark.gpu
def test_the_full_size_step_repeats_bit_for_bit():
    settings = {
        "size": (64, 64),
        "width": 64,
        "latent": 100,
        "batch": 32,
        "kernels": "triton",
        "deterministic": True,
    }
    stepper = make("cuda", **settings)
    start, first = stepper.state(), after(stepper, 200)
    stepper.load(start)
    assert_same(after(stepper, 200), first)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_compiled_step_is_one_graph_launch(precision):
    compiled, eager = (
        make("cuda", compile=flag, precision=precision, kernels="triton") for flag in (True, False)
    )
    start = eager.state()
    assert_follows(after(compiled, 5), after(eager, 5), start, 0.3)
    with torch.profiler.profile() as profiler:
        compiled.step()
    assert [event.name for event in profiler.events()].count("cudaGraphLaunch") == 1


@pytest.mark.gpu
def test_a_wrong_kernel_is_left_out_or_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("ganforge.kernels.weight_grad.run", lambda job, tile, a, b, out: out.zero_())
    plan = make("cuda").plan
    assert plan.kernels == "triton" and plan.failures[0].startswith("left out of weight")
    assert all(verdict.tile is None for name, verdict in plan.verdicts.items() if name.startswith("weight"))
    with pytest.raises(UserError, match="left out of weight"):
        make("cuda", kernels="triton")


@pytest.mark.triton
def test_a_race_is_run_once_and_read_back_whole(monkeypatch, tmp_path):
    verdicts = {
        "up": race.Verdict(Tile("gather", 64, 64, 64), 1.0, 2.0),
        "down": race.Verdict(None, None, 3.0, ("x",)),
    }
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for outcome in (verdicts, {}):
        monkeypatch.setattr(checks, "race", lambda *_, outcome=outcome: outcome)
        assert checks.cached_race([], torch.device("cpu"), forced=False, seconds=1) == verdicts
