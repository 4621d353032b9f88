"""The benchmarks that judge a run by a classifier."""

import numpy as np
import pytest
from PIL import Image

import ganforge
from bench.quality import enlarge, reading


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A run that draws nothing, on two classes that are easy to tell apart."""
    root, rng = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for turn, name in enumerate(("across", "down")):
        (root / "data" / name).mkdir(parents=True)
        for index in range(30):
            pixels = np.full((16, 16), 255, np.uint8)
            pixels[6 : rng.integers(7, 10), 2:14] = 0
            Image.fromarray(np.rot90(pixels, turn)).save(root / "data" / name / f"{index}.png")
    settings = {"size": 16, "width": 4, "holdout": 0.3, "cache_dir": root / "cache", "device": "cpu"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GANFORGE_CACHE", str(root / "cache"))
        yield str(ganforge.train(root / "data", root / "run", recipe="glyphs", steps=0, **settings))


def test_the_reader_reads_real_characters_and_not_noise(untrained):
    found = reading.main([untrained, "--steps", "60", "--count", "20"])
    assert found["held-out real read"] == 1 and found["samples read"] < 0.7


def test_noise_alone_teaches_a_classifier_less_than_real_images(untrained):
    found = enlarge.main([untrained, "--steps", "40", "--seeds", "2", "--count", "32"])
    assert found["real"] == [100, 100] and np.mean(found["generated alone"]) < 90
