import os
import shutil
import unicodedata
import zipfile
from contextlib import suppress
from itertools import product

import numpy as np
import pytest

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings
from ganforge.data import sources
from ganforge.data.sources import trees


def listing(data, **settings):
    source = sources.open_source(data, DataSettings(**settings), (), print)
    return dict(zip(source.names, source.labels, strict=True))


def test_each_image_is_found_once_and_litter_is_ignored(user):
    wanted = {"cats/A b.JPG": "cats", "cats/deep/er/x.png": "cats", "猫/图.jpeg": "猫"}
    for name in [
        *wanted,
        "cats/._x.jpg",
        "__MACOSX/cats/x.jpg",
        "cats/.ipynb_checkpoints/x.png",
        "../beside.png",
    ]:
        user.put(name)
    for name in ("Thumbs.db", ".DS_Store", "README.md"):
        user.put(name, b"text")
    outside = user.put("../elsewhere/y.png").parent
    links = {"again": "cats", "cats/loop": "..", "up": "..", "a.png": "cats/deep/er/x.png", "self": "self"}
    for name, target in (
        links | {"linked": outside, "z.png": outside / "y.png", "gone.jpg": "nowhere"}
    ).items():
        (user.root / name).symlink_to(target)
    assert listing(user.root) == wanted | {"linked/y.png": "linked"}
    assert user.open().classes == ("cats", "linked", "猫")
    assert "Ignored: README.md\n" in user.told and "gone.jpg: cannot be read" in user.told


def test_our_own_output_is_never_data(user):
    for name in ("a.png", "new/samples/0.png", "runs/old/samples/0.png", "samples/b.png"):
        user.put(name)
    user.put("runs/old/config.toml", b"")
    (user.root / "runs/old/checkpoints").mkdir()
    user.inspect(out=user.root / "seen")
    assert user.open(barred=[user.root / "new"], cache_dir=str(user.root / "cache")).count == 2
    assert "not classes" not in user.told


def test_masks_are_left_out_but_a_namesake_photo_is_not(user):
    for name in ("a.jpg", "b.jpg", "b.png"):
        user.put(name)
    user.put("a.png", np.eye(32, dtype=np.uint8) * 255)
    user.put("alone.png", np.eye(32, dtype=np.uint8) * 255)
    report = user.inspect()
    assert report.count == 4 and report.source.masks == {"a.jpg": ["a.png"]}
    assert "Left out: 1 masks" in "".join(report.lines())


def test_odd_classes_are_reported_and_labels_equal_the_typed_name(user):
    user.numbered(10, unicodedata.normalize("NFD", "café/{}.png"))
    user.put("<b>x/a.png")
    user.put("loose.png")
    user.put("broken/a.png", b"junk")
    (user.root / "empty").mkdir()
    dataset = user.open()
    assert dataset.classes == ("<b>x", "café")
    assert dataset.batches(1, 0).labels.tolist() == [0] + [1] * 10 + [-1]
    for remark in ("not classes: broken, empty", "café has 10 images, <b>x has 1", "no class: 1"):
        assert remark in user.told
    assert user.open(classes=("café",)).count == 10
    with pytest.raises(UserError, match="Did you mean 'café'"):
        user.open(classes=("cafe",))


def test_patterns_match_whole_parts_of_the_path(user):
    for name in ("cat/1.jpg", "cat/old/2.PNG", "bobcat/3.png", "dog/4.jpg"):
        user.put(name)
    assert listing(user.root, include=("cat",)) == {"cat/1.jpg": "cat", "cat/old/2.PNG": "cat"}
    assert list(listing(user.root, include=("*.png",), exclude=("bobcat/",))) == ["cat/old/2.PNG"]
    assert list(listing(user.root, exclude=("old", "[13].*"))) == ["dog/4.jpg"]
    with pytest.raises(UserError, match=r"include = .* leaves no images"):
        listing(user.root, include=("horse",))


def test_split_folders_are_not_classes_but_a_class_named_train_is(user):
    for name in ("set/train/cat/1.png", "set/train/dog/2.png", "set/test/cat/3.png", "set/valid/dog/4.png"):
        user.put(name)
    assert listing(user.root) == {"set/train/cat/1.png": "cat", "set/train/dog/2.png": "dog"}
    assert listing(user.root, split="test") == {"set/test/cat/3.png": "cat"}
    assert listing(user.root, split="val") == {"set/valid/dog/4.png": "dog"}
    assert len(listing(user.root, split="all")) == 4
    with pytest.raises(UserError, match="holdout is for data with no split"):
        listing(user.root, holdout=0.1)
    for name in ("../vehicles/bus/1.png", "../vehicles/train/2.png"):
        user.put(name)
    assert list(listing(user.folder / "vehicles").values()) == ["bus", "train"]
    with pytest.raises(UserError, match="Set holdout"):
        listing(user.folder / "vehicles", split="test")


def test_holdout_divides_and_added_photos_move_none_across(user):
    user.numbered(200)
    train, test = (set(listing(user.root, holdout=0.25, split=split)) for split in ("train", "test"))
    assert not train & test and len(train | test) == 200 and 35 <= len(test) <= 65
    user.numbered(20, "0-new{}.png")
    assert {name for name in listing(user.root, holdout=0.25, split="test") if "new" not in name} == test


