"""Every recipe, from data to a resumed run and an ONNX file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import ganforge
from ganforge import UserError
from ganforge.config.settings import Config
from ganforge.nets import aid
from ganforge.nets.pretrained import pretrained
from ganforge.runs.folder import Run

AIDED = Path(__file__).with_name("aided.toml")


@pytest.fixture(scope="module")
def pairs(pictures, tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    for role in ("input", "target"):
        shutil.copytree(pictures, root / role)
    return root


@pytest.mark.parametrize("name", [*ganforge.recipes(), pytest.param(AIDED, id="aided")])
def test_it_resumes_exactly_and_exports_at_an_odd_size(
    name, classes, pairs, marked, resnet, convnext, tiny, plain_onnx, elsewhere, tmp_path
):
    few_labels = {"labels": 4, "labelled_batch": 4, "accumulate": 1}
    special = {
        "defects": {"critic": convnext, "critic_after_images": 10},
        AIDED: {"aid": resnet[0], "aid_after_images": 20},
        "dcgan": {"critic": convnext, "critic_after_images": 10},
        "paint": {"critic": convnext},
        "colorize": {"encoder": "none"},
        "semi": few_labels,
        "ss-dcgan": few_labels,
        "semi-photos": few_labels | {"encoder": resnet[0]},
    }
    settings = tiny | {"recipe": name, "size": (27, 18), "batch": 5, "accumulate": 2} | special.get(name, {})
    data = {"translate": pairs, "paint": marked}.get(name, classes)
    whole = ganforge.train(data, tmp_path / "whole", steps=6, **settings)
    broken = ganforge.resume(ganforge.train(data, tmp_path / "broken", steps=3, **settings), steps=6)
    torch.testing.assert_close(Run(broken).load()[1], Run(whole).load()[1], rtol=0, atol=0)
    run, file = ganforge.load(whole), ganforge.load(path := plain_onnx(ganforge.export(whole)))
    elsewhere(path)
    images = np.random.default_rng(0).integers(0, 256, (3, 18, 27, 3), np.uint8)
    if isinstance(run, ganforge.Classifier):
        assert file.classes == ("a", "b")
        np.testing.assert_allclose(file.classify(images), run.classify(images), atol=1e-4)
    elif isinstance(run, ganforge.Painter):
        assert file.classes == ("pit", "scratch")
        np.testing.assert_allclose(
            file.paint(images[0]).image.astype(int), run.paint(images[0]).image, atol=1
        )
    elif isinstance(run, ganforge.Translator):
        assert run.translate(images[0]).shape == (18, 27, 3)
        np.testing.assert_allclose(file.translate(images[0]).astype(int), run.translate(images[0]), atol=1)
    else:
        assert run.sample(3).shape == (3, 18, 27, 1 if name == "glyphs" else 3)
        assert file.classes == (("a", "b") if name in ("glyphs", "defects", AIDED) else ())
        np.testing.assert_allclose(file.sample(3).astype(int), run.sample(3), atol=1)


def test_defects_takes_patches_and_a_folder_with_no_classes(pictures, tiny, tmp_path):
    run = ganforge.train(pictures, tmp_path, recipe="defects", fit="patch", steps=2, **tiny | {"size": 4})
    assert ganforge.load(ganforge.resume(run, steps=3)).classes == ()


def test_grids_come_by_steps_and_in_the_count_asked_for(pictures, tiny, tmp_path):
    run = ganforge.train(pictures, tmp_path, recipe="dcgan-5x5", steps=8, grid_every_steps=3, **tiny)
    assert {0, 3, 6, 8} <= Run(run).grids().keys()
    assert Image.open(Run(run).grids()[6]).size == (5 * 10 - 2,) * 2


def test_a_network_without_a_smooth_form_says_so(pictures, tmp_path):
    with pytest.raises(UserError, match="set smooth=false"):
        ganforge.train(pictures, tmp_path, network="resnet")


def test_the_aid_computes_the_resnets_features(resnet):
    folder, net = resnet
    ours, x = aid.Aid(Config(d_norm="none"), 1), torch.rand(2, 3, 64, 64) * 2 - 1
    missing = ours.load_state_dict(pretrained("aid", str(folder)), strict=False).missing_keys
    assert all(name.startswith("heads") for name in missing)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    y = F.conv2d((F.pad(x, [3] * 4) / 2 + 0.5 - mean) / deviation, net.conv1.weight, stride=2)  # on mid grey
    y, expected = net.maxpool(net.bn1(y).relu()), []
    for stage, head in zip((net.layer1, net.layer2, net.layer3), ours.heads, strict=True):
        expected.append(head(y := stage(y)).flatten(2))
    torch.testing.assert_close(ours(x), torch.cat(expected, 2), rtol=1e-3, atol=1e-4)


def test_the_aid_joins_when_due_and_its_resnet_stays_and_carries_over(pictures, resnet, tiny, tmp_path):
    folder = shutil.copytree(resnet[0], tmp_path / "resnet")
    settings = tiny | {"recipe": AIDED, "aid_after_images": 8, "checkpoint_every_steps": 1}
    run = ganforge.train(pictures, tmp_path / "run", aid=folder, steps=2, keep_checkpoints=9, **settings)
    given = {n: t for n, t in pretrained("aid", str(folder)).items() if not n.startswith("stages.3")}
    shutil.rmtree(folder)  # only a new run needs it
    ganforge.resume(run, steps=3)
    child = ganforge.train(pictures, tmp_path / "child", from_run=run, steps=1, **settings)
    first, before, after = (Run(run).load(step, "d.master.aid.")[1] for step in (0, 2, 3))
    assert first and all(torch.equal(first[n], before[n]) for n in first)
    assert not any(torch.equal(first[n], after[n]) for n in first if n.endswith("weight"))
    for each in (run, child):
        torch.testing.assert_close(Run(each).load("last", "d.buffer.aid.")[1], given, rtol=0, atol=0)


def test_with_no_network_a_recipe_trains_unaided_and_says_so(
    pictures, small_dino, tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: open(tmp_path / "offline"))  # noqa: SIM115
    run = ganforge.train(pictures, tmp_path / "run", recipe=AIDED, steps=1, **tiny)
    assert Run(run).load()[0].config.aid == "none" and "training with aid=none" in capsys.readouterr().err
    for name, message in (
        ("resnet18", "cannot download"),
        ("resnet", "aid must be"),
        (small_dino, "in the layout of timm/resnet18"),
    ):
        with pytest.raises(UserError, match=message):
            ganforge.train(pictures, tmp_path / "other", recipe=AIDED, aid=name, steps=1, **tiny)


def test_a_torch_dataset_is_refused_by_its_name(tmp_path):
    with pytest.raises(UserError, match="a torch TensorDataset is not taken as data"):
        ganforge.train(torch.utils.data.TensorDataset(torch.zeros(4, 3, 8, 8)), tmp_path)
