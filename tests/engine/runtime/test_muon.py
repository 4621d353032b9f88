import pytest
import torch

from bench import workload
from ganforge.runtime import muon
from ganforge.runtime.compiling import compile_step


def task_of(dtype=torch.float32, **changes):
    config = workload.of_recipe("semi-photos", size=8, width=4, batch=8, labelled_batch=4, **changes)
    task = workload.task(config, "cpu", dtype, "cpu")
    task.draw(torch.Generator().manual_seed(0))
    return task


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (9, 9)])
def test_singular_values_are_evened_out_and_their_directions_kept(shape):
    rng = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=rng), full_matrices=False)
    values = 1e-6 * torch.logspace(0, -1.3, min(shape))
    found = left.T @ muon.orthogonalised(left * values @ right, torch.float32) @ right.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < found.diag().min() <= found.diag().max() < 1.25


def test_no_gradient_gives_no_step():
    assert not muon.orthogonalised(torch.zeros(3, 4), torch.bfloat16).any()


def test_normed_filters_turn_downhill_by_the_rate_and_adam_moves_only_the_rest():
    d = (task := task_of()).optimizers["d"]
    before = {name: each.clone() for name, each in d.row("master").items()}
    task.step()
    assert list(d.momenta) == [f"blocks.{block}.0.weight" for block in range(6)]
    for name, after in d.row("master").items():
        assert d.row("m")[name].any() == (name not in d.momenta)
        if name in d.momenta:
            moved = after - before[name] * len(after) ** 0.5 / before[name].norm()
            assert 0.3 < moved.norm() / after.norm() / (10 * 2e-3) < 1.25
            assert (moved * d.momenta[name]).sum() < 0
            assert after.equal(d.net.get_parameter(name))


def test_an_overflow_in_fp16_leaves_filters_and_momenta_as_they_were():
    d = (task := task_of(torch.float16)).optimizers["d"]
    d.scalars["scale"].fill_(64)
    task.step()
    before = {name: (d.row("master")[name].clone(), each.clone()) for name, each in d.momenta.items()}
    d.scalars["scale"].fill_(2.0**24)
    task.step()
    assert d.scalars["updates"] == 1
    for name, (master, momentum) in before.items():
        assert momentum.any() and momentum.equal(d.momenta[name])
        assert torch.cosine_similarity(master.flatten(), d.row("master")[name].flatten(), 0) > 1 - 1e-6


def test_compiled_it_takes_the_same_steps_with_the_same_teacher():
    eager, task = (task_of(confidence=0, optimizer="sgd") for _ in "ab")
    for each in (eager, task):
        each.optimizers["d"].scalars["updates"].fill_(5000)  # so that the average lags
    compile_step(task.step, "aot_eager")()  # tracing takes the first step
    eager.step()
    eager.step()
    torch.testing.assert_close(task.tensors(), eager.tensors(), rtol=1e-3, atol=1e-4)
    assert len(task.variants()) == 1
