"""The fused modules against the same layers of torch.nn in float64."""

import copy

import pytest
import torch
from torch import nn

from ganforge.kernels import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU, chain, fuse, passes
from ganforge.kernels.launch import Schedule, chip_of, scheduled
from ganforge.kernels.tiles import candidates

pytestmark = pytest.mark.triton

CASES = {
    "up": (lambda: ConvTransposeBNReLU(20, 12), (3, 20, 3, 5), 1),
    "up-k5-batch-1": (lambda: ConvTransposeBNReLU(16, 8, 5, 2, 2, 1), (1, 16, 4, 4), 1),
    "down-halves": (lambda: ConvBNLeakyReLU(16, 24), (6, 16, 7, 6), 2),
    "many-tiles": (lambda: ConvBNLeakyReLU(1, 4), (5, 1, 64, 64), 1),
    "generator": (
        lambda: BlockChain(
            ConvTransposeBNReLU(10, 16, 4, 1, 0),
            ConvTransposeBNReLU(16, 16),
            ConvBlock(nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Tanh()),
        ),
        (3, 10, 1, 1),
        1,
    ),
    "discriminator": (
        lambda: BlockChain(
            ConvBlock(nn.Conv2d(3, 16, 4, 2, 1), nn.LeakyReLU(0.1)),
            ConvBNLeakyReLU(16, 32),
            ConvBlock(nn.Conv2d(32, 1, 3, bias=False)),
        ),
        (4, 3, 12, 12),
        2,
    ),
}


def pair(make, device):
    """The module, forced onto the kernels, and its float64 twin."""
    torch.manual_seed(0)
    fused = make()  # on the CPU, so that every device gets the same numbers
    with torch.no_grad():
        for tensor in fused.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.3 * torch.rand_like(tensor) * (tensor.dim() == 1)
                tensor.copy_(tensor.bfloat16())  # exact in every type
    plain = copy.deepcopy(fused.to(device)).double()
    fused.kernels, plain.kernels = "triton", "torch"
    return fused, plain


def outcome(module, x, groups=1):
    x = x.clone().requires_grad_()
    out = module(x, groups)
    out.backward(torch.arange(out.numel(), device=x.device).sin().bfloat16().view(out.shape).to(out.dtype))
    return (
        {"out": out, "dx": x.grad}
        | {n: p.grad for n, p in module.named_parameters()}
        | dict(module.named_buffers())
    )


def assert_near(found, truth, dtype, slack=1):
    for name, value in truth.items():
        # Rounding flips a few ReLUs, so a gradient's error is near the root of the type's own.
        eps = torch.finfo(dtype).eps
        smooth = name == "out" or "running" in name or "tracked" in name
        limit = slack * (2e-5 if dtype == torch.float32 else 2 * eps if smooth else 1.5 * eps**0.5)
        assert (found[name].double() - value).norm() <= limit * value.double().norm(), name


