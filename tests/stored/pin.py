"""Pins what a commit stores. In `tests/`, run `python -m stored.pin COMMIT` on a format's last commit.

That commit's own code trains, saves, exports and resumes each of `RUNS`, and `format-N/NAME.tar.xz` takes:

    run/           the run at step 2, with zeros where the test fills in the made-up weights again
    *.onnx         its exported files, unless they would hold a ResNet
    expected.json  the settings, what each model gave, and how far each tensor had moved by step 6
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from safetensors.torch import load

from . import made_up

HERE = Path(__file__).resolve().parent
SAVED, RESUMED = 2, 6
TINY = dict(size=16, width=2, latent=4, batch=4, precision="fp32", compile=False, threads=1, device="cpu")
AID = dict(aid_after_images=12, penalty_every=2)
LABELS = dict(labels=6, labelled_batch=4, d_updates=2)
# A name: the first format that had it, its recipe, and its settings. Some settings did nothing, such as a
# paired task's `latent`, and are refused today; runs that hold them must still open.
RUNS = {
    "dcgan": (1, "dcgan", {}),
    "dcgan-2015": (1, "dcgan-2015", {}),
    "conditional": (2, "dcgan", dict(conditional=True, d_norm="spectral", penalty="r1", size="16x12")),
    "dcgan-3x3": (3, "dcgan-3x3", {}),
    "dcgan-5x5": (3, "dcgan-5x5", {}),
    "resnet-wgan": (3, "resnet-wgan", {}),
    "glyphs": (3, "glyphs", {}),
    "defects": (3, "defects", AID),
    "colorize": (4, "colorize", dict(encoder="none")),
    "colorize-encoder": (4, "colorize", {}),
    "colorize-lsgan": (4, "colorize-lsgan", {}),
    "translate": (4, "translate", {}),
    "semi": (4, "semi", LABELS | dict(penalty_weight=3)),
    "semi-encoder": (6, "semi", LABELS | dict(encoder="resnet18")),
    "ss-dcgan": (4, "ss-dcgan", LABELS),
    "own": (4, "dcgan", dict(width=None)),
    "semi-photos": (6, "semi-photos", LABELS),
    "critic": (7, "dcgan", dict(critic_after_images=12, latent=12)),
    "paint": (8, "paint", dict(critic="none", latent=12)),
}
# From format 4, these runs have further files: a name, and how it is exported.
VARIANTS = {
    "dcgan": {"fp16": dict(precision="fp16"), "int8": dict(precision="int8")},
    "semi": {"generator": dict(generator=True)},
}


def outputs(model):
    """Return what a model of any kind gives for fixed inputs."""
    if hasattr(model, "classify"):
        return model.classify(made_up.pixels("inputs", 3, 16, 16, 3))
    if hasattr(model, "paint"):
        return model.paint(made_up.pixels("surface", 13, 18, 3), mask=np.eye(13, 18)).image
    if hasattr(model, "translate"):
        return model.translate(made_up.pixels("input", 13, 18, 3))
    return model.sample(2, seed=1)


def described(model):
    """Return the facts that a model tells of itself, as JSON holds them."""
    keys = "size", "channels", "input_channels", "latent", "step", "classes", "fitting", "mean", "identity"
    return json.loads(json.dumps({key: getattr(model, key) for key in keys if hasattr(model, key)}))


def checkpoint_of(run, step):
    return run / "checkpoints" / f"step-{step:08d}.safetensors"


def moved(before, run):
    """Return how far each tensor is from `before` in a resumed run. A model's statistics are taken anew."""
    after = load_file(checkpoint_of(run, RESUMED))
    names = (name for name in before if not re.match(r"(model|generator)\..*running_", name))
    return {name: float(np.linalg.norm(after[name] - before[name].astype(float))) for name in names}


def pin(name, recipe, settings):
    """Fill the working folder's `pinned/`."""
    import ganforge
    from ganforge.runs import checkpoint

    own = made_up.own_networks() if name == "own" else {}
    generator = {"generator": own["generator"]} if own else {}
    data = made_up.write_images(Path("images"), recipe)
    settings = {key: value for key, value in (TINY | settings).items() if value is not None}
    run = ganforge.train(data, "pinned/run", recipe=recipe, steps=SAVED, **settings, **own)

    file = checkpoint_of(run, SAVED)
    header, tensors = checkpoint.read(file)[0], load(made_up.filled(file.read_bytes()))
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "samples")
    for other in ("report.html", ".lock"):
        (run / other).unlink(missing_ok=True)
    file.parent.mkdir()
    checkpoint.write(file, dataclasses.replace(header, data="/moved/images"), tensors)

    models = {"run": ganforge.load(run, **generator)}
    exports = {"model": generator} | (VARIANTS.get(name, {}) if checkpoint.FORMAT >= 4 else {})
    for stem, how in {} if name.endswith("encoder") else exports.items():
        models[f"{stem}.onnx"] = ganforge.load(ganforge.export(run, f"pinned/{stem}.onnx", **how))
    resumed = ganforge.resume(shutil.copytree(run, "resumed"), data=data, steps=RESUMED, **own)
    expected = {
        "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
        "settings": dataclasses.asdict(header.config),
        "facts": {path: described(model) for path, model in models.items()},
        "outputs": {path: outputs(model).tolist() for path, model in models.items()},
        "moved": {key: float(f"{far:.5g}") for key, far in moved(load_file(file), resumed).items()},
    }
    Path("pinned/expected.json").write_text(json.dumps(expected))
    file.write_bytes(made_up.filled(file.read_bytes(), lambda _, shape: np.zeros(shape)))


def main(commit, *names):
    with tempfile.TemporaryDirectory() as work:
        for folder, package in {"engine": "", "kernels": "kernels", "export": "export"}.items():
            tree = subprocess.check_output(["git", "archive", f"{commit}:{folder}"], cwd=HERE.parent.parent)
            with tarfile.open(fileobj=io.BytesIO(tree)) as source:
                source.extractall(Path(work, "ganforge", package))
        sys.path.insert(0, work)
        from ganforge.runs import checkpoint

        assert checkpoint.__file__.startswith(work)
        (out := HERE / f"format-{checkpoint.FORMAT}").mkdir(exist_ok=True)
        for name in names or [name for name, (first, *_) in RUNS.items() if first <= checkpoint.FORMAT]:
            with contextlib.chdir(tempfile.mkdtemp(dir=work)):
                pin(name, *RUNS[name][1:])
                with tarfile.open(out / f"{name}.tar.xz", "w:xz") as archive:
                    archive.add("pinned", ".")


if __name__ == "__main__":
    main(*sys.argv[1:])
