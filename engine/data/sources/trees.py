"""A folder or a zip archive, as the visible files in it."""

import mmap
import ntpath
import os
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ganforge.base.errors import UserError
from ganforge.base.terminal import listed

MAX_MEMBER_BYTES = 2 << 30
MAX_EXPANSION = 200  # of an archive that unpacks to over 1 GiB
MAX_DEPTH = 100  # of folders inside folders
LITTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}


def _hidden(part: str) -> bool:
    return part.startswith(".") or part in LITTER


def _check_depth(root: str, name: str) -> None:
    if name.count("/") > MAX_DEPTH:
        raise UserError(
            f"{root} holds folders over {MAX_DEPTH} deep, in {name[:40]}... Move their images up."
        )


class Folder:
    """A folder's files. Links are followed last, so that each file is found once and by its own name."""

    def __init__(self, root: Path, exclude: Iterable[Path] = (), nested: bool = True) -> None:
        self.root = str(root)
        self.files: dict[str, tuple[int, int]] = {}  # path inside: bytes, and a number that any edit changes
        self.folders: set[str] = set()  # each ends with a slash
        self.unreadable: dict[str, str] = {}  # path inside: why
        self.notes: list[str] = []
        seen: set[str] = set()
        barred = [path for path in exclude if not root.is_relative_to(path)]
        queue = deque([("", root)])  # real folders join at the front, links at the back
        while queue:
            name, path = queue.popleft()
            above = root.is_relative_to(path) and path != root
            if above or str(path) in seen or any(map(path.is_relative_to, barred)):
                continue
            try:
                if not path.is_dir():
                    found = nested and str(path.parent) in seen and path.suffix and not _hidden(path.name)
                    if not (found and path.exists()):
                        self._add(name, path)
                elif nested or not name:
                    self._list(name and name + "/", path, queue)
            except OSError as error:
                self.unreadable[name] = f"cannot be read: {error.strerror}"
            seen.add(str(path))

    def _list(self, prefix: str, path: Path, queue: deque[tuple[str, Path]]) -> None:
        _check_depth(self.root, prefix)
        self.folders.add(prefix)
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if _hidden(entry.name):
                continue
            if entry.is_symlink():
                queue.append((prefix + entry.name, Path(os.path.realpath(entry))))
            elif entry.is_dir():
                queue.appendleft((prefix + entry.name, Path(entry)))
            elif entry.is_file():
                with suppress(FileNotFoundError):  # removed since the listing
                    self._add(prefix + entry.name, entry)

    def _add(self, name: str, file: Path | os.DirEntry[str]) -> None:
        stat = file.stat()
        self.files[name] = stat.st_size, stat.st_mtime_ns + stat.st_ctime_ns

    def read(self, name: str) -> bytes:
        with open(f"{self.root}/{name}", "rb", buffering=0) as file:
            return file.read()

    def map(self, name: str) -> bytes | mmap.mmap:
        """Return the file's bytes, without taking memory for a large file."""
        with open(f"{self.root}/{name}", "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.files[name][0] else b""


class Archive:
    """The same view of a zip file. Nothing is extracted."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.root, self._bytes = str(path), path.stat().st_size
        try:
            self._handles = {os.getpid(): zipfile.ZipFile(path)}
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise UserError(f"{path} is damaged or not a zip archive ({error}). Get a new copy.") from None
        self._members: dict[str, zipfile.ZipInfo] = {}
        self.folders: set[str] = set()
        self.unreadable: dict[str, str] = {}
        repeated = []
        for member in self._handles[os.getpid()].infolist():
            name = self._name(member, encoding)
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            inside = "/".join(parts)
            is_folder = name.endswith(("/", "\\"))
            if ".." in parts or ntpath.splitdrive(inside)[0]:
                self.unreadable[name] = "its path leads out of the archive"
            elif parts and not any(map(_hidden, parts)):
                _check_depth(self.root, inside)
                self.folders.update("/".join(parts[:n]) + "/" for n in range(1, len(parts) + is_folder))
                if not is_folder:
                    repeated += [inside] if inside in self._members else []
                    self._members[inside] = member
        lost = (
            f"Files left out because the zip repeats their names: {len(repeated):,} ({listed(repeated, 3)})"
        )
        self.notes = [lost] if repeated else []
        self.files = {name: (member.file_size, member.CRC) for name, member in self._members.items()}
        total = sum(size for size, _ in self.files.values())
        if total > max(1 << 30, MAX_EXPANSION * self._bytes):
            raise UserError(
                f"{path} unpacks to {total / 1e9:.1f} GB, over {MAX_EXPANSION} times its size. "
                "If you trust it, unzip it and use the folder."
            )

    def _name(self, member: zipfile.ZipInfo, encoding: str) -> str:
        """Return the member's name. A zip does not give its encoding, unless it flags it as UTF-8."""
        if member.flag_bits & 0x800 or member.filename.isascii():
            return member.filename
        raw = member.orig_filename.encode("cp437")  # as which zipfile has read them
        # macOS and Info-ZIP write UTF-8 without the flag. Short names in GBK can pass for it too.
        for each in ("utf-8", encoding) if encoding == "cp437" else (encoding or "utf-8",):
            with suppress(UnicodeError):
                return raw.decode(each)
        if raw.rpartition(b"/")[0].isascii():  # a file's own name is no class
            return member.filename
        raise UserError(
            f"The folder names in {self.root}, such as {raw!r}, are not {encoding or 'UTF-8'}. "
            "Set zip_encoding to their encoding: gbk for Chinese Windows, cp932 for Japanese, or cp850."
        )

    def read(self, name: str) -> bytes:
        member = self._members[name]
        plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # these unpack in bounds
        if member.flag_bits & 1 or not plain or member.file_size > MAX_MEMBER_BYTES:
            raise UserError(f"encrypted, over 2 GiB, or not packed with deflate: unzip {self.root} first")
        if os.getpid() not in self._handles:  # a forked worker would share its parent's file position
            self._handles[os.getpid()] = zipfile.ZipFile(self.root)
        try:
            if not 0 <= member.header_offset < self._bytes:
                raise EOFError("that is outside the file")
            with self._handles[os.getpid()].open(member) as file:
                return file.read(member.file_size)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
            raise UserError(f"damaged in {self.root} at byte {member.header_offset}: {error}") from None

    map = read


Tree = Folder | Archive
