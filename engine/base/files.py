"""Writing files so that a reader never sees half of one, and naming them so that none is lost."""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ganforge.base.errors import UserError

TAKEN = "{} exists and will not be replaced; choose another --out"


def expanded(path: str | Path) -> Path:
    """Return a typed path with its `~` expanded. `Path.expanduser` raises on a name such as `~old`."""
    return Path(os.path.expanduser(path))


@contextmanager
def _staged(path: Path, data: bytes, sync: bool) -> Iterator[Path]:
    """Yield a hidden file beside `path` that holds `data`. An error of the system names `path`."""
    partial = path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        yield partial
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomic(path: Path, data: bytes) -> None:
    """Replace a file of a run or a cache. Whatever fails, it holds either what it held or all of `data`."""
    with _staged(path, data, sync=True) as partial:
        partial.replace(path)


def create(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Write a new file for the user, and its folders. It appears whole, and never in another's place.

    `sync=False` is for files by the thousand, which cannot each wait for the disk.
    """
    if not path.parent.is_dir():
        refuse_unwritable(path.parent)
        path.parent.mkdir(parents=True, exist_ok=True)
    with _staged(path, data, sync) as partial:
        try:
            _publish(partial, path)
        except FileExistsError:
            raise UserError(TAKEN.format(path)) from None


def _publish(partial: Path, path: Path) -> None:
    """Give `partial` the name `path`. A rename would replace what is there; a link fails instead."""
    try:
        os.link(partial, path)
    except OSError:  # FAT, exFAT and many network drives have no links
        path.touch(exist_ok=False)
        try:
            partial.replace(path)
        except OSError:
            path.unlink()
            raise


def numbered(folder: Path, stem: str, suffix: str, number: int) -> Path:
    """Return the path named `stem` for 1, `stem-2` for 2, and so on."""
    return folder / (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix)


def unused(folder: Path, stem: str, suffix: str = "") -> Path:
    """Return the first `numbered` path that is free."""
    paths = (numbered(folder, stem, suffix, number) for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def refuse_taken(*paths: Path) -> None:
    """Refuse, before any long work, the files that `create` would refuse."""
    if taken := next(filter(os.path.lexists, paths), None):
        raise UserError(TAKEN.format(taken))
    for folder in {path.parent for path in paths}:
        refuse_unwritable(folder)


def refuse_unwritable(folder: Path) -> None:
    """Refuse a folder that can be neither made nor written to, such as a looping link or one below a file."""
    there = next(filter(os.path.lexists, (folder, *folder.parents)), folder)
    if not (os.path.isdir(there) and os.access(there, os.W_OK)):
        raise UserError(f"{there} is not a folder that can be written to; choose another --out")


def folder_names(texts: Sequence[str]) -> list[str]:
    """Return each text as one visible part of a path, percent-encoded where it could not be that."""
    unsafe = r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$' if sys.platform == "win32" else r"[/\x00]|^\."
    alike = Counter(text.lower() for text in texts if sys.platform != "linux")  # one folder to the others

    def name(text: str) -> str:
        odd = (each for each in text if each.isupper() and alike[text.lower()] > 1)
        return re.sub("|".join([unsafe, *odd]), lambda found: f"%{ord(found[0]):02X}", text)

    return list(map(name, texts))
