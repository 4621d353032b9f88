import numpy as np
import pytest
from PIL import Image, ImageOps

from ganforge import UserError
from ganforge.config.data import DataSettings
from ganforge.data.sources import open_source


def put_pairs(user, inputs="input/{}.png", targets="target/{}.png", stems=range(4), size=(48, 32)):
    """Each input is the negative of its target."""
    for stem in stems:
        user.put(targets.format(stem), scene := user.scene(stem, size))
        user.put(inputs.format(stem), ImageOps.invert(scene))


def sepia(scene):
    return ImageOps.colorize(scene.convert("L"), "#1a0f05", "#fff4e0", "#a07850")


def negatives(pictures):
    return len(pictures) and np.abs(pictures[..., :3].astype(int) + pictures[..., 3:] - 255).max() <= 8


@pytest.mark.parametrize(
    ("inputs", "targets", "tested"),
    [
        ("train/input/{}.png", "train/target/{}.jpg", ("test/input/{}.png", "test/target/{}.png")),
        ("Inputs/train/a/{}.png", "Targets/train/a/{}.png", ("Inputs/test/{}.png", "Targets/test/{}.png")),
        ("gray/{}.png", "resized/{}.png", ("test/gray/{}.png", "test/resized/{}.png")),
        (
            "input/set/gray/{}.png",
            "input/set/color/{}.png",
            ("input/test/gray/{}.png", "input/test/color/{}.png"),
        ),
    ],
)
def test_folders_are_matched_by_stem_and_the_test_split_stays_out(user, inputs, targets, tested):
    put_pairs(user, inputs, targets)
    put_pairs(user, *tested, stems=range(2, 8))
    for split, count in (("train", 4), ("test", 6)):
        data = user.open(task="translate", split=split)
        assert (data.count + len(data.held), data.channels, data.input_channels) == (count, 3, 3)
        assert negatives(data.batches(1, 0).images.numpy()) and negatives(np.stack([*data.held.values()]))
    assert "Skipped" not in user.told


@pytest.mark.parametrize("fit", ["crop", "stretch", "patch"])
def test_both_halves_are_cut_alike(user, fit):
    put_pairs(user, size=(61, 40))
    batches = user.open(task="translate", size=(16, 24), fit=fit, loader="cache").batches(4, 0)
    assert all(negatives(user.batch(batches, step)[0]) for step in range(3))


def test_whatever_has_no_partner_is_named(user):
    put_pairs(user, stems=range(6))
    for name in ("input/lone.png", "target/only.png", "loose.png", "input/0.jpg"):
        user.put(name)
    user.put("input/1.png", user.scene(size=(32, 48)))
    user.put("input/2.png", b"no picture")
    user.put("input/3.png", ImageOps.invert(user.scene(3, (24, 16))))  # smaller, as for super-resolution
    report = user.inspect(task="translate")
    assert report.count == 3
    for name, why in {
        "input/lone.png": "no partner", "target/only.png": "no partner", "loose.png": "neither",
        "target/0.png": "share its stem", "target/1.png": "another shape",
        "target/2.png": "its input is unusable",
    }.items():  # fmt: skip
        assert why in report.skipped[name]
    report = user.inspect(task="colorize")
    assert report.count == 8 and "target/only.png" in "".join(report.remarks)


def test_an_edited_input_changes_the_cache_and_the_fingerprint(user):
    put_pairs(user, stems=range(2))
    before = user.open(task="translate")
    for stem in range(2):
        user.put(f"input/{stem}.png", np.zeros((32, 48), np.uint8))
    after = user.open(task="translate", input_channels=3)
    assert after.fingerprint != before.fingerprint and not after.batches(1, 0).images[..., 3:].any()


