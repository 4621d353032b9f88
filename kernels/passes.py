"""Runs a pass on whichever of Triton and cuDNN was chosen for it."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor

from . import conv, thin, weight_grad
from .launch import chip_of
from .shapes import Pass, Tail, Tile
from .tail import Outputs, apply_tail
from .tiles import candidates

Chooser = Callable[[Pass], Tile | None]  # None is cuDNN

# Not thread-local: autograd runs a backward pass on a thread of its own.
_choosers: list[Chooser] = []


@contextlib.contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Inside, `chooser` gives each pass its tile. Outside, a pass takes its first candidate."""
    _choosers.append(chooser)
    try:
        yield
    finally:
        _choosers.remove(chooser)


def reference(job: Pass, a: Tensor, b: Tensor) -> Tensor:
    """The product without its tail, by PyTorch."""
    return (weight_grad if job.kind == "weight" else conv).reference(job, a, b)


def run_with(job: Pass, tile: Tile | None, a: Tensor, b: Tensor, to: Outputs) -> Tensor:
    """Fills `to.out` and returns any partial sums. A weight gradient is returned, and may lie elsewhere."""
    if tile is None:
        product = reference(job, a, b)
        if job.kind == "weight":
            return product
        return to.out.copy_(product) if job.tail == Tail() else apply_tail(product, job.tail, to, job.groups)
    if job.kind == "weight":
        weight_grad.run(job, tile, a, b, to.out)
        return to.out
    return (thin if tile.kernel in ("thin", "padded", "head") else conv).run(job, tile, a, b, to)


def run(job: Pass, a: Tensor, b: Tensor, to: Outputs) -> Tensor:
    tile = _choosers[-1](job) if _choosers else candidates(job, chip_of(a.device))[0]
    return run_with(job, tile, a, b, to)


def aligned(tensor: Tensor) -> Tensor:
    """Returns it contiguous and on a 16-byte boundary, as wide loads and the copy engine require."""
    tensor = tensor.contiguous().view(-1).view(tensor.shape)  # which also mends the strides of a 1x1 map
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
