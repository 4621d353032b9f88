import errno
import json
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch

import ganforge
from ganforge import UserError
from ganforge.runs.folder import Run
from ganforge.training.stepper import Stepper


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_state(run, other):
    torch.testing.assert_close(Run(run).load()[1], Run(other).load()[1], rtol=0, atol=0)


@pytest.fixture
def after_step(monkeypatch):
    """Arranges for `action(learner)` to follow one chosen step."""

    def arrange(number, action):
        step = Stepper.step

        def step_then_act(stepper):
            step(stepper)
            if stepper.steps == number:
                action(stepper)

        monkeypatch.setattr(Stepper, "step", step_then_act)

    return arrange


def test_the_run_folder(trained):
    assert list(Run(trained).saved()) == [0, 10, 20]
    by_step = {row["step"]: row for row in rows(trained)}
    assert [by_step[step]["images"] for step in (0, 10, 20)] == [0, 40, 80]
    assert by_step[0]["seconds"] < by_step[20]["seconds"]
    assert 0 < by_step[20]["loss_d"] < 10
    assert {"step-00000000.png", "step-00000020.png"} <= set(os.listdir(trained / "samples"))
    assert "size = [8, 8]\nauto_side = 64\nchannels = 3\n" in (trained / "config.toml").read_text()


def test_ten_steps_and_ten_more_equal_twenty(trained, pictures, tiny, tmp_path):
    run = ganforge.train(pictures, tmp_path / "run", steps=10, **tiny).rename(tmp_path / "moved")
    ganforge.resume(run, epochs=8, device="cpu")
    assert_same_state(run, trained)
    assert list(Run(run).saved()) == [20]


def test_a_runs_config_is_a_recipe_that_repeats_it(trained, pictures, tmp_path):
    run = ganforge.train(pictures, tmp_path / "again", recipe=trained / "config.toml", device="cpu")
    assert_same_state(run, trained)