def inputs(shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(device)


@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_running_statistics(case, kernel_device, kernel_dtype):
    make, shape, groups = CASES[case]
    (fused, plain), x = pair(make, kernel_device), inputs(shape, kernel_device)
    assert_near(outcome(fused, x.to(kernel_dtype), groups), outcome(plain, x.double(), groups), kernel_dtype)


@pytest.mark.parametrize("form", Schedule._fields)
def test_each_schedule_gives_the_same_results(form, kernel_device, kernel_dtype):
    if form != "few_launches" and kernel_device.type != "cuda":
        pytest.skip("the interpreter has no streams and no dependent launch")

    def make():  # 40 partial sums for its BatchNorm, and two weight gradients that are split
        return BlockChain(ConvBNLeakyReLU(1, 32), ConvBlock(nn.Conv2d(32, 8, 2, 2, bias=False), nn.Tanh()))

    (fused, plain), x = pair(make, kernel_device), inputs((10, 1, 32, 32), kernel_device)
    with scheduled(Schedule(**{form: True})):
        found = outcome(fused, x.to(kernel_dtype))
    assert_near(found, outcome(plain, x.double()), kernel_dtype)


def test_the_copy_engine_takes_a_1x1_map_in_any_strides(kernel_device, kernel_dtype):
    """A conditional D's gradient comes as [N, C, 1, 1], whose strides a tensor map would refuse."""
    if (chip := chip_of(kernel_device)).capability != 90:
        pytest.skip("needs compute capability 9.0")
    used = []

    def by_copy_engine(job):
        used.append(next((tile for tile in candidates(job, chip) if tile.kernel == "tma"), None))
        return used[-1]

    fused, plain = pair(lambda: ConvBlock(nn.Conv2d(16, 16, 2, bias=False)), kernel_device)
    x = inputs((16, 16, 2, 2), kernel_device)
    with passes.choosing(by_copy_engine):
        assert_near(outcome(fused, x.to(kernel_dtype)), outcome(plain, x.double()), kernel_dtype)
    assert used[-1]  # of the pass that takes the gradient back


def test_fused_batch_norm_after_the_library_convolution(kernel_device, kernel_dtype):
    make, shape, groups = CASES["discriminator"]
    (fused, plain), x = pair(make, kernel_device), inputs(shape, kernel_device)
    with passes.choosing(lambda job: None):
        assert_near(
            outcome(fused, x.to(kernel_dtype), groups), outcome(plain, x.double(), groups), kernel_dtype
        )


@pytest.mark.parametrize("case", ["generator", "discriminator"])
@torch.no_grad()
def test_inference_is_one_pass_a_block(case, kernel_device, kernel_dtype, monkeypatch):
    make, shape, _ = CASES[case]
    (fused, plain), x = pair(make, kernel_device), inputs(shape, kernel_device)
    monkeypatch.setattr(chain, "norm", None)
    assert_near({"out": fused.eval()(x.to(kernel_dtype))}, {"out": plain.eval()(x.double())}, kernel_dtype)


def test_variance_is_exact_at_a_large_mean(kernel_device):
    """Multiples of 8 near 1,000 are exact in fp16, so all that can be lost is lost in the statistics."""
    block = ConvBlock(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1, momentum=1.0)).to(kernel_device)
    block.kernels, x = "triton", torch.full((4, 1, 40, 40), 1000.0, device=kernel_device)
    nn.init.ones_(block[0].weight)
    x[::2, :, ::3] += 0.5
    block(x.half())
    assert block[1].running_var.item() == pytest.approx(x.double().var().item(), rel=1e-3)


def test_state_is_that_of_the_sequential_it_replaces():
    stock = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    block, x = ConvTransposeBNReLU(8, 4), torch.randn(2, 8, 3, 3)
    block.load_state_dict(stock.state_dict())
    torch.testing.assert_close(block(x), stock(x))


def test_follows_autocast(kernel_device):
    (fused, plain), x = pair(CASES["up"][0], kernel_device), inputs(CASES["up"][1], kernel_device)
    with torch.autocast(kernel_device.type, torch.float16):
        out = fused(x.float())
    assert out.dtype == torch.float16
    assert_near({"out": out}, {"out": plain(x.double())}, torch.float16)


