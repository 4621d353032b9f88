import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import ganforge
from ganforge import UserError
from ganforge.api import sampled
from ganforge.export.convert import Converted
from ganforge.export.latents import latents
from ganforge.runtime.host import true_fp32


def test_one_seed_is_one_picture_at_any_count_from_a_run_or_its_file(trained, exported):
    many = ganforge.load(trained).sample(70, seed=5).astype(int)
    assert many.shape == (70, 8, 8, 3)
    assert np.abs(many[0] - many[1]).max() > 2  # otherwise the rest would prove nothing
    assert np.abs(ganforge.load(trained).sample(1, seed=6) - many[:1]).max() > 2
    for model in (trained, exported):
        for count in (1, 70):
            assert np.abs(ganforge.load(model).sample(count, seed=5) - many[:count]).max() <= 1


@pytest.mark.parametrize(
    ("size", "channels"), [((28, 28), 1), ((100, 100), 3), ((311, 171), 4), ((512, 512), 3)]
)
def test_any_size_trains_samples_and_exports_exactly(size, channels, pictures, tiny, tmp_path):
    settings = tiny | dict(size=size, channels=channels, width=1, batch=2, steps=1, ema_half_life_images=0)
    run = ganforge.train(pictures, tmp_path / "run", **settings)
    expected = ganforge.load(run).sample(2)
    assert expected.shape == (2, size[1], size[0], channels)
    written = [np.atleast_3d(Image.open(path)) for path in ganforge.sample(ganforge.export(run), 2)]
    np.testing.assert_allclose(np.array(written, int), expected, atol=1)
    grid = np.atleast_3d(Image.open(run / "samples/step-00000001.png"))
    np.testing.assert_allclose(grid[: size[1], : size[0]].astype(int), expected[0], atol=1)


def test_checkpoints_are_chosen_by_name_or_step(trained, exported):
    steps = [ganforge.load(trained, checkpoint=which).step for which in ("best", "last", "10", 0)]
    assert steps == [20, 20, 10, 0]
    assert not np.array_equal(ganforge.load(trained, checkpoint=0).sample(), ganforge.load(trained).sample())
    with pytest.raises(UserError, match="no checkpoint 7; choose best, last or one of: 0, 10, 20"):
        ganforge.load(trained, checkpoint=7)
    with pytest.raises(UserError, match="holds one model"):
        ganforge.load(exported, checkpoint=10)


def test_sampling_and_exporting_replace_nothing(trained_copy, exported, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    mine = out / "seed0-000002.png"
    mine.write_text("mine")
    with pytest.raises(UserError, match="will not be replaced"):
        ganforge.sample(exported, 3, out)
    with pytest.raises(UserError, match="will not be replaced"):
        ganforge.export(trained_copy, mine)
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    assert [ganforge.sample(trained_copy, 1)[0].parent.name for _ in range(2)] == ["seed0", "seed0-2"]


def test_grid_is_one_file(exported, tmp_path):
    (path,) = ganforge.sample(exported, 6, tmp_path, grid=True)
    assert Image.open(path).size == (28, 18)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("arguments", [{"count": 0}, {"seed": -1}, {"seed": 2**32}, {"count": 2.5}])
def test_bad_counts_and_seeds_are_refused(exported, arguments):
    with pytest.raises(UserError, match=f"{next(iter(arguments))} must be a whole number"):
        ganforge.load(exported).sample(**arguments)


def test_what_is_no_model_is_named(tmp_path, exported):
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:500])
    for name, message in (("cut.onnx", "cannot run"), ("absent", "does not exist"), ("", "no checkpoint")):
        with pytest.raises(UserError, match=message):
            ganforge.load(tmp_path / name)


