import shutil

import numpy as np
import pytest
import torch

import ganforge
from ganforge import UserError
from ganforge.runs.folder import Run


def test_a_new_run_starts_as_its_parents_best(trained, pictures, tmp_path):
    run = ganforge.train(
        pictures, tmp_path, from_run=trained, steps=0, batch=2, device="cpu", precision="fp32"
    )
    (header, ours), (_, theirs) = Run(run).load(), Run(trained).load("best")
    assert (header.config.size, header.config.width, header.config.batch, header.step) == ((8, 8), 4, 2, 0)
    of_g = [
        name for name in ours if name.startswith("model.blocks") and name.endswith(("weight", "original"))
    ]
    assert of_g and all(torch.equal(ours[name], theirs[name]) for name in of_g)
    # The prior is fitted anew, here to the same images.
    np.testing.assert_allclose(
        ganforge.load(run).sample().astype(int), ganforge.load(trained).sample(), atol=1
    )
    of_d = [name for name in ours if name.startswith(("d.master", "d.buffer"))]
    assert of_d and all(torch.equal(ours[name], theirs[name]) for name in of_d)
    assert not any(t.any() for name, t in ours.items() if name.startswith(("g.m.", "d.v.", "g.updates")))
    assert ganforge.load(ganforge.resume(run, steps=2)).step == 2


def test_a_class_keeps_its_vector_by_name(pictures, tiny, tmp_path):
    for name in ("old/a", "old/b", "new/b", "new/c", "new/d"):
        shutil.copytree(pictures, tmp_path / name)
    parent = ganforge.train(tmp_path / "old", tmp_path / "parent", steps=1, conditional=True, **tiny)
    child = ganforge.train(tmp_path / "new", tmp_path / "child", from_run=parent, steps=0, seed=1, **tiny)
    old, new = (Run(run).load()[1]["model.classes.weight"] for run in (parent, child))
    assert ganforge.load(child).classes == ("b", "c", "d")
    assert (new[:, None] == old).all(2).nonzero().tolist() == [[0, 1]]


def test_mistakes_are_named(trained, exported, pictures, tmp_path):
    for parent, settings, message in (
        (trained, {"width": 8}, "width cannot change with --from.*width = 4"),
        (exported, {}, "takes a run folder"),
        (tmp_path / "absent", {}, "does not exist"),
    ):
        with pytest.raises(UserError, match=message):
            ganforge.train(pictures, tmp_path / "run", from_run=parent, steps=1, **settings)
    assert list(tmp_path.iterdir()) == []
