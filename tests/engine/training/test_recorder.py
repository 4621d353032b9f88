"""Which checkpoint is kept as the best, and what the user is told."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import ganforge
from ganforge.data.loaders.resident import ResidentBatches
from ganforge.metrics import ranking
from ganforge.metrics.monitor import Monitor, Score
from ganforge.models.generator import Model
from ganforge.runs.folder import Run
from ganforge.training import loop


@pytest.fixture
def scores(monkeypatch):
    """Gives the model of each step the distance at that place in a list."""

    def script(distances, variety=0.4):
        monkeypatch.setattr(Monitor, "__call__", lambda _, model: Score(distances[model.step], variety))

    return script


def test_the_score_ranks_the_ways_that_a_generator_fails():
    coarse = torch.rand(1536, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(coarse, 32).mul(255).byte().permute(0, 2, 3, 1).contiguous()
    monitor, unseen = Monitor(ResidentBatches(images[:1024], 8, 0), 1024, []), images[1024:].numpy()

    def score(pictures):
        batches = iter(np.split(pictures, 8))
        return monitor(Model(lambda _: next(batches), 4, (32, 32), 3, 0, ""))

    checkered = unseen // 4 * 3 + (np.indices((32, 32)).sum(0) % 2 * 60).astype(np.uint8)[..., None]
    good, one_mode = score(unseen), score(unseen[:1].repeat(512, 0))
    for bad in (one_mode, score(unseen[:4].repeat(128, 0)), score(checkered), score(unseen // 2 + 64)):
        assert bad.distance > 3 * good.distance
    assert one_mode.variety < 1e-6 and good.variety == pytest.approx(1, abs=0.1)


def test_the_best_outlives_a_collapse_and_a_resume(scores, pictures, tiny, tmp_path, capsys):
    scores([None, 9, 1, 1.01, 8, 9, 0.5])
    run = ganforge.train(pictures, tmp_path, steps=4, checkpoint_every_steps=1, **tiny)
    assert list(Run(run).saved()) == [3, 4]  # of two near ties, the later
    assert "Quality has collapsed" in capsys.readouterr().err
    assert "use the best checkpoint, step 3." in (run / "report.html").read_text()
    ganforge.resume(run, steps=5)
    assert [ganforge.load(run, checkpoint=which).step for which in ("best", "last")] == [3, 5]
    assert ganforge.load(ganforge.export(run)).step == 3
    capsys.readouterr()
    ganforge.resume(run, steps=6)
    assert list(Run(run).saved()) == [6] and "collapsed" not in capsys.readouterr().err


def test_a_collapse_cannot_replace_the_weights_that_a_run_started_from(scores, trained, pictures, tmp_path):
    scores([1, 9])
    run = ganforge.train(pictures, tmp_path, from_run=trained, steps=1, batch=2, device="cpu")
    assert ganforge.load(run).step == 0


def test_one_picture_over_and_over_is_a_collapse_even_near_the_lowest_distance():
    assert [ranking.is_best(Score(1.1, variety), 0.7) for variety in (0.05, 0.4)] == [False, True]
    assert ranking.is_best(Score(0.6, 0.05), 0.7)  # a young model that is still improving


def test_pretrained_features_show_what_random_ones_miss():
    images = torch.randint(256, (1024, 8, 8, 1), generator=torch.Generator().manual_seed(0)).byte()
    images[:, 0, 0] //= 8
    spoilt = images[:512].numpy().copy()
    spoilt[:, 0, 0] += 32

    def distance(*pretrained):
        batches = iter(np.split(spoilt, 8))
        monitor = Monitor(ResidentBatches(images, 8, 0), 1024, [], False, *pretrained)
        return monitor(Model(lambda _: next(batches), 4, (8, 8), 1, 0, "")).distance

    assert distance(lambda batch: batch[:, 0, 0].float().repeat(1, 200)) > 10 * distance()


def test_a_run_that_lost_its_best_takes_the_next(scores, pictures, tiny, tmp_path):
    scores([None, 1, 9, 4, 9])
    run = ganforge.train(pictures, tmp_path, steps=2, checkpoint_every_steps=1, **tiny)
    Run(run).remove([1])
    assert ganforge.load(ganforge.resume(run, steps=4)).step == 3


def test_the_score_sees_the_data_as_training_does(tiny, tmp_path, monkeypatch):
    """Many patches of one photo, facing both ways."""
    seen, score = [], Monitor.__call__
    monkeypatch.setattr(Monitor, "__call__", lambda self, _: seen.append(self) or Score(1, 1))
    ramp = np.broadcast_to(np.arange(0, 256, 2, dtype=np.uint8)[:, None], (128, 128, 3))
    (data := tmp_path / "data").mkdir()
    Image.fromarray(ramp).save(data / "ramp.png")
    ganforge.train(data, tmp_path / "run", steps=1, fit="patch", flip=True, **tiny | {"channels": 3})
    width, height = Run(tmp_path / "run").load("last", None)[0].config.size
    patches = np.stack([ramp[:height, left : left + width] for left in np.arange(512) % (129 - width)])

    def distance(pictures):
        batches = iter(np.split(pictures.copy(), 8))
        return score(seen[0], Model(lambda _: next(batches), 4, (width, height), 3, 0, "")).distance

    both = np.concatenate([patches[:256], patches[:256, :, ::-1]])
    assert 3 * distance(both) < min(distance(patches), distance(both[[40, 296] * 256]))


def test_a_best_between_checkpoints_is_kept(scores, pictures, tiny, tmp_path, monkeypatch):
    for name, value in (("REVIEW_SECONDS", 0), ("REVIEW_SHARE", np.inf), ("BURST_SECONDS", 0)):
        monkeypatch.setattr(loop, name, value)
    monkeypatch.setattr(loop, "REVIEW_GROWTH", 0)
    scores([None, 4, 2, 1, 5, 6])
    assert list(Run(ganforge.train(pictures, tmp_path, steps=5, **tiny)).saved()) == [3, 5]


def test_near_ties_cannot_drift(scores, pictures, tiny, tmp_path):
    distances = [1.04**step for step in range(31)]
    scores(distances)
    run = ganforge.train(pictures, tmp_path, steps=30, checkpoint_every_steps=1, **tiny)
    assert 1 < distances[ganforge.load(run).step] / distances[1] <= 2 < distances[-1] / distances[1]


@pytest.mark.parametrize("distances", [(0.33, 0.084, 0.116), (0.33, 0.03, 0.11)])
def test_a_score_that_wanders_does_not_hold_back_the_best(
    distances, scores, pictures, tiny, tmp_path, capsys
):
    scores([None, *distances])
    run = ganforge.train(pictures, tmp_path, steps=3, checkpoint_every_steps=1, **tiny)
    assert ganforge.load(run).step == 3 and "collapsed" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lowest", "latest", "variety", "collapsed"),
    [
        (0.26, 0.85, 1.66, False),  # too much contrast, in pictures that were better by `eval`
        (0.62, 2.21, 1.15, False),
        (0.32, 4.41, 8.42, True),  # noise
        (0.26, 0.85, 0.3, True),  # a few pictures, over and over
    ],
)
def test_a_distance_that_rises_with_variety_must_rise_further(
    lowest, latest, variety, collapsed, scores, pictures, tiny, tmp_path, capsys
):
    scores([None, lowest, latest], variety)
    run = ganforge.train(pictures, tmp_path, steps=2, checkpoint_every_steps=1, **tiny)
    assert ganforge.load(run).step == (1 if collapsed else 2)
    assert ("has collapsed" in capsys.readouterr().err) == collapsed


def test_too_much_contrast_is_no_collapse_but_sameness_and_noise_are():
    rng = torch.Generator().manual_seed(0)
    dull = F.interpolate(torch.randn(1536, 1, 4, 4, generator=rng), 16, mode="bilinear").permute(0, 2, 3, 1)

    def shown(values):
        return (128 + 20 * values).clamp(0, 255).byte()

    monitor, unseen = Monitor(ResidentBatches(shown(dull[:1024]), 8, 0), 1024, []), dull[1024:]

    def score(values):
        batches = iter(np.split(shown(values).numpy(), 8))
        return monitor(Model(lambda _: next(batches), 4, (16, 16), 1, 0, ""))

    lowest, stark = score(unseen).distance, score(1.25 * unseen)
    assert stark.distance > max(2 * lowest, lowest + 0.1) and ranking.is_best(stark, lowest)
    for failed in (unseen[:2].repeat(256, 1, 1, 1), 3 * torch.randn(unseen.shape, generator=rng)):
        assert not ranking.is_best(score(failed), lowest)


def test_scores_on_other_data_do_not_compare(scores, pictures, tiny, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    scores([None, 1])
    run = ganforge.train(data, tmp_path / "run", steps=1, **tiny)
    (data / "0.png").unlink()
    scores([None, 9, 5])
    assert ganforge.load(ganforge.resume(run, steps=2)).step == 2


def test_a_run_that_ends_without_variety_says_so(scores, pictures, tiny, tmp_path, capsys):
    scores([None, 1], variety=0.01)
    ganforge.train(pictures, tmp_path, steps=1, **tiny)
    assert "1% of the data's variety" in capsys.readouterr().err


def test_reviews_change_no_training_state(trained, pictures, tiny, tmp_path):
    run = ganforge.train(pictures, tmp_path, steps=20, checkpoint_every_steps=1, **tiny)
    torch.testing.assert_close(Run(run).load()[1], Run(trained).load()[1], rtol=0, atol=0)


def test_one_picture_for_each_class_has_no_variety():
    labels, rng = torch.arange(64) % 2, torch.Generator().manual_seed(0)
    images = (torch.randint(100, (64, 1, 1, 1), generator=rng) + 150 * labels[:, None, None, None]).byte()
    monitor = Monitor(ResidentBatches(images.expand(-1, 8, 8, 1), 8, 0, labels), 64, [32, 32])

    def variety(spread):
        def draw(noise, labels):
            levels = 150 * labels + np.clip(50 + spread * noise[:, 0], 0, 100)
            return np.tile(levels.astype(np.uint8)[:, None, None, None], (1, 8, 8, 1))

        return monitor(Model(draw, 1, (8, 8), 1, 0, "", ("a", "b"))).variety

    assert variety(0) < 0.01 and variety(30) == pytest.approx(1, abs=0.3)
