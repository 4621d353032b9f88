"""One way of training, in a process of its own, so that memory, caches and settings are its own too."""

import os
import resource
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch

from bench import workload
from bench.stock import Level, Stock
from ganforge.config import Config
from ganforge.runtime.learner import Learner
from ganforge.runtime.plan import DTYPES, native_precision

DEFAULT_RUN_SECONDS = 600  # ganforge plans as it would for a run with no flags


class _Worker:
    def __init__(self, level: Level | None, config: Config, device: str) -> None:
        self.level, self.config, self.device = level, config, torch.device(device)

    def _wait(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> dict[str, Any]:
        """Builds everything and takes the first step, whose losses and gradients show parity."""
        batches = workload.batches(self.config, self.device)
        begun, plan = self._wait(), None
        self.trainer: Stock | Learner
        if self.level:
            torch.backends.cudnn.benchmark = True
            self.trainer = Stock(self.level, self.config, batches, DTYPES[native_precision(self.device)])
        else:
            self.trainer = Learner(self.config, batches, seconds_left=DEFAULT_RUN_SECONDS, say=lambda _: None)
        self.trainer.step()
        seconds = self._wait() - begun
        if isinstance(self.trainer, Stock):
            first = {"losses": [self.trainer.losses]} | {name: self.trainer.moments(name) for name in "dg"}
        else:
            task, plan = self.trainer.task, self.trainer.plan
            first = {"losses": [task.metrics[:2]]} | {
                name: list(task.optimizers[name].row("m").values()) for name in "dg"
            }
        flat = {name: torch.cat([t.flatten() for t in each]).cpu().numpy() for name, each in first.items()}
        if self.device.type == "cuda":  # what cuDNN's search and the race took is not training's
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return {"warm_seconds": seconds, "first": flat, "plan": plan}

    def time(self, steps: int) -> float:
        """Seconds a step. An untimed step comes first, since another process has had the caches."""
        self.trainer.step()
        begun = self._wait()
        for _ in range(steps):
            self.trainer.step()
        return (self._wait() - begun) / steps

    def peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved()  # a graph's pool counts only as reserved
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _serve(pipe: Connection, cache: str, *arguments: Any) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", TRITON_CACHE_DIR=f"{cache}/triton")
    worker = _Worker(*arguments)
    pipe.send(None)
    while request := pipe.recv():
        pipe.send(getattr(worker, request[0])(*request[1:]))


class Contender:
    """`level` None is ganforge. Compile caches go under `cache`."""

    def __init__(self, cache: str, level: Level | None, config: Config, device: str) -> None:
        context = get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, cache, level, config, device))
        self.process.start()
        theirs.close()

    def await_imports(self) -> None:
        self.pipe.recv()

    def ask(self, *request: Any) -> Any:
        self.pipe.send(request)
        return self.pipe.recv()

    def close(self) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
            self.process.join()
