import shutil

import numpy as np
import pytest
from PIL import Image

import ganforge


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps decoded images out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GANFORGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny():
    """Settings under which a step takes milliseconds."""
    return dict(size=8, width=4, latent=6, batch=4, device="cpu", precision="fp32", compile=False, threads=1)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of ten colour images."""
    folder = tmp_path_factory.mktemp("pictures")
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, pictures, tiny):
    """A run of 20 steps with checkpoints at 0, 10 and 20. Tests that write use `trained_copy`."""
    out = tmp_path_factory.mktemp("trained") / "run"
    return ganforge.train(pictures, out, steps=20, checkpoint_every_steps=10, keep_checkpoints=9, **tiny)


@pytest.fixture
def trained_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture(scope="session")
def exported(trained):
    return ganforge.export(trained, trained.parent / "model.onnx")