def test_sampling_ignores_and_keeps_the_callers_precision_and_seed(trained):
    expected = ganforge.load(trained).sample()
    random, precision = torch.get_rng_state(), torch.backends.cudnn.conv.fp32_precision
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(ganforge.load(trained).sample(), expected)
    with true_fp32(torch.device("cpu")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == precision
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.gpu
def test_a_run_trained_on_a_gpu_resumes_and_matches_its_onnx_file(pictures, tmp_path):
    run = ganforge.train(pictures, tmp_path / "run", size=16, width=16, batch=8, steps=50, device="cuda")
    model = ganforge.load(ganforge.resume(run, steps=80), device="cuda")
    assert model.step == 80
    from_file = ganforge.load(ganforge.export(run)).sample(9)
    assert np.abs(model.sample(9).astype(int) - from_file).max() <= 1


def test_truncation_scales_the_latent(exported):
    model = ganforge.load(exported)
    np.testing.assert_array_equal(model.sample(3, truncation=0.5), model.draw(latents(0, range(3), 6) / 2))
    assert np.ptp(model.sample(5, truncation=0), axis=0).max() <= 1
    for wrong in (-0.1, float("nan"), "0.5"):
        with pytest.raises(UserError, match="truncation must be a number from 0 to 2"):
            model.sample(truncation=wrong)


def test_an_interpolation_loops_smoothly_through_the_seeds_images(exported, tmp_path):
    film = Image.open(ganforge.interpolate(exported, tmp_path / "film.gif", count=1, seed=3))
    frames = np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(film)], int)
    assert (len(frames), film.info["loop"]) == (120, 0)
    stops = ganforge.load(exported).sample(6, seed=3).astype(int)
    np.testing.assert_allclose(frames[::20], stops, atol=6)  # Pillow maps colours by cells of 4 levels
    assert np.abs(np.diff(stops, axis=0)).max() > 24
    assert np.abs(frames - np.roll(frames, 1, 0)).max() < np.abs(np.diff(stops, axis=0)).max() / 3
    for out, message in (("film.gif", "will not be replaced"), ("film.mp4", r"must end in \.gif")):
        with pytest.raises(UserError, match=message):
            ganforge.interpolate(exported, tmp_path / out)


def test_many_files_come_in_order_and_in_flat_memory(exported, tmp_path):
    peaks = []
    for count in (300, 3000):
        tracemalloc.start()
        paths = sampled(
            exported, count, tmp_path / str(count), 0, False, False, None, 1.0, None, "best", "cpu"
        )
        assert sum(path.name == f"seed0-{index:06d}.png" for index, path in enumerate(paths)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000  # a list of the paths alone would take twice that
    written = [np.array(Image.open(path)) for path in sorted((tmp_path / "300").iterdir())]
    np.testing.assert_array_equal(written, ganforge.load(exported, device="cpu").sample(300))


def test_load_refuses_another_kind_and_export_another_precision(exported, trained):
    assert isinstance(ganforge.load(exported, ganforge.Model), ganforge.Model)
    with pytest.raises(UserError, match="draws from noise"):
        ganforge.load(exported, ganforge.Classifier)
    with pytest.raises(UserError, match="one of fp32, fp16, int8, not 'bf16'"):
        ganforge.export(trained, precision="bf16")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.zeros((2, 7)), r"shape \[N, 6\], not \[2, 7\]"),
        (np.zeros(6), r"not \[6\]"),
        (np.zeros((0, 6)), r"not \[0, 6\]"),
        ([[0] * 6, [0] * 5], "all of one shape"),
        ("noise", "must be numbers"),
        (np.full((1, 6), np.nan), "finite"),
    ],
)
def test_wrong_latents_are_refused(trained, exported, wrong, message):
    for model in (trained, exported):
        with pytest.raises(UserError, match=message):
            ganforge.load(model).draw(wrong)


def test_a_file_that_appears_during_an_export_stays(trained_copy, exported, monkeypatch):
    def meanwhile(*_):
        rival.write_text("the other export")
        return Converted(exported.read_bytes(), 0, 0, 1, 1), "summary"

    monkeypatch.setattr("ganforge.tasks.shipping.as_onnx", meanwhile)
    rival = trained_copy / "generator.onnx"
    assert ganforge.export(trained_copy).name == "generator-2.onnx"
    rival = trained_copy / "chosen.onnx"
    with pytest.raises(UserError, match="will not be replaced"):
        ganforge.export(trained_copy, rival)
    assert rival.read_text() == (trained_copy / "generator.onnx").read_text() == "the other export"


@pytest.mark.parametrize("inside", ["", "deeper"])
def test_a_looping_link_is_refused_as_any_out(inside, trained, colouriser, pictures, tiny, tmp_path):
    (loop := tmp_path / "loop.png").symlink_to("loop.png")
    out = loop / inside
    for command in (
        lambda: ganforge.train(pictures, out, steps=0, **tiny),
        lambda: ganforge.sample(trained, 2, out),
        lambda: ganforge.sample(trained, 2, out, grid=True),
        lambda: ganforge.interpolate(trained, out / "film.gif"),
        lambda: ganforge.write(trained, "a", out / "text.png"),
        lambda: ganforge.colorize(colouriser, pictures, out),
        lambda: ganforge.export(trained, out),
        lambda: ganforge.eval(trained, pictures, out),
        lambda: ganforge.inspect(pictures, out),
    ):
        with pytest.raises(UserError, match=r"loop\.png"):
            command()
    assert list(tmp_path.iterdir()) == [loop]


def test_a_name_may_start_with_a_tilde(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ganforge.sample(exported, 1, "~no such user")
    assert (tmp_path / "~no such user/seed0-000000.png").exists()
