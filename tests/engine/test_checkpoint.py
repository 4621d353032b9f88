import json
from dataclasses import MISSING, asdict, fields

import pytest

import ganforge
from ganforge import UserError
from ganforge.config.migrations import migrated
from ganforge.config.settings import Config
from ganforge.runs import checkpoint
from ganforge.runs.checkpoint import Header
from ganforge.runs.folder import Run


def test_no_stored_header_depends_on_a_default_of_today():
    filled = migrated({"config": {}})
    assert filled["config"].keys() == asdict(Config()).keys()
    optional = {field.name for field in fields(Header) if field.default is not MISSING}
    assert optional - filled.keys() == {"plan", "step", "seconds"}  # which every format has
    assert (
        migrated({"config": {"layout": "auto", "width": 3}})["config"].items()
        >= {"width": 3, "layout": "auto"}.items()
    )


def test_a_key_that_config_toml_lacks_keeps_the_runs_own_value(trained_copy):
    before, file = Run(trained_copy).load("last", None)[0].config, trained_copy / "config.toml"
    file.write_text("steps = 21\n")
    assert Run(ganforge.resume(trained_copy)).load("last", None)[0].config == before.updated({"steps": 21})


def test_a_flipped_bit_says_what_still_works_and_never_advises_losing_the_model(trained_copy):
    *earlier, path = Run(trained_copy).saved().values()
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    place = next(each for name, each in json.loads(data[8:start]).items() if name.startswith("d.m."))
    data[start + place["data_offsets"][0]] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match="remove it to use an earlier one"):
        checkpoint.read(path)
    for each in earlier:
        each.unlink()
    with pytest.raises(UserError, match=r"Keep it.*sample and export") as error:
        ganforge.resume(trained_copy, steps=21)
    assert "remove" not in str(error.value) and len(ganforge.load(trained_copy).sample(1)) == 1
