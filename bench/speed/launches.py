"""Lists every GPU launch of an uncompiled `dcgan-2015` step with its least time on an H100. It needs no GPU.

A floor is arithmetic, not a measurement: the longer of a launch's FLOPs at the tensor cores' dense bf16 rate
and of its operands crossing memory once. What stays in the L2 cache can beat the second.
"""

import argparse
from collections import defaultdict
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench import workload
from ganforge.config.settings import Config
from ganforge.kernels import norm, passes
from ganforge.kernels.launch import CHIPS, Schedule, compile_only, scheduled
from ganforge.kernels.shapes import Pass, Tile
from ganforge.kernels.tiles import candidates

FLOPS, BYTES = 989e12, 3.35e12  # a second, from NVIDIA's data sheet of the H100 SXM
IN_PLACE = {"_backward": 1, "_adam": 2}  # the argument that a kernel both reads and writes


class Launch(NamedTuple):
    kernel: str
    what: str
    flops: int
    moved: int

    @property
    def floor_us(self) -> float:
        return 1e6 * max(self.flops / FLOPS, self.moved / BYTES)


def _bytes(*values: Any) -> int:
    tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor)]
    return sum({(each.data_ptr(), each.nbytes): each.nbytes for each in tensors}.values())


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []
        self.job: Pass | None = None

    def choose(self, job: Pass) -> Tile:
        self.job = job
        return candidates(job, CHIPS[90])[0]

    def triton(self, kernel: Any, *arguments: Any, **_: Any) -> None:
        name, (job, self.job) = kernel.fn.__name__, (self.job, None)
        moved = _bytes(arguments) + (_bytes(arguments[IN_PLACE[name]]) if name in IN_PLACE else 0)
        module = kernel.fn.__module__.rpartition(".")[2]
        self.launches.append(Launch(f"{module}.{name}", str(job or ""), job.flops if job else 0, moved))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "ganforge":  # look inside
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        out = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.name() or "view" in func.name()):
            read = (out, args[1:]) if func.name().startswith("aten::index") else (out, args)
            shape = "x".join(map(str, tree_leaves(out)[0].shape))
            self.launches.append(Launch("PyTorch", f"{func.name()} {shape}", 0, _bytes(read)))
        return out


def launches(config: Config) -> list[Launch]:
    task, recorder = workload.task(config, "cpu", torch.bfloat16, "triton"), Recorder()
    with (
        mock.patch.object(type(norm._forward), "run", lambda *a, **k: recorder.triton(*a, **k)),
        compile_only(CHIPS[90]),
        passes.choosing(recorder.choose),
        recorder,
    ):
        task.draw(torch.Generator())
        task.step()
    return recorder.launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--few-launches", action="store_true", help="the candidate schedule of that name")
    options, kinds = parser.parse_args(), defaultdict(list)
    with scheduled(Schedule(few_launches=options.few_launches)):
        found = launches(workload.config(batch=options.batch))
    print(f"{'':26}{'':72}{'GFLOP':>8}{'MB':>8}{'floor us':>10}")
    for each in found:
        kinds[each.kernel].append(each)
        print(
            f"{each.kernel:26}{each.what:72}",
            f"{each.flops / 1e9:7.2f}{each.moved / 1e6:8.2f}{each.floor_us:10.2f}",
        )
    print("\n| Kernel | Launches | GFLOP | MB | Floor, us |\n|---|---|---|---|---|")
    for name, group in (kinds | {"All": found}).items():
        flops, moved, floor = (
            sum(getattr(each, key) for each in group) for key in ("flops", "moved", "floor_us")
        )
        print(f"| {name} | {len(group)} | {flops / 1e9:.1f} | {moved / 1e6:.0f} | {floor:.0f} |")


if __name__ == "__main__":
    main()
