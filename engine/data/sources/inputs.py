"""The images that a trained model is run on: files and folders, as they are given on a command line."""

import os
from collections.abc import Iterable
from pathlib import Path

from ganforge.base.errors import UserError
from ganforge.base.terminal import printable, say
from ganforge.data.sources import CURES, MAX_FILE_BYTES, PICTURES, suffix_of
from ganforge.data.sources.trees import Folder


def found(inputs: Iterable[Path], skipped: dict[Path, str], out: Path | None = None) -> dict[Path, Path]:
    """Return each image once, with its path inside the input that holds it. Nothing comes from `out`."""
    images: dict[Path, tuple[Path, Path]] = {}
    barred = [Path(os.path.realpath(out))] if out else []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist; expected an image or a folder of images")
        if path.resolve() in barred:
            raise UserError(f"--out is the input folder {path}; choose another, which may lie inside it")
        files = {path: Path(path.name)}
        if path.is_dir():
            tree = Folder(path.resolve(), barred)
            skipped |= {path / name: why for name, why in tree.unreadable.items()}
            known = (name for name in sorted(tree.files) if suffix_of(name) in PICTURES | CURES.keys())
            files = {path / name: Path(name) for name in known}
        for file, inside in files.items():
            if cure := CURES.get(suffix_of(file.name)):
                skipped[file] = cure
            else:
                images.setdefault(file.absolute(), (file, inside))
    return dict(images.values())


def read(file: Path) -> bytes:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UserError("over the limit of 1 GiB")
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"cannot be read: {error.strerror}") from None


def report(inputs: Iterable[Path], done: int, skipped: dict[Path, str]) -> None:
    """Name what was skipped. That is an error if nothing was done, or if the file was given by name."""
    reasons = [printable(f"  {file}: {why}") for file, why in sorted(skipped.items())]
    if not (done or reasons):
        raise UserError("the inputs hold no images")
    if not done or skipped.keys() & {*inputs}:
        others = f" The other {done:,} are done." if done else ""
        raise UserError("\n".join([f"some files cannot be used.{others}", *reasons]))
    if reasons:
        say("\n".join([f"Skipped files: {len(reasons):,}", *reasons]))