def test_side_by_side_images_in_either_order_and_of_any_shape(user, tmp_path):
    for number in range(3):
        scene = user.scene(number, (16, 16))
        user.put(f"{number}.png", np.hstack([np.asarray(scene.convert("L").convert("RGB")), scene]))
    data = user.open(task="translate")
    assert (data.size, data.input_channels, data.channels) == ((16, 16), 1, 3)
    turned = user.pixels(task="translate", pairs="right-left")
    np.testing.assert_array_equal(turned[..., 1:], (pictures := user.pixels(task="translate"))[..., :3])
    np.testing.assert_array_equal(user.pixels(task="colorize"), pictures[..., :3])  # it finds the colour half
    user.inspect(out=tmp_path / "seen", task="translate")
    np.testing.assert_array_equal(*map(Image.open, (tmp_path / "seen/0.png.png", user.root / "0.png")))


def test_plain_photos_are_not_taken_for_pairs(user):
    for number in range(3):
        user.put(f"{number}.png", user.scene(number, (64, 36)))
    with pytest.raises(UserError, match="set pairs=left-right"):
        user.open(task="translate")
    assert user.open(task="translate", pairs="left-right").count == 2
    with pytest.raises(UserError, match="reads no pairs"):
        user.open(task="translate", pairs="left-right", loader="dali")


@pytest.mark.parametrize("change", [lambda s: s.convert("L"), lambda s: s.convert("L").convert("RGB"), sepia])
def test_photos_with_no_colour_are_refused(user, change):
    for number in range(4):
        user.put(f"{number}.jpg", change(user.scene(number)))
    with pytest.raises(UserError, match=r"no colour to learn.*Train on colour photos"):
        user.open(task="colorize")


def test_a_grey_photo_among_colour_ones_is_left_out(user):
    for number in range(4):
        user.put(f"{number}.png", np.full((8, 8, 3), (200, 50 * number, 200 - 60 * number), np.uint8))
    user.put("old.jpg", user.scene().convert("L"))
    assert user.open(task="colorize").count == 3 and "old.jpg: it has no colour" in user.told


def test_held_out_images_are_never_trained_on_and_stay_held_as_the_set_grows(user):
    for number in range(40):
        user.put(f"{number}.png", user.scene(number, (8, 8)))
    data = user.open(task="colorize", validation=0.25)
    trained = {image.tobytes() for image in data.batches(1, 0).images.numpy()}
    assert len(trained) == 30 and len(data.held) == 10
    assert not trained & {image.tobytes() for image in data.held.values()}
    np.testing.assert_allclose(data.mean(), data.batches(1, 0).images.float().mean((0, 1, 2)), rtol=1e-5)
    assert data.held.keys() <= user.open(task="colorize", validation=0.5).held.keys()
    with pytest.raises(UserError, match="too few usable"):
        user.open(task="colorize", include=("0.png",))


def test_folders_of_other_names_are_not_taken_for_side_by_side_images(user):
    put_pairs(user, "labels/{}.png", "images/{}.png", size=(64, 32))
    with pytest.raises(UserError, match="call them input and target"):
        user.open(task="translate")


@pytest.mark.parametrize("names", [("train_color", "train_black", "test_color"), ("resized", "gray", "test")])
def test_a_colourisers_test_photos_are_found_under_other_names(user, names):
    for number, folder in enumerate(names):
        for stem in range(3):
            user.put(f"{folder}/{stem}.png", user.scene(stem).convert("L" if number == 1 else "RGB"))
    assert [user.inspect(task="colorize", split=split).count for split in ("train", "test")] == [3, 3]


def test_an_edit_to_a_held_out_image_changes_the_fingerprint(user):
    put_pairs(user)
    before = user.open(task="translate")
    user.put(next(iter(before.held)), user.scene(99))
    assert user.open(task="translate").fingerprint != before.fingerprint


def test_a_folder_of_test_photos_alone_is_not_a_split(user):
    user.put("test/a.png")
    assert open_source(user.root, DataSettings(task="colorize"), (), print).names == ["test/a.png"]
