"""Files that hold many pictures: IDX, CIFAR binary, CASIA .gnt and .npy.

A parser raises `UserError` with what is wrong and where; its caller adds the file's name.
"""

import gzip
import io
import math
import mmap
import posixpath
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from ganforge.base.errors import UserError
from ganforge.config.data import MAX_SIDE
from ganforge.data.images.levels import WhiteLevel, array_range, to_uint8
from ganforge.data.sources.trees import MAX_MEMBER_BYTES, Tree

Buffer = bytes | mmap.mmap

KINDS = re.compile(
    r"(?:.*/)?(?:(?P<idx>[^/]*idx3[-._]ubyte(?:\.gz)?)|(?P<gnt>[^/]*\.gnt)|(?P<npy>[^/]*\.npy)"
    r"|(?P<cifar10>(?:data_batch_\d+|test_batch)\.bin)|(?P<cifar100>(?:train|test)\.bin))",
    re.IGNORECASE,
)
# Label bytes before each picture (the last is the class), the file that names the classes, and their number.
CIFAR = {"cifar10": (1, "batches.meta.txt", 10), "cifar100": (2, "fine_label_names.txt", 100)}


class Records(NamedTuple):
    picture: Callable[[int], np.ndarray]  # uint8 [H, W] or [H, W, C]
    labels: Sequence[str]  # one a picture; "" for none
    note: str = ""


