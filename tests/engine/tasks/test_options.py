"""The options of the step, together: each kind of step traces, compiles and resumes as the plain one does."""

from functools import partial

import pytest
import torch

import ganforge
from bench import workload
from ganforge.config import recipe
from ganforge.runs.folder import Run
from ganforge.runtime.compiling import compile_step, trace
from ganforge.tasks.task import Variant

SMALL = {"size": 16, "channels": 3, "width": 8, "latent": 12, "batch": 2}
PLAIN = {"critic": "none", "codes": False, "deep": False, "muon_g": 0, "standardise": False}
EVERYTHING = {
    "smooth": True, "d_norm": "spectral", "loss": "relativistic", "penalty": "r1", "penalty_every": 3,
    "label_flip": 0.2, "augment": ("colour", "shift", "cutout"), "d_updates": 2, "g_updates": 2, "flip": True,
}  # fmt: skip
OPTIONS = {
    "default": {"critic": "none", "deep": False},
    "critic": {"critic_after_images": 0, "conditional": True, "deep": False},
    "everything": EVERYTHING | PLAIN | {"conditional": True, "energy_weight": 5, "batch": 4},
    "wgan": PLAIN | {"loss": "wasserstein", "penalty": "gp", "d_norm": "batch"},
    "dcgan-5x5": {"accumulate": 2, "conditional": True},
    "dcgan-3x3": {},
    "aid": PLAIN | {"aid": "resnet18", "simultaneous": True, "label_flip": 0.2, "penalty": "r1"},
    "resnet-wgan": {"clip": 0.5},
    "colorize": {"encoder": "none"},
    "colorize-lsgan": {},
    "paint": {"critic": "none"},
    "semi": {"labelled_batch": 2, "flip": True},
    "semi-photos": {"labelled_batch": 2, "adversarial_weight": 0.1},
    "ss-dcgan": {"labelled_batch": 2, "g_updates": 2},
    "translate": {"augment": ("colour", "cutout"), "dropout": 0.1, "penalty": "r1"},
}


def config_of(options):
    """`options` are settings for the default recipe, or a name in `OPTIONS`, which may be a recipe's too."""
    name = options if options in list(recipe.built_in()) else "dcgan"
    return workload.of_recipe(
        name, **SMALL | (OPTIONS.get(options, {}) if isinstance(options, str) else options)
    )


def task_of(options, device="cpu", dtype=torch.float32, kernels="cpu"):
    task = workload.task(config_of(options), device, dtype, kernels)
    if device != "meta":
        task.draw(torch.Generator(device).manual_seed(0))
    return task


@pytest.mark.parametrize("kernels", ["cpu", "triton"])
@pytest.mark.parametrize("name", OPTIONS)
def test_no_variant_reads_back_or_draws(name, kernels):
    task = task_of(name, "meta", torch.bfloat16, kernels)
    for variant in task.variants():
        nodes = trace(partial(task.step, *variant)).graph.nodes
        ops = [node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
        names = [op.name() for op in ops]
        assert names.count("ganforge::adam") == 1 + variant.update_g * task.config.g_updates
        assert ("ganforge::chain_backward" in names) == (kernels == "triton")
        groups = [node.args[-1] for node in nodes if node.target == torch.ops.aten.convolution.default]
        assert kernels != "triton" or 1 not in groups  # all but depthwise layers are on the kernels
        assert "aten::_local_scalar_dense" not in names
        assert not any(torch.Tag.nondeterministic_seeded in op.tags for op in ops)


@pytest.mark.parametrize(
    ("name", "backend"), [(name, "inductor" if name == "default" else "aot_eager") for name in OPTIONS]
)
def test_the_fullest_step_compiles_as_one_graph(name, backend):
    (eager, task), graphs = (task_of(name) for _ in "ab"), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    for each in (eager, task):  # Adam's first updates would magnify a rounding to a whole step
        for optimizer in each.optimizers.values():
            optimizer.scalars["lr"].zero_()
    fullest = task.variants()[-1]
    compile_step(partial(task.step, *fullest), counting)()  # tracing takes the first step
    eager.step(*fullest)
    eager.step(*fullest)
    assert len(graphs) == 1
    torch.testing.assert_close(task.tensors(), eager.tensors(), rtol=1e-3, atol=1e-4)


@pytest.mark.triton
@pytest.mark.parametrize("name", OPTIONS)
def test_the_triton_step_is_the_plain_one(name, kernel_device):
    dtype, tolerance = (torch.bfloat16, 0.4) if kernel_device.type == "cuda" else (torch.float32, 1e-3)
    fused, plain = (task_of(name, kernel_device, dtype, each) for each in ("triton", "torch"))
    for task in (fused, plain):
        task.optimizers["d"].scalars["lr"].zero_()
        task.step(*task.variants()[-1])
    for net in "dg":
        found, truth = (
            torch.cat([m.flatten() for m in t.optimizers[net].moments().values()]) for t in (fused, plain)
        )
        assert (found - truth).norm() < tolerance * truth.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernels", ["torch", "cpu"])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_precision_trains(name, kernels, dtype):
    task = task_of(name, "cpu", dtype, kernels)
    for _ in range(20):  # fp16 first lowers its loss scale
        task.step(*task.variants()[-1])
        if all(each.scalars["updates"] > 2 for each in task.optimizers.values()):
            break
    assert task.metrics.isfinite().all() and all(each.flat[1].any() for each in task.optimizers.values())


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted({*OPTIONS, *recipe.built_in()}))
def test_every_variant_is_captured(name):
    config = config_of(name).updated({"batch": 16})
    stepper = workload.stepper(config, workload.batches(config, "cuda"))
    for _ in range(8):
        stepper.step()
    assert stepper.plan.graph and stepper.plan.compile and not stepper.plan.failures
    assert stepper.task.metrics.isfinite().all()


@pytest.mark.parametrize(("d_updates", "g_updates", "expected"), [(1, 1, 6), (3, 1, 2), (1, 2, 12)])
def test_update_ratios(d_updates, g_updates, expected):
    task = task_of({"d_updates": d_updates, "g_updates": g_updates})
    for step in range(6):
        task.step(*task.variant(step))
    assert [task.optimizers[net].scalars["updates"] for net in "dg"] == [6, expected]


def test_only_a_short_warm_up_is_too_brief_to_compile():
    for images, expected in ((100, [True, False]), (10**6, [False, False])):
        task = task_of({"critic_after_images": images}, "meta")
        assert [task.is_brief(variant) for variant in task.variants()] == expected


def test_a_lazy_penalty_has_its_own_variant():
    task = task_of(PLAIN | {"penalty": "r1", "penalty_every": 4})
    assert [task.variant(step).penalise for step in range(5)] == [True, False, False, False, True]
    assert task.variants() == [Variant(False, True), Variant(True, True)]


def test_a_run_with_every_option_resumes_exactly(pictures, tiny, tmp_path):
    whole = ganforge.train(pictures, tmp_path / "whole", steps=8, **tiny | EVERYTHING)
    broken = ganforge.train(pictures, tmp_path / "broken", steps=3, **tiny | EVERYTHING)
    ganforge.resume(broken, steps=8)
    torch.testing.assert_close(Run(broken).load()[1], Run(whole).load()[1], rtol=0, atol=0)
