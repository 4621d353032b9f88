"""The semi-supervised recipes, from data to a CSV."""

import csv
import io
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ganforge
from bench import workload
from bench.quality import semi
from ganforge import UserError
from ganforge.models.classifier import Verdict
from ganforge.runs.folder import Run

CLASSES = ("<b>x", "=1+1", "plain")


def marks(label, count, seed):
    """Grain, with a bar across, a bar down, or neither."""
    images = np.random.default_rng([seed, label]).integers(0, 90, (count, 12, 12), np.uint8)
    (images if label else images.swapaxes(1, 2))[:, 4:8] += np.uint8(160 * (label < 2))
    return images


def fill(root, count, seed=0, classes=CLASSES):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number, image in enumerate(marks(label, count, seed)):
            Image.fromarray(image).save(root / name / f"{label}-{number}.png")
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("marks")
    fill(root / "test", 5, 1)
    return fill(root / "train", 12).parent


@pytest.fixture(scope="module")
def small(tiny):
    return tiny | {"recipe": "semi", "size": 12, "width": 8, "batch": 8, "labelled_batch": 6}


@pytest.fixture(scope="module")
def learned(data, small, tmp_path_factory):
    return ganforge.train(data, tmp_path_factory.mktemp("learned"), labels=6, steps=80, **small)


@pytest.fixture(scope="module")
def file(learned):
    return ganforge.export(learned)


def same_state(a, b):
    torch.testing.assert_close(Run(a).load()[1], Run(b).load()[1], rtol=0, atol=0)


def test_it_learns_from_two_labels_a_class_and_eval_counts_its_answers(learned, file, data, tmp_path, capsys):
    assert sorted(Path(name).parent.name for name in Run(learned).load()[0].held) == sorted(CLASSES * 2)
    found = ganforge.eval(learned, data)
    assert (found.images, found.split, found.accuracy) == (15, "the test split", 1)
    assert "not classes" not in capsys.readouterr().err
    wrong = shutil.copytree(data / "test", tmp_path / "wrong")
    for name in ("2-0.png", "2-1.png"):
        (wrong / "plain" / name).rename(wrong / "=1+1" / name)
    found = ganforge.eval(file, wrong)
    assert found.accuracy == 13 / 15 and Image.open(found.picture).size == (4 * 48,) * 2
    assert found.classes["=1+1"] == {
        "images": 7,
        "accuracy": 5 / 7,
        "precision": 1,
        "taken_for": {"plain": 2},
    }
    assert found.classes["plain"]["precision"] == 3 / 5 and "2 taken for plain" in "".join(found.lines())
    (wrong / "plain").rename(wrong / "other")
    with pytest.raises(UserError, match="no class 'other'"):
        ganforge.eval(file, wrong)


def test_the_file_drops_the_generated_output_and_fits_any_image(learned, file):
    images = np.concatenate([marks(label, 2, 9) for label in range(3)])
    run, exported = (ganforge.load(model).classify(images) for model in (learned, file))
    assert file.name == "classifier.onnx" and exported.argmax(1).tolist() == [0, 0, 1, 1, 2, 2]
    np.testing.assert_allclose(exported, run, atol=1e-4)
    np.testing.assert_allclose(exported.sum(1), 1, atol=1e-5)
    large = images.repeat(3, 1).repeat(3, 2)[..., None].repeat(3, 3)
    assert ganforge.load(file).classify(large).argmax(1).tolist() == [0, 0, 1, 1, 2, 2]


def test_the_csv_names_every_image_as_text_and_needs_no_torch(file, data, tmp_path):
    shutil.copy(data / "test/=1+1/1-0.png", tmp_path / "-a,b.png")
    shutil.copytree(data / "test/plain", tmp_path / "more")
    (tmp_path / "more/bad.png").write_bytes(b"no")
    script = "import sys; sys.modules['torch'] = None; from ganforge.cli import main; main()"
    command = [sys.executable, "-c", script, "classify", file, "./-a,b.png", "more"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=True)
    rows = list(csv.reader(io.StringIO(done.stdout)))
    assert rows[0] == ["path", "label", "confidence"] and rows[1][:2] == ["./-a,b.png", "'=1+1"]
    assert [row[1] for row in rows[2:]] == ["plain"] * 5 and "bad.png: not an image" in done.stderr
    assert Verdict(Path("a"), "-1", 0.5).cells() == ("a", "-1", "0.5000")
    assert "<b>x" not in (file.parent / "report.html").read_text()


@pytest.mark.parametrize("recipe", ["semi", "ss-dcgan"])
def test_it_resumes_exactly_and_exports_its_generator(recipe, data, small, tmp_path):
    settings = small | {"recipe": recipe, "size": (14, 11), "labels": 4}
    whole = ganforge.train(data, tmp_path / "whole", steps=9, **settings)
    ganforge.resume(ganforge.train(data, tmp_path / "broken", steps=5, **settings), steps=9, loader="cache")
    same_state(whole, tmp_path / "broken")
    generator = ganforge.load(ganforge.export(whole, generator=True))
    assert generator.sample(2).shape == (2, 11, 14, 1) and generator.latent == 6 + 3 * (recipe == "ss-dcgan")
    with pytest.raises(UserError, match="is a classifier"):
        ganforge.sample(whole)


