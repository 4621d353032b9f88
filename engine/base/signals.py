"""Lets training reach a whole step and save before a signal ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def stop_signals() -> list[signal.Signals]:
    """Return SIGINT, SIGTERM and SIGHUP, less those that this platform lacks or that `nohup` ignores."""
    named = (s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP"))
    return [s for s in named if signal.getsignal(s) not in (signal.SIG_IGN, None)]


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect stop signals in the list that is yielded, and deliver the first when the block ends."""
    caught: list[int] = []
    handled = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {s: signal.signal(s, lambda number, _: caught.append(number)) for s in handled}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
