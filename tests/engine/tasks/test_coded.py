"""The default recipe's codes, as users meet them: variations of a photo, morphs, and growing a model."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import ganforge
from ganforge import UserError
from ganforge.metrics.monitor import Monitor, Score
from ganforge.runs.folder import Run

COLOURS = np.array([[230, 30, 30], [30, 200, 60], [40, 60, 220]], np.uint8)


def plain(colour, side=8):
    return np.broadcast_to(colour, (side, side, 3))


def nearest_colour(images):
    return np.abs(images.mean((1, 2))[:, None] - COLOURS).sum(2).argmin(1)


@pytest.fixture(scope="module")
def data():
    grain = np.random.default_rng(0).integers(-20, 20, (240, 8, 8, 3))
    return (np.array([plain(COLOURS[n % 3]) for n in range(240)]) + grain).astype(np.uint8)


@pytest.fixture(scope="module")
def run(data, tiny, tmp_path_factory):
    return ganforge.train(
        data, tmp_path_factory.mktemp("coded"), steps=150, **tiny | {"width": 8, "batch": 12}
    )


def test_new_images_cover_the_data(run):
    assert np.bincount(nearest_colour(ganforge.load(run).sample(300)), minlength=3).min() > 60


@pytest.mark.parametrize("number", range(3))
def test_variations_of_a_photo_are_like_it(run, number, tmp_path):
    Image.fromarray(plain(COLOURS[number], 50).copy()).save(tmp_path / "photo.jpg")
    files = ganforge.sample(run, 6, tmp_path / "like", like=tmp_path / "photo.jpg")
    images = np.array([Image.open(file) for file in files])
    assert set(nearest_colour(images)) == {number} and len({each.tobytes() for each in images}) == 6


def test_a_morph_passes_through_the_photos_in_turn(run, tmp_path):
    film = Image.open(
        ganforge.interpolate(run, tmp_path / "a.gif", photos=list(map(plain, COLOURS[::-1])), count=1)
    )
    stops = [
        film.seek(frame) or np.array(film.convert("RGB"))
        for frame in (0, film.n_frames // 3, 2 * film.n_frames // 3)
    ]
    assert nearest_colour(np.array(stops)).tolist() == [2, 1, 0]


def test_what_cannot_be_drawn_from_is_named(run, exported, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8")
    for photo in ("cut.jpg", "missing.jpg"):
        with pytest.raises(UserError, match=f"cannot use .*{photo}"):
            ganforge.sample(run, like=tmp_path / photo)
    with pytest.raises(UserError, match="needs a run folder"):
        ganforge.load(exported).like(plain(COLOURS[0]))


def test_with_a_critic_the_file_holds_no_backbone_and_the_run_takes_photos(data, convnext, tiny, tmp_path):
    run = ganforge.train(data[:20], tmp_path, steps=2, critic=convnext, critic_after_images=0, **tiny)
    assert ganforge.load(run).like(data[0]).sample(2).shape == (2, 8, 8, 3)
    file = ganforge.export(run)
    assert [each.name for each in onnx.load(file).graph.input] == ["latent"] and file.stat().st_size < 100_000


def test_offline_it_says_what_it_lacks_and_keeps_its_codes(data, tiny, tmp_path, capsys):
    config = Run(ganforge.train(data, tmp_path, steps=1, **tiny)).load("last", None)[0].config
    assert "training with critic=none" in capsys.readouterr().err
    assert (config.critic, config.codes) == ("none", True)


@pytest.mark.parametrize(("before", "after"), [(16, 32), (32, 128), (64, 128)])
def test_a_grown_model_keeps_every_coarse_layer(before, after, data, tiny, tmp_path):
    settings = {key: value for key, value in tiny.items() if key not in ("size", "width")} | {"batch": 2}
    parent = ganforge.train(data[:8], tmp_path / "small", size=before, width=32, steps=1, **settings)
    child = ganforge.train(data[:8], tmp_path / "large", from_run=parent, size=after, steps=0, **settings)
    old, new = (Run(each).load()[1] for each in (parent, child))
    filters = [name for name in old if name.startswith("g.average.") and old[name].dim() == 4]
    last = max(filters, key=lambda name: int(name.split(".")[3]))
    assert all(torch.equal(new[name], old[name]) for name in filters if name != last)
    shift = (after // before).bit_length() - 1
    assert torch.equal(new[f"d.master.blocks.{1 + shift}.0.weight"], old["d.master.blocks.1.0.weight"])
    assert ganforge.load(child).sample(1).shape == (1, after, after, 3)


@pytest.mark.parametrize("size", [4, 12, (16, 32)])
def test_any_other_change_of_size_is_refused(size, run, data, tmp_path):
    with pytest.raises(UserError, match="size cannot change with --from"):
        ganforge.train(data, tmp_path / "run", from_run=run, size=size, steps=0)


def test_blending_keeps_a_few_images_from_being_redrawn(tiny, tmp_path):
    few = np.random.default_rng(0).integers(0, 256, (12, 2, 2, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    settings = tiny | {"width": 8, "latent": 20, "batch": 12, "steps": 300}
    runs = [ganforge.train(few, tmp_path / str(n), blend_images=n, **settings) for n in (0, 30)]
    plain, blended = (Run(run).rows()[-1]["redrawn"] for run in runs)
    assert blended < plain / 2


@pytest.mark.parametrize("ground", [0, 255])
def test_faint_strokes_on_a_plain_ground_are_learned_better_when_standardised(ground, tiny, tmp_path):
    strokes = np.full((64, 8, 8, 1), ground, np.uint8)
    strokes[range(64), :, np.arange(64) % 8] = abs(ground - 40)
    settings = tiny | {"width": 8, "batch": 8, "steps": 150, "blend_images": 0}

    def error(standardise):
        run = ganforge.train(strokes, tmp_path / str(standardise), standardise=standardise, **settings)
        images = ganforge.load(run).sample(256)
        return np.abs(images.mean(0) - strokes.mean(0)).mean() + np.abs(images.std(0) - strokes.std(0)).mean()

    assert error(True) < 0.7 * error(False)


def test_a_few_images_that_are_learned_by_heart_get_a_warning(tiny, tmp_path, capsys):
    few = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    run = ganforge.train(
        few, tmp_path, steps=200, **tiny | {"width": 8, "ema_half_life_images": 0, "blend_images": 0}
    )
    assert "redraw a training image" in capsys.readouterr().err
    assert Run(run).rows()[-1]["redrawn"] > 0.1


@pytest.mark.parametrize(
    ("shares", "best"), [((0, 0.05, 0.06), 1), ((0.05, 0.05, 0.06), 3), ((0.05, 0, 0.06), 2)]
)
def test_the_best_checkpoint_is_trained_and_redraws_only_if_all_do(
    shares, best, data, tiny, tmp_path, monkeypatch
):
    scores = iter(shares)
    monkeypatch.setattr(Monitor, "__call__", lambda *_: Score(1.0, 1.0, next(scores)))
    ganforge.train(data, tmp_path, steps=2, checkpoint_every_steps=1, **tiny)
    assert ganforge.load(ganforge.resume(tmp_path, data=data, steps=3)).step == best
