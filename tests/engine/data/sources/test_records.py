import gzip
import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ganforge.base.errors import UserError
from ganforge.data.sources.records import parse_cifar, parse_gnt, parse_idx, parse_npy

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
glyphs = st.lists(
    st.tuples(st.sampled_from("啊阿一龥!A"), arrays(np.uint8, array_shapes(min_dims=2, max_dims=2))),
    min_size=1,
    max_size=5,
)
PICTURES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def gnt(records):
    return b"".join(
        struct.pack("<I2sHH", 10 + pixels.size, label.encode("gbk"), *pixels.shape[::-1]) + pixels.tobytes()
        for label, pixels in records
    )


def cifar(labels, pictures):
    return b"".join(
        bytes(label) + p.transpose(2, 0, 1).tobytes() for label, p in zip(labels, pictures, strict=True)
    )


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@seeded
@given(arrays(np.uint8, array_shapes(min_dims=1, max_dims=3)), st.booleans(), st.data())
def test_idx_round_trips_and_any_cut_is_refused(array, packed, data):
    file = gzip.compress(idx(array), mtime=0) if packed else idx(array)
    assert np.array_equal(parse_idx(file, array.ndim), array)
    with pytest.raises(UserError):
        parse_idx(file[: data.draw(st.integers(0, len(file) - 1))], array.ndim)


@seeded
@given(glyphs, st.data())
def test_gnt_round_trips_and_a_cut_gives_its_records_offset(records, data):
    parsed, last = parse_gnt(gnt(records)), len(gnt(records[:-1]))
    assert list(parsed.labels) == [label for label, _ in records]
    assert all(np.array_equal(parsed.picture(i), pixels) for i, (_, pixels) in enumerate(records))
    with pytest.raises(UserError, match=f"at byte {last} is cut short"):
        parse_gnt(gnt(records)[: data.draw(st.integers(last + 1, len(gnt(records)) - 1))])


@seeded
@given(arrays(st.sampled_from(["u1", ">u2", "<i4"]), array_shapes(min_dims=3, max_dims=4)), st.booleans())
def test_npy_round_trips(array, fortran):
    assert np.array_equal(parse_npy(npy(np.asfortranarray(array) if fortran else array)), array)


@pytest.mark.parametrize(
    ("parse", "file"),
    [
        (lambda file: parse_idx(file, 3), idx(PICTURES[:2, :3, :3, 0])),
        (lambda file: parse_idx(file, 3), gzip.compress(idx(PICTURES[:2, :3, :3, 0]), mtime=0)),
        (parse_gnt, gnt([("啊", PICTURES[0, :3, :2, 0])] * 3)),
        (lambda file: parse_cifar(file, 1, "abc"), cifar([[1]], PICTURES[:1])),
        (parse_npy, npy(PICTURES[:1, :2, :2])),
    ],
    ids=["idx", "gzipped idx", "gnt", "cifar", "npy"],
)
@seeded
@given(st.integers(0, 80), st.integers(0, 4), st.binary(max_size=4))
def test_damage_is_parsed_or_refused_and_never_crashes(parse, file, at, removed, added):
    with suppress(UserError):
        parse(file[:at] + added + file[at + removed :])


def test_an_mnist_folder_with_gzipped_twins(user):
    grey, labels = PICTURES[..., 0], np.uint8([3, 1, 3, 2, 1, 9])
    user.put("raw/train-images-idx3-ubyte", idx(grey[:4]))
    user.put("raw/train-images-idx3-ubyte.gz", gzip.compress(idx(grey[:4])))
    user.put("raw/train-labels-idx1-ubyte.gz", gzip.compress(idx(labels[:4])))
    user.put("raw/t10k-images.idx3-ubyte", idx(grey[4:]))
    user.put("raw/t10k-labels.idx1-ubyte", idx(labels[4:]))
    assert np.array_equal(user.pixels(), grey[:4, ..., None])
    assert np.array_equal(user.pixels(classes=("3",))[..., 0], grey[[0, 2]])
    assert user.open(split="test").classes == ("1", "9")
    assert user.open(user.root / "raw/t10k-images.idx3-ubyte").classes == ("1", "9")
    user.put("raw/t10k-labels.idx1-ubyte", idx(labels))
    with pytest.raises(UserError, match=r"t10k-labels.idx1-ubyte: it has 6 labels for 2 pictures"):
        user.open(split="test")


