import json

import pytest

from bench import workload
from bench.run import summarise
from bench.speed.racing import EAGER, OURS
from ganforge.training import stepper


def test_the_benchmark_checks_parity_and_reports_every_row(python, tmp_path):
    flags = f"--device cpu --size 8 --batch 8 --rounds 1 --no-cold --skip compile --out {tmp_path}/bench.json"
    assert "images/s" in python("bench/run.py", *flags.split())
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert list(rows) == [EAGER, OURS, "+ AMP, channels-last, fused Adam"]
    assert rows[OURS]["over_eager"] == pytest.approx(rows[EAGER]["ms"] / rows[OURS]["ms"])
    assert all(row["parity"]["losses"] < 0.01 and row["over_best_stock"] is None for row in rows.values())


def test_only_a_whole_baseline_gives_a_ratio():
    rows = {
        name: {"seconds": time, "times": [time]} for name, time in {EAGER: 6, "tuned": 3, OURS: 2}.items()
    }
    summarise(rows, [EAGER, "tuned"], batch=4, floor_seconds=1)
    assert (rows[OURS]["over_eager"], rows[OURS]["over_best_stock"]) == (3, 1.5)
    summarise(rows, [EAGER, "tuned", "crashed"], batch=4, floor_seconds=1)
    assert rows[OURS]["over_best_stock"] is None


def test_the_benchmark_plans_from_the_recipes_own_budget(monkeypatch):
    budgets, choose = [], stepper.choose_plan
    monkeypatch.setattr(stepper, "choose_plan", lambda *given: budgets.append(given[2:4]) or choose(*given))
    for name in ("dcgan-2015", "dcgan"):
        config = workload.of_recipe(name, size=8, width=4, batch=2)
        workload.stepper(config, workload.batches(config, "cpu"))
    assert budgets == [(100, None), (None, 600)]  # 25 epochs of four batches, and ten minutes
