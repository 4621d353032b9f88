"""The decoded cache. An entry is `pixels`, the pictures end to end, and `journal`, a line for each chunk."""

import io
import json
import os
import shutil
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL
from filelock import Timeout

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings, Say
from ganforge.data.images.decode import ImageSpec, Size, placement
from ganforge.data.loaders.decoding import decode_all
from ganforge.data.sources import Source, digest
from ganforge.data.sources.cache_folder import cache_root, lock_of, writing

VERSION = 3  # raise it when a change to decoding changes pixels
SPARE_BYTES = 100 << 20  # of the disk, for everything else


class Pixels:
    """A source's usable pictures. The open file stays readable if another run evicts its entry."""

    def __init__(
        self, file: BinaryIO, spec: ImageSpec, tables: Iterable[Any], skipped: dict[str, str]
    ) -> None:
        table = np.concatenate([np.asarray(rows, np.int64) for rows in tables])
        self.spec, self.skipped, self.checksums = spec, skipped, table[:, 0]
        self.kept = np.flatnonzero(table[:, 1])  # their places in the source
        self._shapes, self._own_sizes = table[self.kept, 1:3], table[self.kept, 3:].astype(np.int32)
        self._offsets = np.cumsum(np.append(0, self._shapes.prod(axis=1) * spec.shape[2]))
        self.nbytes = int(self._offsets[-1])
        self._file, self._lock = file, threading.Lock()
        self._mapped: np.ndarray | None = None

    def map(self) -> None:
        """Memory-map the file. That is faster, but each page that is touched counts as our memory."""
        if not isinstance(self._file, io.BytesIO):
            self._mapped = np.memmap(self._file, mode="r")  # type: ignore[call-overload]

    def read(self, index: int, out: np.ndarray, skip: int = 0) -> np.ndarray:
        """Fill `out` with the bytes that start `skip` bytes into picture `index`."""
        with self._lock:
            self._file.seek(self._offsets[index] + skip)
            if self._file.readinto(out) != out.nbytes:  # type: ignore[attr-defined]
                raise UserError("The decoded cache was cut short while in use. Run the command again.")
        return out

    def each(self) -> Iterator[tuple[int, np.ndarray, Size]]:
        """Yield each picture's place in the source, the picture, and the image's own size."""
        for index, (width, height) in enumerate(self._own_sizes.tolist()):
            picture = np.empty((*self._shapes[index], self.spec.shape[2]), np.uint8)
            yield int(self.kept[index]), self.read(index, picture), (width, height)

    def gather(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Copy pictures into `out`, [k, H, W, C]."""
        if self._mapped is None:
            for index, target in zip(indices.tolist(), out, strict=True):
                self.read(index, target)
        else:  # "clip", because the default mode copies twice
            np.take(self._mapped.reshape(-1, *self.spec.shape), indices, 0, out, "clip")

    def gather_patches(self, indices: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
        for index, at, target in zip(indices.tolist(), positions, out, strict=True):
            height, width = self._shapes[index].tolist()
            left, top, right, _ = map(int, placement((width, height), self.spec, at)[0])
            shape, skip = (len(target), width, target.shape[2]), top * width * target.shape[2]
            if self._mapped is None:
                rows = self.read(index, np.empty(shape, np.uint8), skip)
            else:
                rows = np.ndarray(shape, np.uint8, self._mapped, self._offsets[index] + skip)
            target[...] = rows[:, left:right]

    def close(self) -> None:
        self._mapped = None
        self._file.close()


def _make_room(entry: Path, needed: int, held: int, settings: DataSettings) -> None:
    """Evict the least recently used entries until this one, which has `held` of its bytes, will fit."""
    limit = settings.cache_gb * 1e9
    if needed > limit:
        raise UserError(
            f"The decoded images need {needed / 1e9:.3g} GB, but cache_gb is {settings.cache_gb:g}. "
            "Raise it, choose a smaller size, or set loader=dali."
        )
    others = []
    for pixels in entry.parent.glob("[0-9a-f]" * len(entry.name) + "/pixels"):
        with suppress(FileNotFoundError):  # another run is evicting too
            others += [(pixels.parent.stat().st_mtime, pixels.stat().st_size, pixels.parent)]
    others = [other for other in sorted(others) if other[2] != entry]
    used = sum(size for _, size, _ in others)
    room = shutil.disk_usage(entry.parent).free - SPARE_BYTES + held + used
    if needed > room:
        raise OSError(
            f"the decoded images need {needed / 1e9:.3g} GB, and {max(room, 0) / 1e9:.3g} GB is free"
        )
    for _, size, other in others:
        if used + needed > min(limit, room):
            with suppress(Timeout), lock_of(other):  # one that is being filled is left alone
                shutil.rmtree(other, ignore_errors=True)
                used -= size


def _recover(journal: BinaryIO, pixels: BinaryIO, whole: bool, skipped: dict[str, str]) -> list[np.ndarray]:
    """Return the rows of the chunks that were written in full, and cut both files back to those."""
    tables = []
    journal_end = pixels_end = 0
    journal.seek(0)
    pixels.seek(0)
    with suppress(ValueError):  # a line that a crash tore
        for line in journal:
            length, crc, rows, reasons = json.loads(line)
            if not line.endswith(b"\n") or not (whole or zlib.crc32(pixels.read(length)) == crc):
                break
            tables.append(np.array(rows, np.int64))
            skipped |= reasons
            journal_end, pixels_end = journal_end + len(line), pixels_end + length
    journal.truncate(journal_end)
    pixels.truncate(pixels_end)
    return tables


def load_pixels(
    source: Source, spec: ImageSpec, image_bytes: int, settings: DataSettings, say: Say
) -> Pixels:
    """Return every picture of `source`, decoding only those that the cache lacks."""
    count = len(source.names)
    skipped: dict[str, str] = {}
    if not source.stamp:
        memory, rows = io.BytesIO(), []
        for chunk in decode_all(source, spec, image_bytes, settings.workers):
            memory.write(chunk.pixels)
            rows.append(chunk.rows)
            skipped |= chunk.skipped
        return Pixels(memory, spec, rows, skipped)
    entry = cache_root(settings) / "decoded" / digest([VERSION, PIL.__version__, source.stamp, spec])
    with writing(entry, say):
        entry.mkdir(exist_ok=True)
        with (entry / "journal").open("a+b") as journal, (entry / "pixels").open("a+b") as pixels:
            seal = entry / f"whole-{pixels.tell()}"  # made once that many bytes are safely on the disk
            tables = _recover(journal, pixels, seal.exists(), skipped)
            if (done := sum(map(len, tables))) < count:
                held = pixels.seek(0, os.SEEK_END)
                _make_room(entry, needed := held + (count - done) * image_bytes, held, settings)
                say(f"Decoding {count - done:,} images into {entry.parent}")
                for chunk in decode_all(source, spec, image_bytes, settings.workers, done):
                    if (total := pixels.tell() + len(chunk.pixels)) > needed:  # patches' size is an estimate
                        _make_room(entry, needed := total, pixels.tell(), settings)
                    pixels.write(chunk.pixels)
                    line = [len(chunk.pixels), zlib.crc32(chunk.pixels), chunk.rows, chunk.skipped]
                    journal.write(json.dumps(line).encode() + b"\n")
                    pixels.flush()
                    journal.flush()
                    tables.append(np.array(chunk.rows, np.int64))
                    skipped |= chunk.skipped
            os.fsync(pixels.fileno())
            (entry / f"whole-{pixels.seek(0, os.SEEK_END)}").touch()
        os.utime(entry)
        return Pixels((entry / "pixels").open("rb", buffering=0), spec, tables, skipped)
