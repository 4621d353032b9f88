"""Writing files so that a reader never sees half of one, and naming them so that none is lost."""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ganforge.errors import UserError


def write_atomic(path: Path, data: bytes) -> None:
    """After a kill, a power cut or a full disk, `path` holds either what it held or all of `data`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_new(path: Path, data: bytes) -> None:
    """For files by the thousand, which cannot each wait for the disk. A full one leaves no half file."""
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except OSError:
        path.unlink()
        raise


def unused(folder: Path, stem: str, suffix: str = "") -> Path:
    """The first of `stem`, `stem-2`, `stem-3`... that `folder` does not hold."""
    paths = (folder / f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def refuse_taken(*paths: Path) -> None:
    if taken := next(filter(os.path.lexists, paths), None):
        raise UserError(f"{taken} exists and will not be replaced; choose another --out")


def make_way(*paths: Path) -> None:
    """Refuse if any of these files exists; otherwise make their folders."""
    refuse_taken(*paths)
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True, exist_ok=True)


def folder_names(texts: Sequence[str]) -> list[str]:
    """Each text as one visible part of a path. What could not be that is percent-encoded."""
    unsafe = r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$' if sys.platform == "win32" else r"[/\x00]|^\."
    alike = Counter(text.lower() for text in texts if sys.platform != "linux")  # one folder to the others

    def name(text: str) -> str:
        odd = (each for each in text if each.isupper() and alike[text.lower()] > 1)
        return re.sub("|".join([unsafe, *odd]), lambda found: f"%{ord(found[0]):02X}", text)

    return list(map(name, texts))
