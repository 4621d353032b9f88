"""Sets as they unpack. Each is read rightly or refused with its cure, and never wrongly."""

import io
import json
import os
import random
import shutil
import struct
import zipfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings
from ganforge.data.sources import open_source


@cache
def encoded(kind, suffix, number, size=(32, 32)):
    rng, file = np.random.default_rng(number), io.BytesIO()
    if kind == "photo":
        image = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size)
    else:
        marks, (y, x) = np.zeros(size[::-1], np.uint8), rng.integers(0, 20, 2)
        marks[y : y + 9, x : x + 9] = 255
        image = Image.fromarray(marks)
    image.save(file, Image.registered_extensions()[suffix.lower()])
    return file.getvalue()


def build(root, patterns, count=3):
    """Each pattern is `count` photos, or after a ! black and white pictures."""
    for pattern in patterns.split():
        for number in range(count):
            (path := root / pattern.lstrip("!").format(number)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded("mask" if pattern[0] == "!" else "photo", path.suffix, number))
    return root


def opened(data, **settings):
    return open_source(data, DataSettings(**settings), (), print)


def summary(data, **settings):
    """The count of each class, the images with a mask, and the files that are held out."""
    source = opened(data, **settings)
    return Counter(source.labels), len(source.masks), source.left_out["test"] + source.left_out["val"]


def mvtec(category):
    folders = " ".join(f"{category}/{each}/00{{}}.png" for each in ("train/good", "test/good", "test/crack"))
    return f"{folders} !{category}/ground_truth/crack/00{{}}_mask.png "


def each(pattern, *names):
    return "".join(pattern.replace("@", name) + " " for name in names)