def test_cifar_10_and_100(user):
    user.put("10/data_batch_1.bin", cifar([[2], [0], [2], [1]], PICTURES[:4]))
    user.put("10/test_batch.bin", cifar([[0], [7]], PICTURES[4:]))
    user.put("10/batches.meta.txt", b"plane\ncar\nbird\n\n")
    user.put("100/train.bin", cifar([[0, 1]] * 6, PICTURES))
    user.put("100/fine_label_names.txt", b"apple\nbee\n")
    dataset = user.open(user.root / "10")
    assert np.array_equal(dataset.batches(1, 0).images, PICTURES[:4])
    assert [dataset.classes[label] for label in dataset.batches(1, 0).labels] == [
        "bird",
        "plane",
        "bird",
        "car",
    ]
    assert np.array_equal(user.pixels(user.root / "100", classes=("bee",)), PICTURES)
    with pytest.raises(
        UserError, match=r"test_batch.bin: the record at byte 3073 is in none of the 3 classes"
    ):
        user.open(user.root / "10", split="test")


def test_gnt_files_by_writer_and_character_in_a_zip(user):
    ink = np.zeros((8, 4), np.uint8)
    files = {"1001-c.gnt": gnt([("啊", ink), ("!", ink)]), "1002-c.gnt": gnt([("啊", ink + 9), ("阿", ink)])}
    assert files["1001-c.gnt"][4:6] == b"\xb0\xa1"
    assert user.open(user.zipped(files)).classes == ("!", "啊", "阿")
    chosen = user.pixels(user.zipped(files), size=(8, 8), fit="pad", classes=("啊",), include=("1002-*",))
    assert chosen[:, 0, :, 0].tolist() == [[255, 255, 9, 9, 9, 9, 255, 255]]
    user.put("1003-c.gnt", files["1001-c.gnt"] + struct.pack("<I2sHH", 2**31, b"ab", 4, 4))
    with pytest.raises(UserError, match=r"1003-c.gnt: the record at byte 84 claims 2147483648 bytes for 4x4"):
        user.open()


def test_an_idx_header_past_the_limits_is_refused_unread():
    with pytest.raises(UserError, match="over 2 GiB"):
        parse_idx(gzip.compress(bytes([0, 0, 8, 3]) + struct.pack(">3I", 10**8, 28, 28)), 3)
    with pytest.raises(UserError, match="a side may be 1 to 4096"):
        parse_idx(bytes([0, 0, 8, 3]) + struct.pack(">3I", 1, 28, 10**6), 3)


@pytest.mark.parametrize(
    ("array", "note"),
    [
        (PICTURES, None),
        (PICTURES.transpose(0, 3, 1, 2), None),
        (PICTURES.astype(np.int64), None),
        (PICTURES.astype(np.float64), None),
        (PICTURES.astype(np.float32) / 255, "from 0 to 1 "),
        (PICTURES.transpose(0, 3, 1, 2) / 127.5 - 1, "from -1 to 1 "),
        (PICTURES.astype(np.uint16) * 257, "from 0 to 65535 "),
    ],
)
def test_arrays_get_one_stated_scaling(user, array, note):
    assert np.array_equal(user.pixels(array), PICTURES)
    assert note in user.told if note else "scaled" not in user.told
    assert not user.cache.exists()
    assert np.array_equal(user.pixels(user.put("set.npy", npy(array))), PICTURES)


def test_binary_arrays_are_black_and_white(user):
    bits = PICTURES[..., :1] > 127
    for array in (bits, bits.astype(np.uint8)[..., 0]):
        assert np.array_equal(user.pixels(array), bits * 255)


@pytest.mark.parametrize(
    ("array", "why"),
    [
        (np.where(PICTURES == 7, np.nan, 0.5), "NaN"),
        (PICTURES.astype(np.uint16) * 16, "white_level"),
        ((PICTURES - 128.0) / 50, "white_level"),
        (PICTURES[0], r"shape is \(32, 32, 3\)"),
        (PICTURES[..., :2], "shape"),
        (PICTURES[:0], "shape"),
        (PICTURES.astype(object), "object|OBJECT"),
    ],
)
def test_arrays_that_would_mislead_are_refused(user, array, why):
    for data in (array, user.put("set.npy", npy(array))):
        with pytest.raises(UserError, match=why):
            user.open(data)
