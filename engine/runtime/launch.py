"""How a process comes to have other ranks: torchrun started it, or it starts them for `--gpus`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ganforge.base.errors import UserError, first_line
from ganforge.base.torchrun import torchrun_place
from ganforge.runtime.ranks import ALONE, FOREVER, Ranks

MOST = 256
MEETING = timedelta(minutes=10)  # for every rank to start
LEAVING_SECONDS = 5  # for a rank to say why it has failed
LOOPBACK = {"linux": "lo", "darwin": "lo0"}


@contextmanager
def ranks_for(gpus: int | None, device: str | None, follower: str) -> Iterator[Ranks]:
    """Yields this process's place among the ranks. Those that it starts run the module `follower`."""
    if gpus is not None and (not isinstance(gpus, int) or not 1 <= gpus <= MOST):
        raise UserError(f"--gpus must be a whole number from 1 to {MOST}, not {gpus!r}")
    if place := torchrun_place():
        ranks = Ranks(*place)
        if gpus not in (None, ranks.size):
            raise UserError(f"torchrun has started {ranks.size} ranks; drop --gpus")
        with meeting(ranks):
            yield ranks
    elif gpus and device != "cpu" and gpus > (found := torch.cuda.device_count()):
        raise UserError(f"--gpus is {gpus}, but PyTorch sees {found}; with --device cpu it counts processes")
    elif gpus and gpus > 1:
        if dist.is_initialized():
            raise UserError("gpus= cannot start ranks in a program that has its own; leave it out")
        with _spawned(gpus, follower) as ranks:
            yield ranks
    else:
        yield ALONE


@contextmanager
def meeting(ranks: Ranks, file: str | None = None) -> Iterator[None]:
    """The ranks find each other through `file`, or else as torchrun's environment says."""
    try:
        try:
            if file:
                _await_others(store := dist.FileStore(file, ranks.size), ranks)
                dist.init_process_group(
                    "gloo", store=store, rank=ranks.rank, world_size=ranks.size, timeout=MEETING
                )
            elif not dist.is_initialized():  # it stays: torchrun's store serves only one
                dist.init_process_group("gloo")
            ranks.group = dist.new_group(timeout=FOREVER, backend="gloo")
        except (RuntimeError, ValueError) as error:
            raise UserError(f"rank {ranks.rank} cannot reach the others: {first_line(error)}") from None
        yield
    finally:
        group, ranks.group = ranks.group, None
        if group is not None or (file and dist.is_initialized()):
            dist.destroy_process_group(None if file else group)


def _await_others(store: Any, ranks: Ranks) -> None:
    """Waits in Python, where a signal is heard and a rank that dies as it starts is noticed."""
    store.add("here", 1)
    while store.add("here", 0) < ranks.size:
        if ranks.broken():
            raise RuntimeError("one of them stopped as it started")
        time.sleep(0.05)


@contextmanager
def _spawned(size: int, follower: str) -> Iterator[Ranks]:
    """This process becomes rank 0. It alone has the terminal's signals, and passes them on."""
    with ExitStack() as stack:
        file = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "ranks"))
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # nothing listens on the network
            if name not in os.environ and sys.platform in LOOPBACK:
                os.environ[name] = LOOPBACK[sys.platform]
                stack.callback(os.environ.pop, name)
        others: list[Any] = []
        stack.callback(_end, others)
        for rank in range(1, size):
            command = [
                sys.executable,
                "-Pm",
                follower,
                file,
                *map(str, (rank, size, os.getpid())),
            ]
            others.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True))
        ranks = Ranks(0, size, 0, size, broken=lambda: any(each.poll() for each in others))
        with meeting(ranks, file):
            yield ranks


def _end(processes: list[Any]) -> None:
    """Ends the other ranks. They write nothing of the run's, and the cache survives a kill."""
    deadline = time.monotonic() + LEAVING_SECONDS
    for each in processes:
        with suppress(subprocess.TimeoutExpired):
            each.wait(max(deadline - time.monotonic(), 0))
        each.kill()
        each.wait()
