"""Prints, as JSON, what `kernel_check` finds in the weight gradient as it is and with planted faults."""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.checks.kernel_check import faults, pretend
from ganforge.kernels import weight_grad
from ganforge.kernels.launch import CHIPS, compile_only
from ganforge.kernels.race import example
from ganforge.kernels.shapes import Geometry, Pass, Tile

JOB = Pass("weight", Geometry(16, 16, 128, 256, 4, 4, 2, 1), 128, torch.bfloat16)
TILE, DEEP = Tile("gather", 128, 128, 64, 8, 3), Tile("gather", 128, 128, 64, 8, 4, splits=4)
LOAD = "tl.load(small + k[:, None] + pixel.to(tl.int64) * g.K, (k < g.K)[:, None] & real, 0.0)"
TRANSPOSED = "tl.load(small + pixel.to(tl.int64)[:, None] * g.K + k, real[:, None] & (k < g.K), 0.0).T"
CASES = {
    "sound on 90": (90, DEEP, None),
    "sound on 89": (89, TILE, None),
    "unknown turns": (90, DEEP, ("TURNS: tl.constexpr", "TURNS: tl.tensor")),
    "transposed late": (89, TILE, (LOAD, TRANSPOSED)),
    "oversized": (89, Tile("gather", 128, 256, 64, 4, 4), None),
}


def changed(old, new, folder):
    source = Path(weight_grad.__file__).read_text()
    assert source.count(old) == 1, old
    Path(folder, "planted.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("ganforge.kernels.planted", Path(folder, "planted.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def found(capability, tile, change):
    pretend(capability)
    large, small, to = example(JOB, torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder, compile_only(CHIPS[capability]) as built:
        (changed(*change, folder) if change else weight_grad).run(JOB, tile, large, small, to.out)
    return faults(built[0], CHIPS[capability], JOB, tile)


print(json.dumps({name: found(*case) for name, case in CASES.items()}))
