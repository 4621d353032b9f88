"""The worker pool: results come in order, and only a few are in memory at a time."""

import gc
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

_inherited: Callable[[Any], Any]  # a forked worker's function, which is therefore never pickled


def _call_inherited(item: Any) -> Any:
    return _inherited(item)


def _start_worker(function: Callable[[Any], Any]) -> None:
    from multiprocessing import parent_process

    def exit_with_parent() -> None:  # an orphan would hold its parent's file locks for ever
        parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    global _inherited
    _inherited = function
    gc.freeze()  # collecting the parent's CUDA tensors here would crash
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, *, fork: bool = False
) -> Iterator[Iterator[Result]]:
    """Yield an iterator of `function(item)` for each item. Leaving the block drops the work not yet begun.

    The caller's thread draws `items`, a few ahead of the results. The workers are threads, or with `fork`
    processes where that is safe: only Linux forks safely, and spawning would run the user's script again.
    """
    pool: Executor = ThreadPoolExecutor(workers)
    ahead = workers + 1
    if fork and workers > 1 and sys.platform == "linux":
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import current_process, get_context

        if not current_process().daemon:
            pool = ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (function,))
            function = _call_inherited
            ahead += workers  # as many results again are on their way through the pipe

    def results() -> Iterator[Result]:
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))

    try:
        futures = (pool.submit(function, item) for item in items)
        pending = deque(islice(futures, ahead))  # forks now, before the caller starts threads of its own
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
