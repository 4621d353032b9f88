import numpy as np
import pytest
from PIL import Image

pytest.importorskip("nvidia.dali")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fit", ["crop", "pad", "stretch", "patch"])
def test_dali_decodes_jpegs_itself_and_matches_the_cache(user, monkeypatch, fit, device):
    for number, size in enumerate([(200, 120), (77, 131), (40, 24), (41, 24), (21, 13)]):
        exif = Image.Exif()
        exif[274] = 6 if number == 1 else 1
        user.put(f"{number}.jpg", user.scene(number, size), exif=exif, subsampling=2)
    settings = {"size": (40, 24), "fit": fit, "device": device}
    streamed = user.open(loader="dali", **settings)
    assert not user.cache.exists()
    cached = user.open(loader="cache", **settings)
    monkeypatch.setattr("ganforge.data.loaders.dali.decode", None)  # Pillow must not be what makes them match
    ours, theirs = (user.batch(dataset.batches(10, 0), 3)[0] for dataset in (streamed, cached))
    assert np.abs(ours - theirs).mean((1, 2, 3)).max() < 2
    assert streamed.fingerprint == cached.fingerprint


def test_bad_files_are_named_once_and_the_run_goes_on(user):
    user.numbered(4, "good{}.jpg", side=32)
    whole = user.encoded(user.scene(size=(32, 32)), "JPEG")
    scan = whole.index(b"\xff\xda")
    bad = {
        "cut.jpg": whole[: scan + 40],
        "text.jpg": b"<html>",
        "looks-whole.jpg": whole[: scan + 5] + b"\x09" + whole[scan + 6 :],  # a scan of no such component
    }
    for name, content in bad.items():
        user.put(name, content)
    batches = user.open(loader="dali", channels=3).batches(7, 0)
    seen = [user.batch(batches, step)[0] for step in (0, 1, 2, 3, 0)]
    assert np.unique(seen).tolist() == [0, 1, 2, 3] and np.array_equal(seen[0], seen[-1])
    assert [user.told.count(f"Skipped {name}: ") for name in bad] == [1, 1, 1]


def test_dali_takes_records_too(user):
    array = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
    ours, theirs = (
        user.batch(user.open(array, loader=name).batches(4, 0), 2)[0] for name in ("dali", "auto")
    )
    assert np.array_equal(ours, theirs)