def parse_idx(data: Buffer, dimensions: int) -> np.ndarray:
    """Parse IDX: two zero bytes, a type (8 is uint8), the dimensions, their big-endian sizes, the values."""
    start = 4 + 4 * dimensions
    packed = data[:2] == b"\x1f\x8b"
    stream = gzip.GzipFile(fileobj=io.BytesIO(data)) if packed else io.BytesIO(data[:start])
    try:
        header = stream.read(start)
        if len(header) < start or header[:4] != bytes([0, 0, 8, dimensions]):
            raise UserError(f"byte 0 does not start the header of a {dimensions}-dimensional uint8 IDX file")
        shape = struct.unpack(f">{dimensions}I", header[4:])
        end = start + math.prod(shape)
        if not all(1 <= side <= MAX_SIDE for side in shape[1:]):
            raise UserError(f"byte 8 gives pictures of {shape[2]}x{shape[1]}; a side may be 1 to {MAX_SIDE}")
        if packed and end > MAX_MEMBER_BYTES:
            raise UserError("its header promises over 2 GiB: gunzip it first")
        data = header + stream.read(end - start + 1) if packed else data
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"its gzip stream is damaged ({error})") from None
    if len(data) != end:
        found = f"ends at byte {len(data)}" if len(data) < end else "goes on"
        raise UserError(f"its header promises {end} bytes, but it {found}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def parse_cifar(data: Buffer, label_bytes: int, classes: Sequence[str]) -> Records:
    """Parse CIFAR's records: the labels, then 32x32 planes of red, green and blue."""
    length = label_bytes + 3 * 32 * 32
    if len(data) % length:
        raise UserError(f"the record at byte {len(data) // length * length} is cut short")
    rows = np.frombuffer(data, np.uint8).reshape(-1, length)
    labels = rows[:, label_bytes - 1]
    if (wrong := np.flatnonzero(labels >= len(classes))).size:
        raise UserError(f"the record at byte {wrong[0] * length} is in none of the {len(classes)} classes")
    pictures = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Records(pictures.__getitem__, [classes[label] for label in labels.tolist()])


def parse_gnt(data: Buffer) -> Records:
    """Parse CASIA's records: a size, a GBK character, width and height, then grey pixels by rows."""
    places, labels = [], []
    at = 0
    while at < len(data):
        if at + 10 > len(data):
            raise UserError(f"the record at byte {at} is cut short")
        size, code, width, height = struct.unpack_from("<I2sHH", data, at)
        if size != 10 + width * height or not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
            raise UserError(f"the record at byte {at} claims {size} bytes for {width}x{height} pixels")
        if at + size > len(data):
            raise UserError(f"the record at byte {at} is cut short")
        label = code.strip(b"\0").decode("gbk", "replace")  # a symbol's one-byte code is padded
        labels.append(label if len(label) == 1 and label != "\ufffd" else f"0x{code.hex()}")
        places.append(((height, width), at + 10))
        at += size
    return Records(lambda i: np.ndarray(places[i][0], np.uint8, data, places[i][1]), labels)  # type: ignore[arg-type]


def parse_npy(data: Buffer) -> np.ndarray:
    """Return a view of the values, where `np.load` would copy a zip's. Object arrays are refused."""
    head, npy = io.BytesIO(data[: 1 << 16]), np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(head)[0] == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(head)
        values = np.frombuffer(data, dtype, math.prod(shape), head.tell())
        return values.reshape(shape, order="F" if fortran else "C")
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise UserError(f"it is not a whole array of numbers ({error})") from None


def from_array(array: np.ndarray, white_level: WhiteLevel) -> Records:
    """Return the pictures of [N, H, W], [N, H, W, C] or [N, C, H, W], with one scaling for them all."""
    shape, channels = array.shape, (1, 3, 4)
    if array.ndim == 4 and shape[3] not in channels and shape[1] in channels:
        array = array.transpose(0, 2, 3, 1)
    # Three dimensions that end in a channel count are one picture, not a stack of slivers.
    if array.ndim not in (3, 4) or (array.shape[-1] in channels) != (array.ndim == 4) or not array.size:
        raise UserError(f"its shape is {shape}, not [N, H, W], [N, H, W, C] or [N, C, H, W] with C 1, 3 or 4")
    if array.dtype.kind not in "buif":
        raise UserError(f"it holds {array.dtype}, not real numbers")
    low, high = array_range(array, white_level)
    note = "" if (low, high) == (0, 255) else f"values from {low:g} to {high:g} are scaled to black to white"
    return Records(lambda i: to_uint8(array[i], low, high), [""] * len(array), note)


def kind_of(tree: Tree, name: str) -> str | None:
    kind = match.lastgroup if (match := KINDS.fullmatch(name)) else None
    return None if kind == "cifar100" and companion(tree, name, kind) is None else kind  # a common name


def companion(tree: Tree, name: str, kind: str) -> str | None:
    """Return the file beside `name` that holds its labels or its class names, if there is one."""
    folder, base = posixpath.split(name)
    if kind == "idx":
        base = base.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    path = posixpath.join(folder, CIFAR[kind][1] if kind in CIFAR else base)
    return next((p for p in (path, path + ".gz") if p != name and p in tree.files), None)


def read_records(tree: Tree, name: str, kind: str, white_level: WhiteLevel) -> Records:
    other = companion(tree, name, kind)
    reading = name
    try:
        data = tree.map(name)
        if kind == "gnt":
            return parse_gnt(data)
        if kind == "npy":
            return from_array(parse_npy(data), white_level)
        if kind in CIFAR:
            label_bytes, _, count = CIFAR[kind]
            named = tree.read(other).decode(errors="replace").split() if other else []
            return parse_cifar(data, label_bytes, named or [str(label) for label in range(count)])
        pictures = parse_idx(data, 3)
        if name.rpartition("/")[2].startswith("emnist-"):  # EMNIST stores its pictures by columns
            pictures = pictures.transpose(0, 2, 1)
        if other is None:
            return Records(pictures.__getitem__, [""] * len(pictures), "no labels file lies beside it")
        reading = other
        labels = parse_idx(tree.map(other), 1)
        if len(labels) != len(pictures):
            raise UserError(f"it has {len(labels)} labels for {len(pictures)} pictures")
        return Records(pictures.__getitem__, list(map(str, labels.tolist())))
    except UserError as error:
        raise UserError(f"Cannot use {tree.root}/{reading}: {error}. Replace it, or set exclude.") from None
