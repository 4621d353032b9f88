"""The processes that train one run together, and all that passes between them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ganforge.base.errors import UserError
from ganforge.base.terminal import say
from ganforge.kernels.adam import starts, views

# No collective times out, so a rank may decode its data for days. `watched` is what ends a hang.
FOREVER = timedelta(days=20)
TIMEOUT, TIMEOUT_SECONDS, GRACE_SECONDS = "GANFORGE_RANK_TIMEOUT", 600, 20
KEPT = "If the run has a checkpoint, it is whole, and `ganforge resume` goes on from it"

_gradients: Any = None  # the group of `averaged`, since an op cannot take one as an argument


class RankLost(UserError):
    pass


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"another rank has stopped; if it could, it said why. {KEPT}") from error


@torch.library.custom_op("ganforge::averaged", mutates_args=[])
def averaged(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """Returns their means over the ranks, by one all-reduce in fp32. `like` gives their layout."""
    flat = like[0].new_zeros(starts(like)[-1], dtype=torch.float32)
    torch._foreach_copy_(parts := views(flat, like), tensors)
    if _gradients is not None:
        with _talking() if flat.is_cpu else nullcontext():  # NCCL's errors have other causes, and name them
            dist.all_reduce(flat, group=_gradients)
        flat /= _gradients.size()
    means = [torch.empty_like(each) for each in like]
    for dtype in {each.dtype for each in like}:  # on CUDA, a list takes its fast path only with one type
        chosen = [place for place, each in enumerate(like) if each.dtype == dtype]
        torch._foreach_copy_([means[place] for place in chosen], [parts[place] for place in chosen])
    return means


@averaged.register_fake
def _(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(each) for each in like]


@dataclass
class Ranks:
    """Rank 0 decides and writes. All must make the same calls here, in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # on this machine
    group: Any = None  # on the CPU, for messages. None in a process that trains alone
    broken: Callable[[], bool] = lambda: False  # whether a rank is known to have died
    _silent_seconds: int = field(default=0, init=False)

    @property
    def joined(self) -> bool:
        return self.group is not None

    def say(self, text: str) -> None:
        if not self.rank:
            say(text)

    def share(self, count: int) -> range:
        """Returns this rank's part of a batch."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def mean(self, tensor: Tensor) -> Tensor:
        return averaged([tensor], [tensor])[0] if self.joined else tensor

    def all_gather[T](self, value: T) -> list[T]:
        """Returns every rank's value."""
        values = [value] * self.size
        if self.joined:
            with _talking():
                dist.all_gather_object(values, value, self.group)
        self._silent_seconds = 0
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def broadcast[T](self, value: T) -> T:
        """Returns rank 0's value."""
        values = [value]
        if self.joined:
            with _talking():
                dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def agree_on_steps(self, steps: int, stop: list[int]) -> int:
        """Returns how many steps rank 0 wants next. A signal that any rank has caught joins every `stop`."""
        said = self.all_gather((steps, stop[:1]))
        stop += [number for _, caught in said for number in caught][: not stop]
        return said[0][0]

    @contextmanager
    def linked(self, device: torch.device) -> Iterator[None]:
        """Outside this `averaged` stays local, so that a rank can try out its step alone."""
        global _gradients
        with _talking():
            _gradients = dist.new_group(timeout=FOREVER, backend="nccl" if device.type == "cuda" else "gloo")
        try:
            self.mean(torch.zeros(1, device=device))  # NCCL connects in its first call
            yield
        except BaseException as error:
            if device.type == "cuda":  # a plain shutdown would wait for the other ranks
                _gradients.abort()
            if isinstance(error, dist.DistError):
                raise UserError(f"{error}\n{KEPT}") from None
            raise
        finally:
            group, _gradients = _gradients, None
            dist.destroy_process_group(group)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Ends the process if the ranks fall silent. NCCL in a CUDA graph has no timeout."""
        limit, done = os.environ.get(TIMEOUT, str(TIMEOUT_SECONDS)), threading.Event()
        if self.size > 1 and not limit.isdecimal():
            raise UserError(f"{TIMEOUT} must be a whole number of seconds, not {limit!r}")

        def watch() -> None:
            while not done.wait(1):  # counted, not clocked: the whole job may have been suspended
                self._silent_seconds += 1
                if self._silent_seconds > (GRACE_SECONDS if self.broken() else int(limit)):
                    waited = f"has not heard from the others for {self._silent_seconds} s"
                    say(f"Error: rank {self.rank} {waited} (see {TIMEOUT}). {KEPT}")
                    os._exit(2)

        if self.size > 1:
            threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()


ALONE = Ranks()
