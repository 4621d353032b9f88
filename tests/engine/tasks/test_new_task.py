"""A new task costs one file, one row of the table and a recipe."""

from pathlib import Path

import numpy as np
import pytest

import ganforge
from ganforge.config.tasks import TASKS, TaskSpec

ROW = TaskSpec(
    "toy_task:Negatives", "negatives.toml", "images", ("dcgan",), (), "generator", "g", "sample {}"
)
RECIPE = 'task = "negatives"\nlr_g = 5e-3\nlr_d = 1e-3\nd_norm = "none"\n'


def test_it_trains_resumes_exports_and_is_evaluated(tiny, small_dino, tmp_path, monkeypatch):
    (recipe := tmp_path / "negatives.toml").write_text(RECIPE)
    bright = np.random.default_rng(0).integers(200, 256, (12, 8, 8, 3), np.uint8)
    with pytest.raises(ganforge.UserError, match="task must be generate or colorize"):
        ganforge.train(bright, tmp_path / "run", recipe=recipe, steps=1, **tiny)

    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setitem(TASKS, "negatives", ROW)
    run = ganforge.train(bright, tmp_path / "run", recipe=recipe, steps=100, **tiny)
    ganforge.resume(run, data=bright, steps=150)
    drawn, file = ganforge.load(run, checkpoint="last").sample(8), ganforge.export(run, checkpoint="last")
    assert drawn.mean() > 170  # only if both the step and the shipped form are the new task's
    np.testing.assert_allclose(ganforge.load(file).sample(8), drawn, atol=1)
    assert ganforge.eval(file, bright, count=10, features=str(small_dino)).generated == 10
    assert "Finished</b> at step 150" in (run / "report.html").read_text()

    monkeypatch.delitem(TASKS, "negatives")
    with pytest.raises(ganforge.UserError, match="there is no task 'negatives'"):
        ganforge.load(file)
