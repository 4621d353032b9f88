import pytest
import torch

from bench import workload
from bench.speed.stock import Level, Stock
from ganforge.runtime.compiling import compile_step, trace

TINY = {"size": (16, 16), "width": 8, "latent": 12, "batch": 16, "flip": True, "ema_half_life_images": 160}


def run(task, steps, step=None):
    rng = torch.Generator().manual_seed(task.config.seed + 1)
    for _ in range(steps):
        task.draw(rng)
        (step or task.step)()
    return task


@pytest.mark.parametrize("level", [Level(), Level(tuned=True)])
def test_a_dcgan_2015_step_is_the_plain_pytorch_step(level, float64):
    config = workload.config(batch=4)
    task = run(workload.task(config, "cpu", float64, "cpu"), 1)
    stock = Stock(level, config, task.batches, float64)
    stock.step()
    torch.testing.assert_close(task.metrics[:2], stock.losses.double(), rtol=1e-5, atol=0)
    for name, net in (("g", stock.g), ("d", stock.d)):
        ours = task.optimizers[name]
        for found, truth in zip(ours.row("m").values(), stock.moments(name), strict=True):
            assert (found - truth).norm() < 1e-4 * truth.norm()
        for found, truth in zip(ours.weights, net.parameters(), strict=True):
            assert (found - truth).abs().mean() < 1e-4 * config.lr_g  # the update moved each by the rate
        torch.testing.assert_close(list(ours.net.buffers()), list(net.buffers()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernels", ["torch", "cpu", "triton"])
def test_the_step_reads_nothing_back_and_draws_nothing(kernels, dtype):
    graph = trace(
        workload.task(workload.config(**TINY), "meta", dtype, kernels).step
    )  # meta has no values to read
    ops = [node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    names = [op.name() for op in ops]
    assert names.count("ganforge::adam") == 2 and names.count("ganforge::chain_backward") == 3 * (
        kernels == "triton"
    )
    assert "aten::_local_scalar_dense" not in names
    assert not any(torch.Tag.nondeterministic_seeded in op.tags for op in ops)


@pytest.mark.parametrize("kernels", ["torch", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_the_step_compiles_as_one_graph(kernels, kernel_device):
    dtype, graphs = torch.float16 if kernels == "triton" else torch.float32, []
    eager, task = (
        workload.task(workload.config(**TINY | {"batch": 2}), kernel_device, dtype, kernels) for _ in "ab"
    )

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for optimizer in (*eager.optimizers.values(), *task.optimizers.values()):
        optimizer.scalars.get("scale", torch.ones(())).fill_(16)  # so that no update is skipped
    eager.latents = task.latents.normal_()
    step = compile_step(task.step, backend)  # tracing takes the first step
    step()
    step()
    for _ in range(3):
        eager.step()
    assert len(graphs) == 1
    torch.testing.assert_close(task.tensors(), eager.tensors(), rtol=1e-3, atol=1e-4)


def test_no_gradient_is_wasted():
    from bench.speed.ceiling import step_flops

    large, thin, latent, logit = (
        2 * 128 * n for n in (16 * 16 * 128 * 1024, 32 * 32 * 64 * 48, 100 * 8192, 8192)
    )
    assert step_flops(workload.config()) == 33 * large + 9 * thin + 2 * latent + 8 * logit


def test_the_average_has_the_half_life_asked_for():
    task = workload.task(workload.config(**TINY), "cpu", torch.float32, "cpu")
    optimizer = task.optimizers["g"]
    optimizer.scalars["updates"].fill_(10_000)
    optimizer.scalars["lr"].zero_()
    optimizer.flat[3] += 1
    run(task, 10)
    torch.testing.assert_close(optimizer.flat[3] - optimizer.flat[0], torch.full_like(optimizer.flat[0], 0.5))


def test_the_shipped_generator_has_statistics_of_its_own():
    task = run(workload.task(workload.config(**TINY), "cpu", torch.float32, "cpu"), 30)
    task.optimizers["g"].flat[3] *= 3  # now far from the weights that training's statistics describe
    net, latents = task.generator(), torch.randn(2000, 12, generator=torch.Generator().manual_seed(0))
    shipped, with_batch_statistics = net(latents), net.train()(latents)
    assert (shipped - with_batch_statistics).norm() < 0.1 * with_batch_statistics.norm()


def test_fp16_skips_an_overflow_and_lowers_its_scale():
    task = workload.task(workload.config(**TINY), "cpu", torch.float16, "cpu")
    d = task.optimizers["d"]
    before = d.flat.clone()
    d.scalars["scale"].fill_(2.0**24)
    run(task, 1)
    assert torch.equal(d.flat, before) and d.scalars["scale"] == 2.0**23 and d.scalars["updates"] == 0
    d.scalars["scale"].fill_(8)
    d.scalars["calm"].fill_(1999)
    run(task, 1)
    assert not torch.equal(d.flat, before) and d.scalars["scale"] == 16 and d.scalars["updates"] == 1