TWO, NONE = {"a": 3, "b": 3}, {"": 3}
LAYOUTS = {
    "MVTec AD": (mvtec("bottle"), {"good": 3}, 0, 6),
    "MVTec AD, two categories": (mvtec("bottle") + mvtec("cable"), {"bottle": 3, "cable": 3}, 0, 12),
    "VisA": (
        each("pcb1/Data/Images/@/00{}.JPG", "Anomaly", "Normal") + "!pcb1/Data/Masks/Anomaly/00{}.png",
        {"Anomaly": 3, "Normal": 3}, 3, 0,
    ),
    "suffixes": (
        "a{}.png !a{}_GT.png b{}.jpg !b{}_label.bmp c{}.jpg !c{}_mask.png d{}.png !d{}_L.png", {"": 12}, 12, 0
    ),
    "prefixes": ("img_{}.png !mask_{}.png", NONE, 3, 0),
    "siblings": ("images/{}.jpg !masks/{}.png", NONE, 3, 0),
    "JPEG masks": ("Kvasir-SEG/images/c{}.jpg !Kvasir-SEG/masks/c{}.jpg", NONE, 3, 0),
    "several masks": (each("@/@({}).png !@/@({})_mask.png !@/@({})_mask_1.png", "a", "b"), TWO, 6, 0),
    "DRIVE": (each("@/images/2{}_@.tif !@/1st_manual/2{}_manual1.gif", "training", "test"), NONE, 3, 3),
    "Cityscapes": (
        each("leftImg8bit/@/a/a_{}_19_leftImg8bit.png !gtFine/@/a/a_{}_19_gtFine_ids.png", "train", "val"),
        {"a": 3}, 3, 3,
    ),
    "VOC": ("VOC/JPEGImages/7_{}.jpg " + each("!VOC/Segmentation@/7_{}.png", "Class", "Object"), NONE, 3, 0),
    "COCO": (
        "train2017/1{}.jpg val2017/2{}.jpg test2017/3{}.jpg !annotations/panoptic_train2017/1{}.png",
        NONE, 3, 6
    ),
    "YOLO": (each("images/@/{}.jpg", "train", "val"), NONE, 0, 3),
    "Roboflow": (each("@/images/{}_jpg.rf.e1.jpg", "train", "valid", "test"), NONE, 0, 6),
    "Kaggle": (
        each("seg_train/seg_train/@/{}.jpg seg_test/seg_test/@/{}.jpg", "a", "b")
        + "seg_pred/seg_pred/{}.jpg",
        TWO, 0, 6,
    ),
    "unlabelled test": (each("TrainingSet/@/{}.jpg", "a", "b") + "test1/{}.jpg", TWO, 0, 3),
    "test beside": (each("@/{}.jpg test/@/{}.jpg", "a", "b"), TWO, 0, 6),
    "test beside train": (each("@/{}.jpg test/@/{}.jpg", "a", "train"), {"a": 3, "train": 3}, 0, 6),
    "splits in classes": (each("@/train/{}.jpg @/test/{}.jpg", "a", "b"), TWO, 0, 6),
    "splits in names": ("train_{}.jpg test_{}.jpg", NONE, 0, 3),
    "CASIA": (each("HWDB_Train/Train/@/{}.png HWDB_Test/Test/@/{}.png", "a", "b"), TWO, 0, 6),
    "selected": (each("Selected_to_train/@/{}.png Selected_to_test/@/{}.png", "a", "b"), TWO, 0, 6),
    "extra training": (each("train/@/{}.jpg train_extra/@/{}.jpg val/@/{}.jpg", "a"), {"a": 6}, 0, 3),
    "CycleGAN": (each("@A/{}.jpg @B/{}.jpg", "train", "test"), {"A": 3, "B": 3}, 0, 6),
    "awkward classes": (
        each("@/{}.png", "train", "test_tube", "mask"), {"train": 3, "test_tube": 3, "mask": 3}, 0, 0
    ),
    "face masks": (each("@_mask/{}.jpg", "with", "without"), {"with_mask": 3, "without_mask": 3}, 0, 0),
    "drawings": (each("!@/{}.png", "face", "mask") + "!face/{}.bmp", {"face": 6, "mask": 3}, 0, 0),
    "namesakes": ("{}.jpg {}.gif", {"": 6}, 0, 0),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_is_read_with_no_settings(name, tmp_path):
    patterns, *expected = LAYOUTS[name]
    assert list(summary(build(tmp_path / "set", patterns))) == expected
    assert list(summary(shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")))[1:] == expected[1:]


@pytest.mark.parametrize(
    ("patterns", "doubt", "cure", "expected"),
    [
        (each("@/{}.jpg", "a", "b", "test"), "test may be held out", {"exclude": ("test",)}, TWO),
        (each("@/{}.jpg", "train", "test", "a"), "may be splits", {"layout": "classes"}, 9),
        (each("x/@/{}.jpg y/@/{}.jpg", "a", "b"), "same subfolders", {"include": ("x",)}, TWO),
        (each("x/@/{}.jpg y/@/{}.jpg", "a", "b"), "same subfolders", {"layout": "inner-classes"}, 12),
        (
            each("x/@/{}.jpg y/train/@/{}.jpg y/test/@/{}.jpg", "a", "b"),
            "same subf",
            {"include": ("y",)},
            TWO,
        ),
        ("a/{}.jpg !gt/a/{}/x.png", "exclude=gt\\.", {"exclude": ("gt",)}, 3),
        ("a/{}.jpg !b/{}.png", "b/0.png, may be masks", {"layout": "classes"}, TWO),
        ("a/{}.jpg b/{}.jpg !mask/{}.png", "may be masks", {"exclude": ("mask",)}, TWO),
        ("images/{}.jpg labels/{}.jpg", "may be masks", {"exclude": ("labels",)}, NONE),
    ],
)
def test_a_doubt_is_refused_and_its_setting_decides(patterns, doubt, cure, expected, tmp_path):
    with pytest.raises(UserError, match=f"{doubt}.*layout=classes"):
        opened(build(tmp_path, patterns))
    found = summary(tmp_path, **cure)[0]
    assert expected in (found, found.total())


def test_each_crack_has_its_own_mask(tmp_path):
    source = opened(build(tmp_path, mvtec("bottle") + mvtec("cable")) / "bottle", split="all")
    assert Counter(source.labels) == {"crack": 3, "good": 6}
    assert source.masks == {f"test/crack/00{n}.png": [f"ground_truth/crack/00{n}_mask.png"] for n in range(3)}
    assert opened(tmp_path, split="test").masks["cable/test/crack/001.png"] == [
        "cable/ground_truth/crack/001_mask.png"
    ]


def test_a_grey_photo_beside_its_jpeg_is_kept(user):
    for number in range(3):
        user.put(f"{number}.jpg", user.scene(number))
        user.put(f"{number}.png", user.scene(number).convert("L"))
    assert user.inspect().count == 6 and user.inspect(layout="legacy").count == 3


@pytest.mark.parametrize("name", ["test.txt", "autosplit_test.txt", "images_test.txt", "TestImages.txt"])
def test_lists_hold_images_out(name, tmp_path):
    (build(tmp_path, "JPEGImages/00{}.jpg") / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main" / name).write_text("001\r\n")
    assert opened(tmp_path).names == ["JPEGImages/000.jpg", "JPEGImages/002.jpg"]
    assert opened(tmp_path, split="test").names == ["JPEGImages/001.jpg"]


def test_stylegan_shards_are_not_classes(tmp_path):
    names = [f"0000{shard}/img{shard}{n}.png" for shard in "01" for n in range(3)]
    build(tmp_path / "set", "00000/img0{}.png 00001/img1{}.png")
    for labels, expected in (([[n, i % 3] for i, n in enumerate(names)], "012012"), (None, "")):
        (tmp_path / "set/dataset.json").write_text(json.dumps({"labels": labels}))
        assert (
            "".join(opened(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")).labels) == expected
        )


def test_sets_of_records_are_not_merged_and_keep_their_splits(user):
    for name in ("digits", "letters"):
        user.put(f"emnist-{name}-train-images-idx3-ubyte", struct.pack(">4I", 0x803, 2, 4, 4) + bytes(32))
        user.put(f"emnist-{name}-train-labels-idx1-ubyte", struct.pack(">2I", 0x801, 2) + b"\1\2")
    with pytest.raises(UserError, match=r"several sets.*which set with include"):
        opened(user.root)
    assert opened(user.root, include=("*digits*",)).labels == ["1", "2"]
    for folder in ("HWDB1.1trn_gnt", "HWDB1.1tst_gnt"):
        user.put(f"../casia/{folder}/1.gnt", struct.pack("<I2sHH", 26, "五".encode("gbk"), 4, 4) + bytes(16))
    assert opened(user.folder / "casia").names == ["HWDB1.1trn_gnt/1.gnt/0"]


def test_a_zip_in_another_encoding_or_with_repeated_names(user):
    picture = encoded("photo", ".png", 0)
    archive = user.zipped({"@0/a.png": picture, "@1/a.png": picture})
    archive.write_bytes(
        archive.read_bytes().replace(b"@0/", "五/".encode("gbk")).replace(b"@1/", b"\xd2\xbb/")
    )
    with pytest.raises(UserError, match=r"not UTF-8.*zip_encoding.*gbk"):
        opened(archive)
    assert sorted(opened(archive, zip_encoding="gbk").labels) == ["一", "五"]
    with zipfile.ZipFile(archive, "w") as repeating, pytest.warns(UserWarning, match="Duplicate"):
        for _ in range(3):
            repeating.writestr("a.png", picture)
    assert "repeats their names: 2 (a.png" in "".join(user.inspect(archive).lines())


def test_pairs_by_letter_or_by_mask_and_no_picture_is_halved_on_a_guess(user):
    build(user.root / "letters", each("@A/{}.jpg @B/{}.jpg", "train", "test"))
    for split in ("train", "test"):
        source = opened(user.root / "letters", task="translate", split=split)
        assert [source.partners[name] for name in source.names] == [f"{split}A/{n}.jpg" for n in range(3)]
    for n in range(3):
        user.put(f"wide/train_img/town_{n}_left.png", encoded("photo", ".png", n, (64, 32)))
        user.put(f"wide/train_label/town_{n}_ids.png", encoded("mask", ".png", n, (64, 32)))
    with pytest.raises(UserError, match="pairs=mask-photo"):
        opened(user.root / "wide", task="translate")
    for pairs, channels in (("mask-photo", 3), ("photo-mask", 1)):
        report = user.inspect(user.root / "wide", task="translate", pairs=pairs)
        assert (report.own_sizes, report.channels) == ({(64, 32): 3}, channels)
    with pytest.raises(UserError, match=r"no seam.*pairs=left-right"):
        opened(user.root / "wide/train_img", task="translate")


@pytest.mark.parametrize(
    ("task", "pairs"), [("translate", "right-left"), ("translate", "photo-mask"), ("colorize", "left-right")]
)
def test_pairs_is_refused_beside_folders_of_inputs_and_targets(task, pairs, tmp_path):
    build(tmp_path, "input/{}.jpg target/{}.jpg")
    with pytest.raises(UserError, match=f"pairs={pairs} does not apply"):
        opened(tmp_path, task=task, pairs=pairs)
    stored = open_source(tmp_path, DataSettings(task=task, pairs=pairs), (), print, lenient=True)
    assert len(stored.partners) == 3 and stored.input_half == "none"


@pytest.mark.parametrize("fit", ["crop", "patch"])
@pytest.mark.parametrize("marks", ["mask", "outline"])
def test_crops_hold_the_defect(marks, fit, user):
    for number, left in enumerate((2, 60, 150, 190)):
        photo, mask = np.array(user.scene(number, (200, 40))), np.zeros((40, 200), np.uint8)
        photo[18:24, left : left + 6], mask[18:24, left : left + 6] = (255, 0, 255), 255
        user.put(f"{number}.png", photo)
        outline = {"shapes": [{"points": [[left, 18], [left + 6, 24]]}]}
        user.put(
            *(
                (f"{number}_mask.png", mask)
                if marks == "mask"
                else (f"{number}.json", json.dumps(outline).encode())
            )
        )
    images = user.batch(user.open(size=(32, 32), fit=fit).batches(64, 0), 0)[0]
    assert (images[..., 1] < 16).any((1, 2)).all()
    broken = user.put("3_mask.png" if marks == "mask" else "3.json", b"junk").name
    assert f"its mask {broken} is unusable" in user.inspect().skipped["3.png"]


@pytest.mark.parametrize("pattern", ["{}.png", "a/{}.png b/{}.png"])
def test_a_zip_of_a_folder_has_its_holdout_and_fingerprint(pattern, user):
    archive = shutil.make_archive(user.folder / "set", "zip", user.folder, build(user.root, pattern, 20).name)
    own, zipped = (opened(data, holdout=0.3, split="test").names for data in (user.root, archive))
    assert own and zipped == [f"photos/{name}" for name in own]
    assert user.open().fingerprint == user.open(archive).fingerprint


@pytest.mark.parametrize("settings", [{"exclude": ("old",)}, {"include": ("a", "old")}])
def test_a_pattern_that_matches_nothing_is_named(settings, tmp_path):
    with pytest.raises(UserError, match=f"'old' of {next(iter(settings))} matches nothing"):
        opened(build(tmp_path, "a/{}.png b/{}.png"), **settings)


def test_endless_folders_and_links_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match="link that loops"):
        opened(tmp_path / "loop")
    with pytest.raises(UserError, match="link that loops"):
        opened(build(tmp_path / "set", "a/{}.png"), task="classify", unlabeled=str(tmp_path / "loop"))
    os.makedirs(tmp_path / ("d/" * 120))
    with zipfile.ZipFile(tmp_path / "deep.zip", "w") as archive:
        archive.writestr("d/" * 1200 + "a.png", b"x")
    for data in ("d", "deep.zip"):
        with pytest.raises(UserError, match="over 100 deep"):
            opened(tmp_path / data)


CLASSES = [
    "cat",
    "dog",
    "五",
    "007",
    "train",
    "test",
    "test_tube",
    "train_station",
    "mask",
    "masks",
    "label",
    "images",
    "val",
    "gt",
    "data",
    "extra",
]
SPELLINGS = ("{}", "{}_set", "seg_{}", "{}2017", "my-{}-images", "{}Data", "Selected to {}", "{0}/{0}")
WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
PLACINGS = (  # of a photo and of its mask
    ("{split}/{label}/{stem}", "{split}/{label}/{stem}{joint}{word}"),
    ("{split}/{label}/{stem}", "{split}/{label}/{word}{joint}{stem}"),
    ("{split}/images/{label}/{stem}", "{split}/{word}/{label}/{stem}"),
    ("images/{split}/{label}/{stem}", "{word}/{split}/{label}/{stem}"),
    ("{label}/{split}/{stem}", "{label}/{split}/{stem}{joint}{word}"),
)


def random_tree(rng):
    """Each photo's split, class and masks."""
    case, spelling = rng.choice([str, str.title, str.upper]), rng.choice(SPELLINGS)
    splits = rng.choice([["train"], ["train", "test"], ["train", "val"], ["train", "val", "test"]])
    folders = {s: spelling.format(case(rng.choice(WORDS[s]))) if len(splits) > 1 else "" for s in splits}
    labels = rng.choice([[""], *(rng.sample(CLASSES, n) for n in (2, 3, 4))])
    labels += ["bird"] * (labels != [""])
    placing, masked, same = rng.choice(PLACINGS), rng.random() < 0.5, rng.random() < 0.5
    word, joint = case(rng.choice(["mask", "masks", "gt", "labels", "ground_truth"])), rng.choice("_-. ")
    wrapper, suffix, truth = (
        rng.choice(["", "set/", "archive/training data/"]),
        rng.choice([".jpg", ".png"]),
        {},
    )
    for split in splits:
        for label in labels:
            for number in range(3):
                parts = {
                    "split": folders[split],
                    "label": label,
                    "stem": f"p{number if same else len(truth)}",
                }
                photo, mask = (
                    "/".join(
                        filter(None, (wrapper + each.format(**parts, word=word, joint=joint)).split("/"))
                    )
                    for each in placing
                )
                truth[photo + suffix] = split, label, [mask + ".png"] * masked
    return truth


def test_random_trees_are_read_rightly_or_refused(tmp_path):
    refused, trees = 0, 150
    for seed in range(trees):
        truth = random_tree(random.Random(seed))
        with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
            for number, (photo, (_, _, masks)) in enumerate(truth.items()):
                archive.writestr(photo, encoded("photo", Path(photo).suffix, number % 5))
                for mask in masks:
                    archive.writestr(mask, encoded("mask", ".png", number % 5))
        try:
            sources = {s: opened(tmp_path / "set.zip", split=s) for s in {s for s, _, _ in truth.values()}}
        except UserError as error:
            refused += 1
            assert "DATA" in str(error) or "exclude=" in str(error), (seed, sorted(truth)[::3])
            continue
        found = {
            name: (split, label, source.masks.get(name, []))
            for split, source in sources.items()
            for name, label in zip(source.names, source.labels, strict=True)
        }
        assert found == truth, seed
    assert refused < 0.15 * trees
