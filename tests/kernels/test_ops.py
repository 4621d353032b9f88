import pytest
import torch
import torch.nn.functional as F

from ganforge import kernels
from ganforge.kernels.ops import conv_pass

pytestmark = pytest.mark.triton


def penalty_gradients(library, tensors):
    """R1 through a convolution, BatchNorm and a transposed convolution."""
    x, first, second = (t.clone().requires_grad_() for t in tensors)
    hidden = F.batch_norm(library.conv2d(x, first, stride=2, padding=1), None, None, training=True).tanh()
    out = library.conv_transpose2d(hidden, second, stride=2, padding=1, output_padding=1)
    (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    return out, slope, *torch.autograd.grad(slope.square().sum(), (first, second))


def test_gradient_penalty_matches_float64(kernel_device, kernel_dtype):
    torch.manual_seed(0)
    shapes = [(3, 3, 7, 6), (16, 3, 4, 4), (16, 2, 3, 3)]
    tensors = [(torch.randn(shape) / 3).to(kernel_device, kernel_dtype) for shape in shapes]
    truth = penalty_gradients(F, [t.double() for t in tensors])
    for found, value in zip(penalty_gradients(kernels, tensors), truth, strict=True):
        assert (found - value).norm() < 20 * torch.finfo(kernel_dtype).eps * value.norm()


def test_op_keeps_its_contract(kernel_device):
    x, weight = (torch.randn(shape).to(kernel_device).half() for shape in [(2, 4, 4, 8), (8, 2, 2, 8)])
    torch.library.opcheck(conv_pass, ("down", x, weight, [4, 4, 8, 8, 2, 2, 2, 0]))
    with pytest.raises(ValueError, match="takes"):
        conv_pass("down", x, weight, [4, 4, 16, 8, 2, 2, 2, 0])


def test_compiles_without_a_break(kernel_device):
    x, weight = (
        torch.randn(s).to(kernel_device).half().requires_grad_() for s in [(2, 8, 4, 4), (8, 8, 2, 2)]
    )
    compiled = torch.compile(kernels.conv2d, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(conv(x, weight).sin().sum(), (x, weight)) for conv in (compiled, kernels.conv2d)
    ]
    torch.testing.assert_close(*grads)
