import pytest
import torch

from ganforge.kernels.adam import adam, starts, views

pytestmark = pytest.mark.triton


def setup(device, dtype):
    torch.manual_seed(0)
    weights = [torch.randn(9, 20, 4, 4).to(device, dtype, memory_format=torch.channels_last)]
    weights += [torch.randn(1, device=device), torch.randn(1024, device=device)]
    state = torch.zeros(4, starts(weights)[-1], device=device)
    torch._foreach_copy_(views(state[0], weights), weights)
    state[3] = state[0]
    return weights, state, lambda value: torch.tensor(float(value), device=device)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("betas", [(0.5, 0.999), (0.0, 0.999999)])
def test_matches_float64_adam(triton, betas, kernel_device, kernel_dtype):
    weights, state, scalar = setup(kernel_device, kernel_dtype)
    truth = [weight.double() for weight in weights]
    average, stock = [t.clone() for t in truth], torch.optim.Adam(truth, 0.01, betas)
    for step in range(1, 5):
        grads = [
            torch.randn(w.shape, device=w.device).to(w.dtype) for w in weights
        ]  # not in the weights' layout
        adam(grads, weights, state, scalar(step), scalar(0.01), scalar(0.25), scalar(8), *betas, triton)
        for each, grad in zip(truth, grads, strict=True):
            each.grad = grad.double() / 8
        stock.step()
        torch._foreach_lerp_(average, truth, 0.25)
    torch.testing.assert_close(views(state[0].double(), weights), truth, atol=5e-6, rtol=0)
    torch.testing.assert_close(views(state[3].double(), weights), average, atol=5e-6, rtol=0)
    assert all(
        torch.equal(w, master.to(w.dtype))
        for w, master in zip(weights, views(state[0], weights), strict=True)
    )


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("beta2", [0.999, None])
def test_overflowed_gradients_change_nothing(beta2, triton, kernel_device):
    weights, state, scalar = setup(kernel_device, torch.float16)
    before, grads = state.clone(), [torch.full_like(weight, torch.inf) for weight in weights]
    adam(grads, weights, state, scalar(0), scalar(0.01), scalar(0.5), scalar(0), 0.5, beta2, triton)
    assert torch.equal(state, before)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_sgd_with_clipping_matches_float64(triton, momentum, kernel_device, kernel_dtype):
    weights, state, scalar = setup(kernel_device, kernel_dtype)
    truth = [weight.double() for weight in weights]
    stock = torch.optim.SGD(truth, 0.1 * (1 - momentum), momentum)
    for step in range(1, 4):
        grads = [torch.randn(w.shape, device=w.device) for w in weights]  # fp32, as a sum over passes is
        adam(grads, weights, state, scalar(step), scalar(0.1), None, scalar(8), momentum, None, triton, 0.75)
        for each, grad in zip(truth, grads, strict=True):
            each.grad = grad.double() / 8
        stock.step()
        for each in truth:
            each.clamp_(-0.75, 0.75)
    torch.testing.assert_close(views(state[0].double(), weights), truth, atol=1e-6, rtol=0)
