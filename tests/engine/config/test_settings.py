import tomllib

import numpy as np
import pytest

import ganforge
from ganforge import UserError
from ganforge.config.settings import Config, Settings


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("size", "311x171", (311, 171)),
        ("size", "311 X 171", (311, 171)),
        ("size", "[32, 16]", (32, 16)),
        ("size", 28, (28, 28)),
        ("size", "auto", "auto"),
        ("lr_g", "1e-4", 1e-4),
        ("lr_g", 1, 1.0),
        ("steps", 1e5, 100_000),
        ("batch", np.int64(8), 8),
        ("flip", "True", True),
        ("compile", "false", False),
        ("precision", "FP32", "fp32"),
        ("classes", "007, 永", ("007", "永")),
        ("classes", '["a,b", 3]', ("a,b", "3")),
        ("include", "[ab]*[cd]", ("[ab]*[cd]",)),
    ],
)
def test_values_are_read_as_people_write_them(key, given, expected):
    value = getattr(Settings().updated({key: given}), key)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"widht": 3}, "unknown setting 'widht'; the nearest is 'width'"),
        ({"batch": 0}, "batch must be from 1 to 65536, not 0"),
        ({"batch": 2.5}, "batch must be a whole number"),
        ({"batch": True}, "batch must be a whole number"),
        ({"lr_d": "1e4"}, "lr_d must be from 0 to 1"),
        ({"minutes": "nan"}, "minutes must be a number"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"size": "64x2"}, "size must be from 4 to 4096"),
        ({"size": "1x2x3"}, "size must be a number or a pair"),
        ({"channels": 2}, "channels must be 1, 3, 4"),
        ({"task": "colorize", "pairs": "photo-mask"}, "pairs must be auto"),
        ({"task": "translate", "pairs": "mask-photo", "layout": "classes"}, "pairs must be auto"),
        ({"flip": 1}, "flip must be true or false"),
        ({"kernels": "tirton"}, "kernels must be auto or triton or torch"),
        ({"steps": 1, "minutes": 1}, "steps and minutes each set the length"),
    ],
)
def test_mistakes_name_the_key(values, message):
    with pytest.raises(UserError, match=message):
        Config().updated(values)


def test_a_new_budget_replaces_the_old():
    config = Config().updated({"steps": 5}).updated({"epochs": 1.1, "batch": 10})
    assert (config.steps, config.epochs, config.minutes) == (None, 1.1, None)
    assert (config.total_steps(100), config.total_steps(101)) == (11, 12)


def test_toml_round_trip():
    config = Config().updated({"classes": ['"永\\', "😀\n"], "size": "9x5", "lr_g": 1e-5, "steps": 0})
    assert Config().updated(tomllib.loads(config.to_toml())) == config


@pytest.mark.parametrize("key", ["epochs", "clip", "ema_half_life_images"])
def test_a_number_that_would_overflow_is_refused(key):
    with pytest.raises(UserError, match=f"{key} must be from 0 to"):
        Config().updated({key: "1e308"})


def test_the_largest_numbers_that_are_accepted_train(pictures, tiny, tmp_path):
    endless = ("memory_gb", "cache_gb", "white_level", "gradient_cap", "aid_after_images", "keep_checkpoints")
    settings = dict.fromkeys((*endless, "checkpoint_every_minutes", "grid_every_steps"), 1e308)
    settings |= {"clip": 1e38, "ema_half_life_images": 1e38, "loader": "cache"}
    assert ganforge.load(ganforge.train(pictures, tmp_path, steps=2, **tiny, **settings)).step == 2
    assert Config().updated({"epochs": 1e200, "batch": 1}).total_steps(10**9) == pytest.approx(1e209)
