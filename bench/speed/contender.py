"""One way of training, in a process of its own, so that memory, caches and settings are its own too."""

import math
import os
import resource
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from bench import workload
from bench.speed.stock import Level, Stock
from bench.speed.stock_task import StockTask
from ganforge.config.settings import Config
from ganforge.kernels.launch import Schedule, scheduled
from ganforge.runtime.host import keep_freed_memory
from ganforge.runtime.plan import DTYPES, native_precision
from ganforge.training import stepper
from ganforge.training.stepper import Stepper


class Entry(NamedTuple):
    """One way of training."""

    level: Level | None  # of stock PyTorch; None is ganforge
    config: Config
    schedule: Schedule = Schedule()
    race_seconds: float = stepper.RACE_SECONDS


class _Worker:
    def __init__(self, entry: Entry, device: str, by_hand: bool) -> None:
        self.level, self.config = entry.level, entry.config
        self.device, self.by_hand = torch.device(device), by_hand
        self.shares = {0: 1.0}  # a step of each variant, and how often that comes

    def _wait(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> dict[str, Any]:
        """Builds everything and takes the first step, whose losses and gradients show parity."""
        config, dtype = self.config, DTYPES[native_precision(self.device)]
        batches = workload.batches(config, self.device)
        begun, plan = self._wait(), None
        self.trainer: Stock | StockTask | Stepper
        if self.level:
            torch.backends.cudnn.benchmark = True
            if self.level.tuned:
                keep_freed_memory()  # anyone can, through glibc's environment variables
            trainer = Stock(self.level, config, batches, dtype) if self.by_hand else None
            self.trainer = trainer or StockTask(self.level, config, self.device, dtype)
        else:
            self.trainer = workload.stepper(config, batches)
            plan = self.trainer.plan
        self.trainer.step()
        seconds = self._wait() - begun
        if isinstance(self.trainer, Stock):
            first = {"losses": [self.trainer.losses]} | {name: self.trainer.moments(name) for name in "dg"}
        else:
            task = self.trainer.task
            first = {name: list(task.optimizers[name].moments().values()) for name in "dg"}
            first["losses"] = [task.metrics[:2]]
            if not self.by_hand:  # G's figures follow D's update, whose first step magnifies any rounding
                first = {"losses": [task.metrics[:1]], "d": first["d"]}
            period = [task.variant(n) for n in range(math.lcm(config.penalty_every, config.d_updates))]
            self.shares = {period.index(each): period.count(each) / len(period) for each in period}
        flat = {name: torch.cat([t.flatten() for t in each]).cpu().numpy() for name, each in first.items()}
        if self.device.type == "cuda":  # what cuDNN's search and the race took is not training's
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return {"warm_seconds": seconds, "first": flat, "plan": plan}

    def _pace(self, number: int, steps: int) -> float:
        begun = self._wait()
        for _ in range(steps):
            self.trainer.steps = number
            self.trainer.step()
        return (self._wait() - begun) / steps

    def warm_up(self) -> float:
        """Every variant is compiled and captured by its second step. Returns a first guess at the pace."""
        for number in self.shares:
            self._pace(number, 2)
        return self.time(1)

    def time(self, steps: int) -> float:
        """Seconds a step. Short ones start with one untimed, since another process has had the caches."""
        if steps > 1:
            self._pace(0, 1)
        return sum(share * self._pace(n, math.ceil(share * steps)) for n, share in self.shares.items())

    def peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved()  # a graph's pool counts only as reserved
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _serve(pipe: Connection, cache: str | None, entry: Entry, device: str, by_hand: bool) -> None:
    if cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", TRITON_CACHE_DIR=f"{cache}/triton")
    stepper.RACE_SECONDS = entry.race_seconds
    worker = _Worker(entry, device, by_hand)
    pipe.send(None)
    with scheduled(entry.schedule):
        while request := pipe.recv():
            pipe.send(getattr(worker, request[0])(*request[1:]))


class Contender:
    """Compile caches go under `cache`, or in their usual place."""

    def __init__(self, cache: str | None, entry: Entry, device: str, by_hand: bool) -> None:
        context = get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, cache, entry, device, by_hand))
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
