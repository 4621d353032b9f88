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
def test_overflowed_gradients_change_nothing(triton, kernel_device):
    weights, state, scalar = setup(kernel_device, torch.float16)
    before, grads = state.clone(), [torch.full_like(weight, torch.inf) for weight in weights]
    adam(grads, weights, state, scalar(0), scalar(0.01), scalar(0.5), scalar(0), 0.5, 0.999, triton)
    assert torch.equal(state, before)