def test_the_folders_of_unlabelled_images_change_nothing(small, tmp_path):
    few, runs = fill(tmp_path / "few", 2), []
    for name, classes in (("inside", CLASSES), ("other", CLASSES[::-1])):
        pile = fill(few / "pile" if name == "inside" else tmp_path / "pile", 6, 2, classes)
        runs.append(ganforge.train(few, tmp_path / name, unlabeled=pile, steps=6, confidence=0, **small))
        shutil.rmtree(pile)
    same_state(*runs)
    assert Run(runs[0]).load()[0].count == 24 and ganforge.load(runs[0]).classes == CLASSES


def test_after_the_draw_scrambling_hidden_and_test_labels_changes_nothing(small, tmp_path):
    """A draw in equal shares has to read labels. It is made before step 0, and never again."""
    images, labels = np.concatenate([marks(label, 40, 0) for label in range(3)]), np.arange(120) // 40

    def put(labels):
        for split in ("train", "t10k"):
            for kind, head, body in (
                ("images-idx3", struct.pack(">4I", 2051, 120, 12, 12), images),
                ("labels-idx1", struct.pack(">2I", 2049, 120), labels.astype(np.uint8)),
            ):
                (folder / f"{split}-{kind}-ubyte").write_bytes(head + body.tobytes())

    (folder := tmp_path / "data").mkdir()
    put(labels)
    true, scrambled = (
        ganforge.train(folder, tmp_path / str(steps), labels=6, steps=steps, confidence=0, **small)
        for steps in (6, 0)
    )
    hidden = np.setdiff1d(range(120), [int(name.rpartition("/")[2]) for name in Run(true).load()[0].held])
    labels[hidden] = np.random.default_rng(0).permutation(labels[hidden])
    assert (labels != np.arange(120) // 40).sum() > 60
    put(labels)
    same_state(true, ganforge.resume(scrambled, steps=6))


@pytest.mark.parametrize(
    ("folders", "given", "unlabeled"),
    [
        (("labeled", "test", "unlabeled"), ".", None),
        (("train", "test", "Unlabelled"), ".", None),
        (("train", "test", "extra"), "train", "."),
        (("train", "val", "test"), ".", "test"),
    ],
)
def test_usual_layouts_give_their_pile_and_keep_their_test_images_out(
    folders, given, unlabeled, small, tmp_path
):
    for seed, (name, count) in enumerate(zip(folders, (2, 3, 5), strict=True)):
        fill(tmp_path / "data" / name, count, seed)
    more = {"unlabeled": tmp_path / "data" / unlabeled} if unlabeled else {}
    run = ganforge.train(tmp_path / "data" / given, tmp_path / "run", steps=0, **small | more)
    header = Run(run).load()[0]
    assert (header.classes, header.count) == (CLASSES, 21) and ganforge.eval(
        run, tmp_path / "data"
    ).images == 9


def test_the_training_data_is_not_taken_as_its_own_pile(data, small, tmp_path):
    for pile in (data, data / "train"):
        with pytest.raises(UserError, match="already counts"):
            ganforge.train(data, tmp_path, unlabeled=pile, **small)


def test_with_no_test_split_eval_leaves_out_the_labelled_images(data, small, tmp_path):
    run = ganforge.train(data / "train", tmp_path, labels=9, steps=1, **small)
    assert ganforge.eval(run, data / "train").images == 27


def test_a_pretrained_encoder_stays_fixed(data, small, resnet, tmp_path):
    run = ganforge.train(data, tmp_path, encoder=resnet[0], steps=2, **small)
    kept = Run(run).load("last", "model.encoder.stem.0.")[1]["weight"]
    assert kept[..., :7, :7].any() and not kept[..., 7, :].any()  # as folded, and not as drawn at random


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": 2}, "less than one for each of the 3"),
        ({"labels": 60}, "needs 20 images of '<b>x', which has 12"),
        ({"classes": "plain"}, "two classes or more"),
        ({"unlabeled": "absent"}, "does not exist"),
        ({"recipe": "dcgan", "labelled_batch": None, "labels": 3}, "start from --recipe semi"),
        ({"penalty": "r1"}, "penalty is not used"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, data, small, tmp_path):
    with pytest.raises(UserError, match=message):
        ganforge.train(data, tmp_path, **small | settings)


def test_the_benchmark_goes_on_where_it_stopped(data, tmp_path):
    options = [
        str(data),
        "--out",
        str(tmp_path),
        "--labels",
        "3",
        "6",
        "--methods",
        "labels-alone",
        "all-labels",
    ]
    options += ["--set=steps=2", "--set=width=4", "--set=device=cpu", "--set=threads=1"]
    first = semi.main([*options, "--draws", "1"])
    stamp = (report := tmp_path / "labels-alone-3-0/report.html").stat().st_mtime_ns
    second = semi.main([*options, "--draws", "2"])
    assert {key: errors[:1] for key, errors in second.items()} == first and len(first) == 3
    assert report.stat().st_mtime_ns == stamp and all(len(errors) == 2 for errors in second.values())
    with pytest.raises(UserError, match="trained no generator"):
        ganforge.export(report.parent, generator=True)
    with pytest.raises(SystemExit, match="another --out"):
        semi.main([*options, "--set=batch=8"])


@pytest.mark.parametrize("teacher", [False, True])
def test_a_teacher_guesses_with_the_averaged_weights(teacher):
    config = workload.of_recipe("semi", size=8, width=4, batch=8, labelled_batch=2, teacher=teacher)
    task = workload.task(config, "cpu", torch.float32, "cpu")
    task.draw(torch.Generator().manual_seed(0))
    task.optimizers["d"].row("average")["head.0.bias"][1] = 100  # it alone is sure of the second class
    task.step()
    assert (task.shares[1].item() == pytest.approx(0.505)) == teacher
