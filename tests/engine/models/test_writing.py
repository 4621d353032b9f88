"""`glyphs` from `.gnt` files to a written line, and to class folders."""

import struct

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import ganforge
from ganforge import UserError
from ganforge.base.files import folder_names
from ganforge.cli import app
from ganforge.models.writing import page

CHARACTERS = "永三千/.,"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("gnt"), np.random.default_rng(0)
    for writer in "ab":
        head = (struct.pack("<I2sHH", 10 + 9 * 7, each.encode("gbk"), 9, 7) for each in CHARACTERS)
        (folder / f"{writer}.gnt").write_bytes(b"".join(each + rng.bytes(9 * 7) for each in head))
    return folder


@pytest.fixture(scope="module")
def run(data, tiny, tmp_path_factory):
    return ganforge.train(
        data, tmp_path_factory.mktemp("run"), recipe="glyphs", steps=5, **tiny | {"size": (16, 12)}
    )


@pytest.fixture(scope="module")
def file(run):
    return ganforge.export(run)


def cells(path):
    page = np.asarray(Image.open(path)).astype(int)
    return page.reshape(len(page) // 12, 12, -1, 16).swapaxes(1, 2)


@pytest.mark.parametrize("kind", ["run", "file"])
def test_a_line_is_each_characters_first_sample_of_the_seed(kind, run, request, tmp_path):
    model, out = request.getfixturevalue(kind), tmp_path / "line.png"
    done = CliRunner().invoke(app, ["write", str(model), "三千永", "--seed", "3", "--out", str(out)])
    assert done.exit_code == 0 and str(out) in done.stdout
    expected = [ganforge.load(run).sample(1, seed=3, class_name=each)[0, ..., 0] for each in "三千永"]
    np.testing.assert_allclose(cells(out), [expected], atol=1)


def test_lines_spaces_repeats_and_text_as_it_is_typed(file, tmp_path):
    (first, second) = page = cells(ganforge.write(file, "\ufeff三\u3000三，\r\n千\r\n", tmp_path / "a.png"))
    assert page.shape[:2] == (2, 4) and np.ptp([first[1], *second[1:]]) == 0
    other_hand = cells(ganforge.write(file, "三", tmp_path / "b.png", seed=1))[0, 0]
    assert 0 < np.abs(first[2] - first[0]).mean() < np.abs(other_hand - first[0]).mean()
    comma = Image.fromarray(ganforge.load(file).sample(1, class_name=",")[0, ..., 0]).resize((5, 4))
    np.testing.assert_allclose(first[3, 8:, :5], comma, atol=1)
    assert np.ptp(first[3, :8]) == 0


def test_mistakes_are_named_and_write_nothing(file, exported, tmp_path):
    for model, text, name, message in (
        (file, "三五千百五", "a.png", "cannot write '五', '百': "),
        (file, " \n", "a.png", "no characters"),
        (file, "三" * 400_000, "a.png", "too many for one picture"),
        (file, "三", "a.jpg", "must end in .png"),
        (exported, "三", "a.png", "no classes"),
    ):
        with pytest.raises(UserError, match=message):
            ganforge.write(model, text, tmp_path / name)
    assert not any(tmp_path.iterdir())
    with pytest.raises(UserError, match="will not be replaced"):
        ganforge.write(file, "千", ganforge.write(file, "三", tmp_path / "a.png"))


def test_class_folders_are_a_training_set_and_stay_inside_out(file, exported, tmp_path):
    model, out = ganforge.load(file), tmp_path / "out"
    paths = ganforge.sample(file, 2, out, by_class=True)
    assert ganforge.inspect(out).classes == dict.fromkeys(["%2E", "%2F", ",", "三", "千", "永"], 2)
    np.testing.assert_array_equal([Image.open(path) for path in paths], model.sample(12)[..., 0])
    assert [path.parent.name for path in paths[:6]] == folder_names(model.classes)
    more = ganforge.sample(file, 3, out, seed=1, by_class=True, class_name="永")
    assert [path.parent for path in more] == [out / "永"] * 3
    for source, options, message in (
        (file, {}, "replaced"),
        (file, {"grid": True}, "drop"),
        (exported, {}, "no cl"),
    ):
        with pytest.raises(UserError, match=message):
            ganforge.sample(source, 2, out, by_class=True, **options)


def test_folder_names_stay_text_and_apart(monkeypatch):
    names = ["../x", "=1+1", "50% A.b", "A", "a", "?"]
    assert folder_names(names) == ["%2E.%2Fx", *names[1:]]
    monkeypatch.setattr("sys.platform", "win32")
    assert folder_names(names)[2:] == ["50% A.b", "%41", "a", "%3F"]


def test_eval_fits_the_real_images_alike_for_a_run_and_its_file(run, file, data, small_dino, tmp_path):
    found = [
        ganforge.eval(model, data, tmp_path / f"{n}.png", count=10, features=str(small_dino)).sharpness[
            "smd"
        ]["real"]
        for n, model in enumerate((run, file))
    ]
    cropped = ganforge.eval(file, data, tmp_path / "2.png", count=10, features=str(small_dino), fit="crop")
    assert found[0] == found[1] != cropped.sharpness["smd"]["real"]


def test_a_word_that_is_a_class_is_one_cell():
    def levels(_, labels):
        glyphs = np.full((len(labels), 2, 2, 1), 255, np.uint8)
        glyphs[:, 1, 0, 0] = 255 - labels
        return glyphs

    model = ganforge.Model(levels, 4, (2, 2), 1, 0, "numpy", (*map(str, range(100)), "x"))

    def written(text):
        return (255 - page(model, text)[1::2, ::2, 0]).tolist()

    assert written("10 25") == written("\ufeff\uff11\uff10\u300025\r\n") == [[10, 0, 25]]
    assert written("7x3\n99") == [[7, 100, 3], [99, 0, 0]]
    for text in ("1025", "x10", "10,25"):
        with pytest.raises(UserError, match="holds the class '10'; put spaces between"):
            written(text)