def test_nothing_to_train_on_names_the_path_and_what_was_expected(user):
    with pytest.raises(UserError, match=r"nowhere' does not exist.*folder or zip.*mnist"):
        user.open(user.root / "nowhere")
    with pytest.raises(UserError, match=r"No usable images in .*photos.*folder or zip"):
        user.open()
    user.put("data_batch_1", b"\x80\x02")
    user.put("a.jpg", b"junk")
    with pytest.raises(UserError, match=r"(?s)No usable images.*a.jpg: not an image.*data_batch_1: a pickle"):
        user.open()
    user.put("a.jpg", b"")
    with pytest.raises(UserError, match=r"a.jpg: an empty file"):
        user.open()


def test_one_file_is_a_set_of_one(user):
    user.numbered(3)
    assert user.pixels(user.root / "002.png")[:, 0, 0, 0].tolist() == [2]
    (user.root / "link.png").symlink_to(user.put("../blob", (user.root / "001.png").read_bytes()))
    assert user.pixels(user.root / "link.png")[:, 0, 0, 0].tolist() == [1]


def test_fingerprint_follows_the_contents_alone(user):
    user.numbered(3, "{}.bmp")
    first = user.open().fingerprint
    copy = shutil.copytree(user.root, user.folder / "copy", copy_function=shutil.copy)
    (copy / "notes.txt").write_text("no photo")
    archive = user.zipped({path.name: path.read_bytes() for path in user.root.iterdir()})
    assert user.open(copy).fingerprint == user.open(archive, loader="cache").fingerprint == first
    seen, before = {first}, (user.root / "1.bmp").stat()
    user.put("1.bmp", np.full((8, 8), 99, np.uint8))  # the same length, and then the same date
    os.utime(user.root / "1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert user.pixels()[:, 0, 0, 0].tolist() == [0, 99, 2]
    for change in (lambda: None, lambda: user.put("3.bmp"), (user.root / "0.bmp").unlink):
        change()
        seen.add(user.open().fingerprint)
    assert len(seen) == 4


def test_a_zip_reads_like_its_folder_in_every_worker(user):
    user.numbered(200, "set/猫/{:03}.png", side=160)
    user.put("set/dog/a.png")
    members = {str(path.relative_to(user.root)): path.read_bytes() for path in user.root.rglob("*.png")}
    archive = user.zipped(
        members | {"__MACOSX/set/._a.png": b"x", "set/../../out.png": members["set/dog/a.png"]}
    )
    assert np.array_equal(
        user.pixels(archive, size=(160, 160), workers=2), user.pixels(size=(160, 160), workers=1)
    )
    assert user.open(archive).classes == ("dog", "猫")
    assert "out.png: its path leads out of the archive" in user.told


def test_a_zip_from_macos_has_unflagged_utf8_names(user):
    archive = user.zipped({"XXX/a.png": user.put("a.png").read_bytes()})
    archive.write_bytes(archive.read_bytes().replace(b"XXX", "猫".encode()))
    assert user.open(archive).classes == ("猫",)


def test_a_damaged_zip_is_named_with_the_offset(user):
    picture = user.put("a.png").read_bytes()
    archive = user.zipped({"a.png": picture, "b.png": picture}, zipfile.ZIP_STORED)
    data, second = bytearray(archive.read_bytes()), 30 + len("a.png") + len(picture)
    data[second + 100] ^= 1
    archive.write_bytes(data)
    assert f"set.zip at byte {second}: Bad CRC" in user.inspect(archive).skipped["b.png"]
    archive.write_bytes(data[:-30])
    with pytest.raises(UserError, match=r"set.zip is damaged"):
        user.open(archive)


def test_any_damaged_byte_of_a_zip_gives_the_right_pixels_or_a_reason(user):
    archive = user.zipped({f"{n}.pgm": b"P5 4 4 255 " + bytes([n]) * 16 for n in (1, 2)})
    whole = archive.read_bytes()
    for at, flip in product(range(len(whole)), (1, 128)):
        archive.write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
        with suppress(UserError):
            source = sources.open_source(archive, DataSettings(), (), print)
            for name in source.names:
                assert source.read(name)[-16:] == bytes([int(name[0])]) * 16


def test_limits_refuse_before_anything_is_read(user, monkeypatch):
    with zipfile.ZipFile(user.folder / "bomb.zip", "w") as archive:
        archive.writestr("a.png", b"x")
        archive.filelist[0].file_size = 3 << 29
    with pytest.raises(UserError, match=r"unpacks to 1.6 GB, over 200 times"):
        user.open(user.folder / "bomb.zip")
    user.put("a.png")
    os.truncate(user.put("huge.png"), sources.MAX_FILE_BYTES + 1)
    assert user.inspect().skipped == {"huge.png": "over the limit of 1 GiB"}
    monkeypatch.setattr(trees, "MAX_MEMBER_BYTES", 10)
    with pytest.raises(UserError, match="unzip"):
        user.open(user.zipped({"a.png": bytes(11)}))


def test_demo_is_seeded_varied_and_needs_no_cache(user):
    first, second = (user.open("demo", size=(16, 16), classes=("boat", "tree")) for _ in range(2))
    images = first.batches(1, 0).images
    assert (first.count, first.channels, first.classes) == (1365, 3, ("boat", "tree"))
    assert first.fingerprint == second.fingerprint and len(images.unique(dim=0)) == 1365
    assert not user.cache.exists()


@pytest.mark.parametrize(
    "bad",
    [
        {"size": (0, 8)},
        {"channels": 2},
        {"background": 256},
        {"white_level": 0},
        {"holdout": 1},
        {"memory_gb": float("nan")},
        {"cache_gb": 0},
        {"workers": -1},
    ],
)
def test_a_setting_out_of_range_is_named(bad):
    with pytest.raises(UserError, match=f"^{next(iter(bad))} must be"):
        DataSettings(**bad)
