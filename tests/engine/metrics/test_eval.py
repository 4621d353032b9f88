import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import ganforge
from ganforge import UserError
from ganforge.metrics import evaluation
from ganforge.metrics.dino import class_token


def scenes(seed, count, side=40):
    coarse = torch.rand(count, 3, 7, 7, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, side, mode="bilinear").mul(255).byte().permute(0, 2, 3, 1).numpy()


def folder_of(path, images):
    path.mkdir(parents=True)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(path / f"{index}.png")
    return path


@pytest.fixture
def judge(small_dino, tmp_path):
    def run(subject, data, **options):
        options = {"features": str(small_dino), "device": "cpu", "cache_dir": tmp_path / "cache"} | options
        return ganforge.eval(subject, data, **options)

    return run


def test_dino_is_that_of_transformers(small_dino):
    images, expected = torch.load(small_dino / "expected.pt")
    found = class_token(load_file(small_dino / "model.safetensors"), images)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_shifted_copies_are_flagged_and_unseen_images_pass(judge, tmp_path):
    training = scenes(0, 16)
    real = folder_of(tmp_path / "real", training[:, 4:36, 4:36])
    moved = [image[n % 9 :][:32, n // 2 :][:, :32][:, :: (-1) ** n] for n, image in enumerate(training)]
    copied = judge(folder_of(tmp_path / "copies", np.array(moved) // 2 + 60), real)
    unseen = judge(folder_of(tmp_path / "unseen", scenes(1, 16)[:, 4:36, 4:36]), real)
    assert (copied.copies, unseen.copies) == (16, 0)
    assert "16 of 16 repeat a real image" in "\n".join(copied.lines())
    assert copied.picture == str(tmp_path / "copies-nearest.png")
    assert Image.open(copied.picture).size == (4 * 66 - 2, 4 * 34 - 2)


def test_a_set_is_nearest_to_itself_and_blur_and_sameness_show(judge, tmp_path):
    images = scenes(0, 40)
    real = folder_of(tmp_path / "real", images)
    same = judge(real, real)
    flat = judge(folder_of(tmp_path / "flat", images[:2].repeat(20, 0) // 8 + 100), real)
    assert same.frechet < 1e-3 * flat.frechet and same.kernel < flat.kernel
    assert (same.precision, same.recall, flat.recall) == (1, 1, 0)
    for measure in ("smd", "tenengrad", "laplacian"):
        assert same.sharpness[measure]["generated"] == pytest.approx(flat.sharpness[measure]["real"])
        assert flat.sharpness[measure]["generated"] < flat.sharpness[measure]["real"] / 2


def test_a_run_its_file_and_its_samples_score_alike(judge, trained_copy, exported, pictures, tmp_path):
    ganforge.sample(exported, 30, tmp_path / "samples")
    subjects = (trained_copy, shutil.copy(exported, tmp_path), tmp_path / "samples")
    run, file, folder = (judge(subject, pictures, count=30) for subject in subjects)
    assert (run.generated, run.real, run.fid) == (30, 10, None)
    assert [file.frechet, folder.frechet] == pytest.approx([run.frechet] * 2, rel=0.01)
    assert judge(trained_copy, pictures, count=30, checkpoint=0).frechet != run.frechet


def test_real_features_are_cached_until_a_pixel_changes(judge, tmp_path, capsys):
    images = scenes(0, 10)
    subject = folder_of(tmp_path / "subject", scenes(1, 10))
    results = []
    for change in (0, 0, 1):
        images[9, 0, 0, 0] ^= change
        results.append((judge(subject, images).frechet, "of 10 real images" in capsys.readouterr().err))
    assert [computed for _, computed in results] == [True, False, True]
    assert results[0][0] == results[1][0]


def test_one_photo_gives_as_many_patches_as_are_asked(judge, trained_copy, tmp_path):
    found = judge(
        trained_copy, folder_of(tmp_path / "real", scenes(0, 1)), fit="patch", count=10, real_count=50
    )
    assert found.real == 50


def test_samples_inside_the_data_are_not_taken_for_real(judge, tmp_path):
    real = folder_of(tmp_path / "real", scenes(0, 12))
    inner = folder_of(real / "generated", scenes(1, 10))
    for _ in range(2):  # nor is the picture that the first call leaves there
        found = judge(inner, real)
        assert (found.real, found.generated, found.copies) == (12, 10, 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_inception_is_torch_fidelitys_and_only_its_full_count_is_fid(judge, tmp_path, monkeypatch):
    """With random weights: the published ones are on GitHub."""
    module = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    seen, forward = [], module.FeatureExtractorInceptionV3.forward

    def small(net, images):
        seen.append((images.dtype, images.shape[1:], net.training, forward(net, images[:1])[0].shape))
        return (images.flatten(1)[:, :2048].float(),)

    torch.save({}, tmp_path / "weights.pth")
    monkeypatch.setattr("ganforge.base.hub.download", lambda *_: tmp_path / "weights.pth")
    monkeypatch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
    monkeypatch.setattr(module.FeatureExtractorInceptionV3, "forward", small)
    subject, real = folder_of(tmp_path / "subject", scenes(0, 12)), scenes(1, 12)
    found = judge(subject, real, features="inception")
    assert set(seen) == {(torch.uint8, (3, 40, 40), False, (1, 2048))}
    assert found.fid is None and "FID" not in "".join(found.lines())
    monkeypatch.setattr(evaluation, "MOST", 12)
    found = judge(subject, real, features="inception")
    assert found.fid == found.frechet > 0 and "FID" in "".join(found.lines())
    assert judge(subject, real).fid is None
    assert judge(subject, real, features="inception", real_count=10).fid is None


def test_mistakes_are_named(judge, trained_copy, pictures, tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    (tmp_path / "model.safetensors").write_text("no weights")
    for options, message in (
        ({"count": 3}, "from 10 to 50,000 generated images"),
        ({"size": 16}, "size is the model's own"),
        ({"features": "vgg"}, "must be dinov2, inception or a folder"),
        ({"features": str(tmp_path)}, "is not a DINOv2 model"),
        ({"features": "dinov2"}, "cannot download.*--features"),
        ({"out": trained_copy / "config.toml"}, "will not be replaced"),
    ):
        with pytest.raises(UserError, match=message):
            judge(trained_copy, pictures, **options)
