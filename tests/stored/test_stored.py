"""What earlier releases stored opens whole, and gives what they gave. `pin.py` says what is pinned."""

import hashlib
import json
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import ganforge

from . import made_up
from .pin import RESUMED, RUNS, SAVED, checkpoint_of, described, moved, outputs

HERE = Path(__file__).parent
PINNED = sorted(f"{path.parent.name}/{path.name.split('.')[0]}" for path in HERE.glob("format-*/*.tar.xz"))


def unpacked(pinned, folder):
    """Return what is expected of a run, once its checkpoint is again the file that its release wrote."""
    with tarfile.open(HERE / f"{pinned}.tar.xz") as archive:
        archive.extractall(folder)
    expected, file = json.loads((folder / "expected.json").read_text()), checkpoint_of(folder / "run", SAVED)
    file.write_bytes(data := made_up.filled(file.read_bytes()))
    assert hashlib.sha256(data).hexdigest() == expected["sha256"]
    return expected


def metadata(run, step):
    with safe_open(checkpoint_of(run, step), "np") as file:
        return file.metadata()


def assert_holds(found, wanted):
    """Later releases may add keys."""
    for key, value in wanted.items():
        if isinstance(value, dict):
            assert_holds(found[key], value)
        else:
            assert found.get(key) == value, key


def assert_gives(model, expected, path):
    assert_holds(described(model), expected["facts"][path])
    found, wanted = outputs(model), np.array(expected["outputs"][path])
    tolerance = 1e-4 if found.dtype.kind == "f" else 6 if path == "int8.onnx" else 1  # int8 varies by CPU
    assert np.ptp(wanted, axis=0).max() > 2 * tolerance, "these outputs do not depend on their inputs"
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("pinned", PINNED)
def test_a_stored_run_and_its_files_open_and_resume_as_they_did(pinned, tmp_path, monkeypatch):
    monkeypatch.setenv("GANFORGE_CACHE", str(tmp_path / "cache"))
    expected, run = unpacked(pinned, tmp_path), tmp_path / "run"
    own = made_up.own_networks() if pinned.endswith("/own") else {}
    for path in expected["outputs"]:
        generator = own.get("generator") if path == "run" else None
        assert_gives(ganforge.load(tmp_path / path, device="cpu", generator=generator), expected, path)

    before, header = load_file(checkpoint_of(run, SAVED)), json.loads(metadata(run, SAVED)["header"])
    data = made_up.write_images(tmp_path / "images", expected["settings"].get("task"))
    ganforge.resume(run, data=data, steps=RESUMED, **own)
    assert_holds(tomllib.loads((run / "config.toml").read_text()), expected["settings"] | {"steps": RESUMED})
    lasting = header.keys() & {"recipe", "count", "classes", "held", "mean"}
    assert_holds(json.loads(metadata(run, RESUMED)["header"]), {key: header[key] for key in lasting})
    # A tensor that was not loaded would start from other values, and so end at another distance.
    assert moved(before, run) == pytest.approx(expected["moved"], rel=5e-3, abs=1e-5)


@pytest.mark.parametrize(("pinned", "file"), [("format-1/dcgan", "model"), ("format-4/semi", "generator")])
def test_a_stored_run_exports_the_model_that_it_did(pinned, file, tmp_path):
    expected = unpacked(pinned, tmp_path)
    exported = ganforge.export(tmp_path / "run", generator=file == "generator")
    assert_gives(ganforge.load(exported, device="cpu"), expected, f"{file}.onnx")


def test_every_format_before_todays_is_pinned_with_every_recipe(tmp_path):
    run = ganforge.train(made_up.pixels("images", 4, 8, 8, 3), tmp_path, width=2, steps=1, device="cpu")
    formats = range(1, max(8, int(metadata(run, 1)["format_version"])))
    wanted = {f"format-{n}/{name}" for n in formats for name, (first, *_) in RUNS.items() if first <= n}
    assert wanted <= set(PINNED)