def test_resume_after_a_kill_repeats_no_row(trained, trained_copy):
    last = Run(trained_copy).saved()[20]
    last.rename(last.with_name(".step-00000019.safetensors.partial"))
    with (trained_copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    ganforge.resume(trained_copy, device="cpu")
    assert_same_state(trained_copy, trained)
    steps = [row["step"] for row in rows(trained_copy)]
    assert steps == sorted({*steps, 0, 10, 20})
    assert len(os.listdir(last.parent)) == 3


def test_ctrl_c_saves_and_resume_finishes_the_budget(trained, pictures, tiny, tmp_path, after_step):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    after_step(1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ganforge.train(pictures, tmp_path, steps=20, **tiny)
    assert list(Run(tmp_path).saved()) == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_state(ganforge.resume(tmp_path, device="cpu"), trained)


def test_minutes_are_wall_time_and_extra_on_resume(pictures, tiny, tmp_path, capsys):
    began = time.monotonic()
    ganforge.train(pictures, tmp_path, minutes=0.02, checkpoint_every_minutes=0, keep_checkpoints=99, **tiny)
    first = rows(tmp_path)[-1]
    assert 1.2 <= first["seconds"] <= time.monotonic() - began
    assert list(Run(tmp_path).saved()) == [row["step"] for row in rows(tmp_path)]
    ganforge.resume(tmp_path)
    assert "has used its budget" in capsys.readouterr().err
    assert rows(tmp_path)[-1] == first
    ganforge.resume(tmp_path, minutes=0.01, device="cpu")
    assert rows(tmp_path)[-1]["seconds"] >= first["seconds"] + 0.599


def test_fast_steps_wait_for_the_device_rarely(pictures, tiny, tmp_path, monkeypatch):
    taken, waits = [], []
    monkeypatch.setattr(Stepper, "step", lambda _: taken.append(1))
    monkeypatch.setattr(Stepper, "steps", property(lambda _: len(taken), lambda *_: None), raising=False)
    monkeypatch.setattr(Stepper, "metrics", lambda _: waits.append(1) or {"loss_d": 1.0, "loss_g": 1.0})
    ganforge.train(pictures, tmp_path, steps=100_000, **tiny)
    assert len(taken) == 100_000
    assert len(waits) < 100


def test_settings_that_define_a_run_cannot_change(trained_copy):
    with pytest.raises(UserError, match=r"batch cannot change under resume.*batch = 4"):
        ganforge.resume(trained_copy, steps=30, batch=8)
    config = trained_copy / "config.toml"
    config.write_text(config.read_text().replace("lr_g = 0.001", "lr_g = 0.1"))
    with pytest.raises(UserError, match="lr_g cannot change under resume"):
        ganforge.resume(trained_copy, steps=30)


def test_moved_data_is_followed_and_changed_data_reported(pictures, tiny, tmp_path, capsys):
    data = shutil.copytree(pictures, tmp_path / "data")
    run = ganforge.train(data, tmp_path / "run", steps=1, **tiny)
    data = data.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no longer at .*--data"):
        ganforge.resume(run, steps=2)
    ganforge.resume(run, steps=2, data=data)
    assert "data changed" not in capsys.readouterr().err
    (data / "0.png").unlink()
    ganforge.resume(run, steps=3)
    assert "the data changed (10 images then, 9 now)" in capsys.readouterr().err


def test_samples_never_become_training_data(pictures, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pictures, tmp_path / "my photos"))
    first, second = (ganforge.train(".", steps=1, **tiny) for _ in range(2))
    assert (first.as_posix(), second.as_posix()) == ("runs/my photos-dcgan", "runs/my photos-dcgan-2")
    ganforge.sample(first, 2)
    ganforge.resume(second, steps=2)
    assert Run(second).load()[0].count == 10


@pytest.mark.parametrize(("count", "batch"), [(3, 64), (65, 64), (5, 1)])
def test_arrays_train_at_any_count_and_batch(count, batch, tiny, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    ganforge.train(images, tmp_path, steps=2, **tiny | {"batch": batch})
    with pytest.raises(UserError, match="given as arrays"):
        ganforge.resume(tmp_path, steps=3)
    ganforge.resume(tmp_path, steps=3, data=torch.from_numpy(images))
    assert rows(tmp_path)[-1]["images"] == 3 * batch


@pytest.mark.parametrize(("step", "what"), [(25, "losses"), (30, "weights")])
def test_divergence_stops_and_keeps_the_last_good_checkpoint(step, what, trained, trained_copy, after_step):
    def poison(stepper):
        state = stepper.state()
        stepper.load(
            {
                k: v * torch.nan if v.ndim and v.numel() > 8 and v.is_floating_point() else v
                for k, v in state.items()
            }
        )

    after_step(step, poison)
    with pytest.raises(UserError, match=f"the {what} are not finite.*checkpoint of step 20 is kept"):
        ganforge.resume(trained_copy, steps=1000, keep_checkpoints=1)
    assert_same_state(trained_copy, trained)


def test_a_full_disk_keeps_the_last_checkpoint(trained, trained_copy, monkeypatch, after_step):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    after_step(21, lambda _: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(UserError, match=r"No space left.*checkpoint of step 20 is kept"):
        ganforge.resume(trained_copy, steps=22, keep_checkpoints=1)
    assert len(os.listdir(trained_copy / "checkpoints")) == 3
    assert_same_state(trained_copy, trained)


def test_other_images_are_refused_and_a_lesser_change_keeps_the_earlier_model(pictures, tiny, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    run = ganforge.train(data, tmp_path / "run", steps=2, **tiny)
    before = Run(run).saved()[2].read_bytes()
    with pytest.raises(UserError, match=r"not the images .* --from"):
        ganforge.resume(run, steps=4, data=np.full((10, 8, 8, 3), 99, np.uint8))
    for file in list(data.iterdir()):  # renamed images are the same images
        file.rename(file.with_stem(f"new{file.stem}"))
    (data / "new0.png").unlink()
    for steps in (4, 6):
        ganforge.resume(run, steps=steps)
    assert Run(run).saved()[2].read_bytes() == before and 6 in Run(run).saved()


def test_a_resumed_run_keeps_its_held_out_images_and_its_idle_patterns(scenes, tiny, tmp_path):
    data = shutil.copytree(scenes / "train", tmp_path / "data")
    settings = tiny | {"size": 16, "encoder": "none", "exclude": "13.png", "validation": 0.3}
    run = ganforge.train(data, tmp_path / "run", recipe="colorize", steps=1, **settings)
    held = Run(run).load()[0].held
    (data / "13.png").unlink()
    shutil.copytree(scenes / "test", data / "more")
    assert Run(ganforge.resume(run, steps=2)).load()[0].held == held and len(held) == 4


def test_folder_names_that_are_not_utf8_work_as_data_pile_and_run(classes, pictures, tiny, tmp_path):
    data, pile, run = (tmp_path / os.fsdecode(name) for name in (b"d\xe9", b"p\xe9", b"r\xe9"))
    shutil.copytree(classes, data)
    shutil.copytree(pictures, pile)
    ganforge.train(data, run, recipe="semi", unlabeled=pile, steps=1, **tiny)
    header = Run(ganforge.resume(run, steps=2)).load()[0]
    assert (header.step, header.count) == (2, 30) and ganforge.load(run).classes == ("a", "b")


def test_a_link_that_loops_is_refused_as_data(tiny, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match="link that loops"):
        ganforge.train(tmp_path / "loop", tmp_path / "run", steps=1, **tiny)
