import json

from bench.quality.time_to_quality import verdict


def curve(*pairs):
    return [{"seconds": at, "frechet": far, "kernel": far / 10, "layout": far / 100} for at, far in pairs]


def test_the_target_is_the_rivals_best_and_not_its_last():
    rival = curve((50, 200), (100, 400))
    assert list(verdict(rival, curve((5, 250), (20, 200), (100, 50))).values()) == [200, 20, 5, 0.125, 0.125]
    assert verdict(rival, curve((100, 250)))["times sooner"] is None


def test_both_sides_train_for_the_same_time_and_are_judged(python, small_dino, tmp_path, monkeypatch):
    monkeypatch.setenv("GANFORGE_CACHE", str(tmp_path / "cache"))
    flags = f"--seeds 0 --size 8 --minutes 0.15 --count 20 --real-count 20 --device cpu --out {tmp_path}"
    assert "times sooner" in python(
        "bench/run.py", "--quality", "demo", *flags.split(), "--features", small_dino
    )
    rival, ours = (runs[0] for runs in json.loads((tmp_path / "quality.json").read_text())["curves"].values())
    assert min(rival[-1]["seconds"], ours[-1]["seconds"]) >= 9
    assert all(point["frechet"] > 0 and point["layout"] > 0 for point in rival + ours)
    assert (tmp_path / "quality.png").stat().st_size and (tmp_path / "samples.png").stat().st_size
