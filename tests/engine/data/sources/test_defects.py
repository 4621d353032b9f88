"""Defects as annotation tools save them. A photo whose annotation is in doubt never passes as good."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as codec

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings
from ganforge.data.sources import open_source

W, H = 96, 64
BOX = (10, 20, 30, 12)  # left, top, width, height
YOLO = f"0 {25 / W} {26 / H} {30 / W} {12 / H}\r\n"


def opened(data, **settings):
    return open_source(data, DataSettings(task="paint", **settings), (), print)


def found(source):
    return {
        name: [(each.label, each.left, each.top, *each.mask.shape[::-1]) for each in defects]
        for name, defects in source.defects.items()
    }


def photos(user, *names):
    for seed, name in enumerate(names):
        user.put(name, user.scene(seed, (W, H)))


def write(user, name, content):
    user.put(name, (content if isinstance(content, str) else json.dumps(content)).encode("utf-8-sig"))


def mask(left=10, top=20, width=30, height=12, value=255):
    values = np.zeros((H, W), np.uint8)
    values[top : top + height, left : left + width] = value
    return values


def shape(points, kind="polygon", label="dent", **more):
    return {"label": label, "points": points, "shape_type": kind, **more}


def labelme(*shapes, width=W):
    return {"shapes": shapes, "imageWidth": width, "imageHeight": H}


def coco(files, width=W):
    return {
        "images": [{"id": i, "file_name": n, "width": width, "height": H} for i, n in enumerate(files)],
        "annotations": [{"image_id": i, "category_id": 0} | a for i, n in enumerate(files) for a in files[n]],
        "categories": [{"id": 0, "name": "dent"}, {"id": 1, "name": "rust"}],
    }


def rle(values):
    return {"size": [H, W], "counts": codec.encode(np.asfortranarray(values > 0))["counts"].decode()}


def voc(*objects, width=W):
    each = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    )
    body = "".join(each.format(n, x + 1, y + 1, x + w, y + h) + "</object>" for n, x, y, w, h in objects)
    return f"<annotation><size><width>{width}</width><height>{H}</height></size>{body}</annotation>"


@pytest.mark.parametrize("seed", range(3))
def test_random_defects_read_alike_in_every_format(user, seed):
    rng, truth, rings = np.random.default_rng(seed), [], []
    for left in (0, 48):
        angles = np.arange(7) * 2 * np.pi / 7 + rng.random()
        offsets = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(13, 21, (7, 1))
        rings.append(offsets + np.array([left + 24, rng.uniform(22, 42)]))
        large = Image.new("L", (8 * W, 8 * H))
        ImageDraw.Draw(large).polygon((8 * rings[-1]).ravel().tolist(), 255)
        truth.append(np.asarray(large.reduce(8)) > 127)
    names = ["dent", "rust"]
    boxes = [(x, y, r - x, b - y) for x, y, r, b in (Image.fromarray(each).getbbox() for each in truth)]
    named = [(name, *box) for name, box in zip(names, boxes, strict=True)]

    def lines(rows):
        return "\n".join(" ".join(map(str, [i, *np.ravel(np.divide(r, (W, H)))])) for i, r in enumerate(rows))

    def as_coco(key, values):
        return coco({"a.jpg": [{"category_id": i, key: value} for i, value in enumerate(values)]})

    def runs(each):
        return np.diff(np.flatnonzero(np.diff(each.T.ravel(), prepend=each[0, 0])), prepend=0, append=W * H)

    drawn = [shape(ring.tolist(), label=name) for name, ring in zip(names, rings, strict=True)]
    files = {  # with the least IoU; boxes have none
        "labelme/a.json": (labelme(*drawn), 0.88),
        "polygons/all.json": (as_coco("segmentation", [[r.ravel().tolist()] for r in rings]), 0.96),
        "rle/all.json": (as_coco("segmentation", map(rle, truth)), 1),
        "runs/all.json": (
            as_coco("segmentation", [{"size": [H, W], "counts": runs(t).tolist()} for t in truth]),
            1,
        ),
        "segments/a.txt": (lines(rings), 0.96),
        "masks/a_mask.png": (np.uint8(truth[0] + 2 * truth[1]), 1),
        "boxes/all.json": (as_coco("bbox", boxes), None),
        "yolo/a.TXT": (lines([[(x + w / 2, y + h / 2), (w, h)] for x, y, w, h in boxes]), None),
        "voc/a.XML": (voc(*named), None),
        "rectangles/a.json": (
            labelme(*(shape([[x + w, y + h], [x, y]], "rectangle", n) for n, x, y, w, h in named)),
            None,
        ),
    }
    for file, (content, least) in files.items():
        folder, is_mask = file.partition("/")[0], file.endswith("png")
        photos(user, f"{folder}/a.jpg")
        write(user, f"{folder}/classes.txt", "dent\r\nrust\r\n")
        user.put(file, content) if is_mask else write(user, file, content)
        source = opened(user.root / folder)
        defects = source.defects["a.jpg"]
        assert [each.label for each in defects] == (["1", "2"] if is_mask else names), file
        assert [each.boxed for each in defects] == [not least] * 2
        assert least or found(source) == {"a.jpg": named}
        for each, true in zip(defects, truth, strict=True) if least else ():
            whole, (height, width) = np.zeros((H, W), bool), each.mask.shape
            whole[each.top : each.top + height, each.left : each.left + width] = each.mask
            assert (whole & true).sum() / (whole | true).sum() >= least, file


def test_mvtec_and_a_mask_whose_photo_is_lost(user):
    photos(user, "train/good/000.png", "train/good/001.png", "test/good/000.png", "test/crack/000.png")
    for number in range(2):
        user.put(f"ground_truth/crack/00{number}_mask.png", mask())
    train = opened(user.root)
    assert train.defects == {"train/good/000.png": [], "train/good/001.png": []}
    assert train.left_out == {"test": 2, "masks": 2}
    assert "ground_truth/crack/001_mask.png is not used: no photo" in train.notes[0]
    test = opened(user.root, split="test")
    assert found(test) == {"test/crack/000.png": [("crack", *BOX)], "test/good/000.png": []}
    assert test.read("test/crack/000.png") == (user.root / "test/crack/000.png").read_bytes()


def test_visa_has_a_class_for_each_value(user):
    photos(user, *(f"Data/Images/{name}.JPG" for name in ("Anomaly/000", "Anomaly/001", "Normal/0000")))
    for number in range(2):
        user.put(f"Data/Masks/Anomaly/00{number}.png", mask(value=number + 1))
    assert [*found(opened(user.root)).values()] == [[("Anomaly-1", *BOX)], [("Anomaly-2", *BOX)], []]


def test_masks_that_are_missing_empty_damaged_or_of_another_size(user):
    photos(user, *(f"images/{name}.jpg" for name in "abcdef"))
    for name, content in zip("abcde", [mask(), mask(value=1), mask(value=0), mask()[:32], b"x"], strict=True):
        user.put(f"masks/{name}.png", content)
    source = opened(user.root)
    assert [*found(source).values()] == [[("defect", *BOX)], [("defect", *BOX)], []]
    assert source.notes == ["The mask masks/c.png is empty, so images/c.jpg counts as good"]
    assert (
        "masks/d.png is unusable (it is for 96x32 pixels, and the photo has 96x64"
        in source.skipped["images/d.jpg"]
    )
    assert "masks/e.png is unusable (not an image" in source.skipped["images/e.jpg"]
    assert "put good photos in a folder of their own" in source.skipped["images/f.jpg"]


def test_labelme_shapes(user):
    photos(user, "a.jpg")
    patch = base64.b64encode(user.encoded(Image.new("L", (4, 3), 1), "PNG")).decode()
    shapes = [
        shape([[30, 30], [33, 34]], "circle"),
        shape([[10, 50], [40, 50]], "linestrip"),
        shape([[60, 10], [63, 12]], "mask", mask=patch),
        shape([[-20, -20], [9, -20], [9, 9], [-20, 9]], None),
        shape([[0, 0], [9, 9]], "rectangle", "__ignore__"),
    ]
    write(user, "a.json", labelme(*shapes))
    places = [each[1:] for each in found(opened(user.root))["a.jpg"]]
    assert places == [(25, 25, 11, 11), (10, 46, 31, 10), (60, 10, 4, 3), (0, 0, 10, 10)]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_places_are_on_the_upright_photo(user, suffix):
    exif = Image.Exif()
    exif[274] = 6
    user.put(f"a.{suffix}", user.scene(0, (H, W)), exif=exif)
    write(user, "a.xml", voc(("dent", *BOX)))
    assert found(opened(user.root)) == {f"a.{suffix}": [("dent", *BOX)]}


def test_roboflow_coco_keeps_namesakes_apart(user):
    photos(user, "train/a.jpg", "train/b.jpg", "valid/a.jpg")
    write(user, "train/_annotations.coco.json", coco({"a.jpg": [{"bbox": BOX, "segmentation": []}]}))
    write(user, "valid/_annotations.coco.json", coco({"a.jpg": [], "b.jpg": [{"bbox": BOX}]}))
    source = opened(user.root, split="all")
    assert found(source) == {"train/a.jpg": [("dent", *BOX)], "train/b.jpg": [], "valid/a.jpg": []}
    assert source.notes == ["Photos that valid/_annotations.coco.json lists and the data lacks: 1 (b.jpg)"]


def test_coco_files_give_the_splits_and_a_damaged_one_leaves_no_photo_good(user):
    photos(user, "images/a.JPG", "images/b.jpg")
    write(user, "annotations/instances_train.json", coco({"C:\\set\\images\\a.jpg": [{"bbox": BOX}]}))
    write(user, "annotations/instances_val.json", coco({"b.jpg": [{"bbox": BOX, "category_id": 1}]}))
    assert found(opened(user.root)) == {"images/a.JPG": [("dent", *BOX)]}
    assert found(opened(user.root, split="val")) == {"images/b.jpg": [("rust", *BOX)]}
    write(user, "annotations/instances_val.json", '{"images": [')
    assert "instances_val.json is unusable (damaged" in opened(user.root).skipped["images/b.jpg"]


def test_our_own_output_reads_back_once_even_zipped(user):
    photos(user, "images/a.png")
    user.put("masks/a.png", mask())
    write(user, "labels/a.txt", YOLO)
    halves = [{"segmentation": rle(mask(10 + 15 * i, width=15)), "category_id": i} for i in range(2)]
    write(user, "annotations.json", coco({"images/a.png": halves}))
    members = {
        str(p.relative_to(user.root)).replace("/", "\\"): p.read_bytes() for p in user.root.rglob("*.*")
    }
    source = opened(user.zipped(members))
    assert found(source) == {"images/a.png": [("dent", 10, 20, 15, 12), ("rust", 25, 20, 15, 12)]}
    assert not source.notes and source.marks == opened(user.root).marks
    (user.root / "annotations.json").unlink()
    assert found(opened(user.root)) == {"images/a.png": [("defect", *BOX)]}  # the mask, and not the box


@pytest.mark.parametrize(
    ("file", "text", "label"),
    [
        ("data.yaml", "names: [no, rust]", "no"),
        ("data.yaml", "nc: 1\nnames:\n  0: dent", "dent"),
        ("obj.names", "dent\n", "dent"),
        ("data.yaml", "names: [", "0"),
    ],
)
def test_yolo_folders_and_names(user, file, text, label):
    photos(user, "images/train/a.jpg", "images/train/b.jpg", "images/val/a.jpg")
    write(user, "labels/train/a.txt", YOLO)
    write(user, "labels/val/a.txt", "")
    write(user, file, text)
    source = opened(user.root, split="all")
    assert [*found(source).values()] == [[(label, *BOX)], [], []]
    assert f"names in {file} are not used" in source.notes[0] if label == "0" else not source.notes


def test_one_photo_takes_only_its_own_files(user):
    photos(user, "a.jpg", "b.jpg", "c.jpg")
    user.put("a_mask.png", mask())
    write(user, "b.txt", YOLO)
    write(user, "classes.txt", "dent")
    sources = [opened(user.root / f"{name}.jpg") for name in "abc"]
    assert [*map(found, sources)] == [
        {"a.jpg": [("defect", *BOX)]},
        {"b.jpg": [("dent", *BOX)]},
        {"c.jpg": []},
    ]


def test_classes_holdout_and_stamps(user):
    photos(user, "good/g.jpg", *(f"bad/{name}.jpg" for name in "abc"))
    for name, labels in {"a": ["dent"], "b": ["rust"], "c": ["dent", "rust"]}.items():
        write(user, f"bad/{name}.xml", voc(*((label, *BOX) for label in labels)))
    (table := user.folder / "names.csv").write_text("dent,Delle\nrust,Rost\n")
    chosen = opened(user.root, class_names=str(table), classes=("Delle",))
    assert found(chosen) == {"bad/a.jpg": [("Delle", *BOX)], "good/g.jpg": []}
    with pytest.raises(UserError, match="Did you mean 'dent'"):
        opened(user.root, classes=("dents",))
    before = opened(user.root)
    train, test = (opened(user.root, holdout=0.5, split=split) for split in ("train", "test"))
    assert train.names and test.names and sorted([*train.defects, *test.defects]) == before.names
    assert opened(user.root, exclude=("b.jpg", "good")).names == ["bad/a.jpg", "bad/c.jpg"]
    write(user, "bad/a.xml", voc(("dent", 11, 20, 30, 12)))
    after = opened(user.root)
    assert after.marks != before.marks and after.stamp != before.stamp


def outline(segmentation):
    return coco({"a.jpg": [{"segmentation": segmentation}]})


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("a.json", labelme(shape([[0, 0], [1e12, 0], [5, 5]])), "far outside"),
        ("a.json", labelme(shape([[0, 0], [float("nan"), 0]], "circle")), "far outside"),
        ("a.json", labelme(shape([[100, 0], [120, 9]], "rectangle")), "lies outside"),
        ("a.json", labelme(width=48), "48x64 pixels"),
        ("a.json", {"shapes": [{}]}, "lacks 'points'"),
        ("a.json", "", "damaged"),
        ("all.json", coco({"a.jpg": []}, width=48), "48x64 pixels"),
        ("all.json", outline({"size": [10**6, 10**6], "counts": "0"}), "1e+06x1e+06"),
        ("all.json", outline({"size": [H, W], "counts": [0, 10**12]}), "does not add up"),
        ("all.json", outline({"size": [H, W], "counts": "55"}), "does not add up"),
        ("all.json", outline({"size": [H, W], "counts": "5o"}), "does not add up"),
        ("all.json", outline({"size": [H, W], "counts": "0ooooo?"}), "RLE"),
        ("all.json", outline([[0, 0, 300, 300, 0, 9] * 9000]), "pixels long"),
        ("a.txt", "0 25 26 30 12", "line 1 is not in fractions"),
        ("a.txt", "a caption", "line 1 is not a class"),
        ("a.xml", voc(width=48), "48x64 pixels"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]>' + voc(), "DTD"),
        ("a.xml", voc()[:-5], "damaged"),
        ("a.xml", voc()[:5], "damaged"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_annotation_skips_its_photo_with_the_cause(user, file, content, cause):
    photos(user, "a.jpg", "good/b.jpg")
    write(user, file, content)
    source = opened(user.root)
    assert source.names == ["good/b.jpg"]
    assert file in source.skipped["a.jpg"] and cause in source.skipped["a.jpg"]


def test_data_without_annotations_is_good(user):
    photos(user, "a.jpg")
    write(user, "a.json", {"camera": 3})
    assert opened(user.root).defects == {"a.jpg": []}
    assert opened(np.zeros((2, 8, 8), np.uint8)).defects == {"0": [], "1": []}


def test_other_tasks_import_none_of_this(user):
    photos(user, "a.jpg")
    script = (
        "import sys; from ganforge.config.data import DataSettings as S; import ganforge.data.sources as s;"
        "s.open_source(sys.argv[1], S(), (), print);"
        "assert not {'scipy', 'yaml', 'pycocotools', 'ganforge.data.images.formats'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script, user.root], check=True)
