"""Messages and the progress bar. Losing the terminal or the pipe that they go to stops nothing."""

import errno
import io
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TextIO

from ganforge.base.errors import UserError

CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)  # Windows gives the second


class Forgiving:
    """A text stream that, once it breaks, discards what it is given.

    One that carries `results` raises first, unless its reader has only left, as `head` does.
    """

    def __init__(self, stream: TextIO | None, results: bool = False) -> None:
        self._stream, self._results = stream or io.StringIO(), results  # None: closed from the start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._results and error.errno not in CLOSED_PIPE:
                raise UserError(f"cannot write the results to stdout: {error.strerror}") from None

    def flush(self) -> None:
        self.write("")


def say(text: str) -> None:
    """Print a line on stderr, escaping bytes that are not UTF-8, which a notebook's stream would refuse."""
    print(text.encode(errors="backslashreplace").decode(), file=Forgiving(sys.stderr))


def printable(text: str) -> str:
    """Return the text with escapes in place of control codes and of a file name's bytes that are no text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(names: Iterable[str], most: int = 8) -> str:
    """Return such words as "a, b and 5 more"."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(number: int, noun: str, plural: str = "") -> str:
    """Return such words as "1 image" and "2,000 images"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(max(seconds, 0), 1e9)))).removeprefix("0:")


@contextmanager
def bar(transient: bool = False) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(fraction done, status)`. A file or a pipe gets occasional plain lines instead of a bar.

    A `transient` bar leaves nothing behind, on a terminal or in a file.
    """
    stream: Any = Forgiving(sys.stderr)
    if not stream.isatty():
        started = due = time.monotonic()

        def line(done: float, status: str) -> None:
            nonlocal due
            if not transient and ((now := time.monotonic()) >= due or done >= 1):
                say(f"{done:4.0%}  {status}")
                due = now + max(10, (now - started) / 50)

        yield line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.table import Column

    status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    columns = (BarColumn(30), TaskProgressColumn(), status)
    console = Console(file=stream)
    live = Progress(
        *columns, console=console, transient=transient, refresh_per_second=2, redirect_stdout=False
    )
    with live:
        task = live.add_task("", total=1)
        yield lambda done, text: live.update(task, completed=done, description=text)
