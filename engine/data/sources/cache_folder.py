"""Where decoded and downloaded sets are kept."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings, Say


def cache_root(settings: DataSettings) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ganforge")
    return Path(settings.cache_dir or os.environ.get("GANFORGE_CACHE") or default).expanduser()


def lock_of(entry: Path) -> FileLock:
    return FileLock(entry.with_suffix(".lock"), timeout=0)


@contextmanager
def writing(entry: Path, say: Say) -> Iterator[None]:
    """Hold the cache's `entry` against other runs. A failure to write there names the setting."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_of(entry)
        try:
            held = lock.acquire()
        except Timeout:
            say("Waiting for another run that is preparing the same data")
            held = lock.acquire(timeout=-1)
        with held:
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in {entry.parent}: {error.strerror or error}. "
            "Set cache_dir (or GANFORGE_CACHE) to a writable folder with room."
        ) from None
