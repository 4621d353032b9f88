"""Batches from a set that does not live on the training device."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from torch import Tensor

SLOTS = 3  # one block is copied to the device while the next two are filled

Fill = Callable[[int, Tensor], np.ndarray]  # writes the images from a step on, and returns their labels


class StreamedBatches:
    """`images` holds a block of `steps` batches. Threads fill the next blocks while that one trains."""

    def __init__(
        self,
        fill: Fill,
        shape: tuple[int, ...],
        device: torch.device,
        *,
        threads: int,
        on_device: bool = False,
    ) -> None:
        """`shape` is [steps, batch, H, W, C]. `fill` writes to the host, or with `on_device` to `device`."""
        rows = shape[0] * shape[1]
        pinned = device.type == "cuda"
        self.images = torch.zeros(rows, *shape[2:], dtype=torch.uint8, device=device)
        self.labels = torch.zeros(rows, dtype=torch.int64, device=device)
        self.order = torch.arange(rows, device=device).view(shape[:2])
        home = device if on_device else torch.device("cpu")
        self._slots = [
            (
                torch.empty(
                    self.images.shape, dtype=torch.uint8, device=home, pin_memory=pinned and not on_device
                ),
                torch.empty(rows, dtype=torch.int64, pin_memory=pinned),
            )
            for _ in range(SLOTS)
        ]
        self._fill = fill
        self._pool = ThreadPoolExecutor(threads, "ganforge-loader")
        self._filling: dict[int, Future[None]] = {}
        self._block = -1
        # The first fill may use another stream, so it waits for earlier users of the slots' memory too.
        self._copied = self._mark()

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream(self.images.device).record_event() if self.images.is_cuda else None

    def _start(self, block: int) -> None:
        def fill() -> None:
            images, labels = self._slots[block % SLOTS]
            labels.numpy()[:] = self._fill(block * len(self.order), images)

        self._filling[block] = self._pool.submit(fill)

    def prepare(self, step: int) -> None:
        block = step // len(self.order)
        if block == self._block:
            return
        if block != self._block + 1 or block not in self._filling:  # the first step, or a jump
            self._settle()
            for ahead in range(block, block + SLOTS - 1):
                self._start(ahead)
        self._filling.pop(block).result()
        for target, slot in zip((self.images, self.labels), self._slots[block % SLOTS], strict=True):
            target.copy_(slot, non_blocking=True)
        # The previous block's slot is free once its copy ends. The device has that block's steps still
        # queued by then, so this wait never leaves it idle.
        if self._copied is not None:
            self._copied.synchronize()
        self._block, self._copied = block, self._mark()
        self._start(block + SLOTS - 1)

    def _settle(self) -> None:
        """Wait until nothing reads or writes a slot."""
        wait([future for future in self._filling.values() if not future.cancel()])
        self._filling.clear()
        if self._copied is not None:
            self._copied.synchronize()

    def close(self) -> None:
        self._settle()
        self._pool.shutdown()
