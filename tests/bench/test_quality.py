import json

from bench.quality.time_to_quality import verdict


def curve(*pairs):
    return [{"seconds": seconds, "images": 10 * seconds, "frechet": frechet} for seconds, frechet in pairs]


def test_the_target_is_the_stock_runs_best_and_not_its_last():
    stock = curve((50, 200), (100, 300))
    found = verdict(stock, curve((5, 250), (20, 200), (100, 50)))
    assert (found["reached at, s"], found["x sooner"], found["% lower"]) == (20, 5, 75)
    assert found["at a tenth"] == 250
    assert verdict(stock, curve((100, 250)))["x sooner"] is None


def test_both_sides_train_for_the_same_time_and_are_judged(python, small_dino, tmp_path, monkeypatch):
    monkeypatch.setenv("GANFORGE_CACHE", str(tmp_path / "cache"))
    flags = f"--seeds 0 --size 8 --images 12000 --count 20 --real-count 20 --device cpu --out {tmp_path}"
    assert "x sooner" in python("bench/run.py", "--quality", "demo", *flags.split(), "--features", small_dino)
    stock, ours = (runs[0] for runs in json.loads((tmp_path / "quality.json").read_text())["curves"].values())
    assert stock[-1]["images"] == 12032 and ours[-1]["seconds"] >= stock[-1]["seconds"]
    assert all(point["frechet"] > 0 for point in stock + ours)
    assert (tmp_path / "quality.png").stat().st_size and (tmp_path / "samples.png").stat().st_size