def test_compiles_without_a_break_for_any_batch(kernel_device):
    fused, plain = pair(CASES["up"][0], kernel_device)
    fused.compile(fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        x = inputs((batch, 20, 3, 3), kernel_device)
        assert_near(outcome(fused, x.half()), outcome(plain, x.double()), torch.float16)


def test_ops_keep_their_contracts(kernel_device):
    settings, (weight, *affine), running = (
        ConvBNLeakyReLU(8, 8).to(kernel_device).requires_grad_(False).describe()
    )
    x, parameters = inputs((2, 4, 4, 8), kernel_device).half(), [weight.half(), *affine]
    settings = list(map(float, settings))
    results = list(chain.chain_forward(x, parameters, running, settings, 1))
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(chain.chain_forward, (x, parameters, running, settings, 1), test_utils=checks)
    torch.library.opcheck(chain.chain_infer, (x, parameters, running, settings))
    backward = (results[0].clone(), x, results, parameters, settings, 1, True, True)
    torch.library.opcheck(chain.chain_backward, backward, test_utils=checks)


@pytest.mark.parametrize("kernels", ["triton", "cpu"])
def test_a_gradient_penalty_through_fused_blocks_is_that_of_the_plain_layers(
    kernel_device, kernel_dtype, kernels
):
    def make():
        last = ConvBlock(nn.Conv2d(8, 3, 3, 1, 1), nn.Tanh())
        return BlockChain(ConvBNLeakyReLU(8, 8), ConvTransposeBNReLU(8, 8), last)

    def penalised(module, x):
        out = module(x := x.clone().requires_grad_(), 2)
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        (slope.float().square().mean() / 16).backward()
        return (
            {"dx": slope} | {n: p.grad for n, p in module.named_parameters()} | dict(module.named_buffers())
        )

    device, dtype = (kernel_device, kernel_dtype) if kernels == "triton" else ("cpu", torch.float32)
    (fused, plain), x = pair(make, device), inputs((4, 8, 4, 4), device)
    fused.kernels = kernels
    assert_near(penalised(fused, x.to(dtype)), penalised(plain, x.double()), dtype, slack=3)


def test_fuse_says_what_it_fused_and_why_it_left_the_rest(capsys):
    hooked, grouped = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=2)
    hooked.register_forward_hook(lambda *_: None)
    row = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), hooked, grouped)
    fuse(nn.ModuleDict({"row": row, "loose": nn.Conv2d(4, 4, 1)}))
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Fused row.0: Conv2d + BatchNorm2d + ReLU" and len(lines) == 4
    for line, cause in zip(lines[1:], ("row.3: it has hooks", "no groups", "loose: its parent"), strict=True):
        assert line.startswith("Left") and cause in line


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 5, 4, 4), "8 input channels"), ((1, 8, 2, 2), "more than one value"), ((2, 8, 1, 1), "too small")],
)
def test_bad_inputs_are_named(shape, message, kernel_device):
    fused, _ = pair(lambda: ConvBNLeakyReLU(8, 8), kernel_device)
    with pytest.raises(ValueError, match=message):
        fused(inputs(shape, kernel_device).half())


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(4, 4, 3, groups=2)],
        [nn.Conv2d(4, 4, 3, stride=(1, 2))],
        [nn.Conv2d(4, 4, 3), nn.GELU()],
        [nn.Conv2d(4, 4, 3), nn.ReLU(), nn.BatchNorm2d(4)],
        [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, affine=False)],
    ],
)
def test_layers_that_would_be_computed_wrongly_are_refused(layers):
    with pytest.raises(ValueError, match="a block"):
        ConvBlock(*layers)


@pytest.mark.gpu
@torch.no_grad()
def test_offsets_past_two_to_the_31(kernel_device):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    fused, _ = pair(lambda: BlockChain(ConvTransposeBNReLU(16, 64), ConvBNLeakyReLU(64, 16)), kernel_device)
    x = inputs((1, 16, 256, 256), kernel_device)
    out = fused.eval()(x.expand(130, -1, -1, -1))  # the map between the blocks has 2.18e9 values
    assert torch.equal(out[-1], out[0]) and out[-1].any()


@pytest.mark.parametrize("twice", [False, True])
def test_a_backward_pass_takes_only_the_gradients_asked_of_it(
    twice, kernel_device, kernel_dtype, monkeypatch
):
    block, kinds, run = pair(lambda: ConvBNLeakyReLU(8, 8), kernel_device)[0], [], passes.run
    x = torch.randn(2, 8, 4, 4).to(kernel_device, kernel_dtype).requires_grad_()
    loss = block(x, twice=twice).sin().sum()
    monkeypatch.setattr(passes, "run", lambda job, *rest: kinds.append(job.kind) or run(job, *rest))
    for wanted, expected in (([x], ["up"]), ([block[0].weight], ["weight"]), ([block[1].bias], None)):
        kinds.clear()
        assert torch.autograd.grad(loss, wanted, retain_graph=True)[0].any()
        assert kinds == expected or (expected is None and "up" not in kinds)
