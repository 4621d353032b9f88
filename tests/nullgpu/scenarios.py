"""What the tests run on the null GPU. `scenarios.py NAME ARGUMENTS...` prints a result as JSON."""

import contextlib
import ctypes
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
import triton
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[2]))
import ganforge
from bench import workload
from bench.speed.racing import stock_levels
from bench.speed.stock import Stock
from ganforge.kernels import passes
from ganforge.kernels.launch import Schedule, chip_of, scheduled
from ganforge.kernels.replay import beside, capture
from ganforge.kernels.tiles import candidates
from ganforge.nets import pretrained
from ganforge.runs.folder import Run
from ganforge.runtime.plan import DTYPES, Plan, native_precision
from ganforge.training import stepper

GPU, DEVICE = ctypes.CDLL(None), torch.device("cuda", 0)


class Unbuilt:
    """Stands in for a compiled kernel of ganforge's, whose binaries `kernel_check` inspects."""

    function = packed_metadata = None

    def __init__(self, name):
        self.name = ctypes.c_char_p(name.encode())

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, stream, *arguments):
        tensors = [t for t in torch.utils._pytree.tree_leaves(arguments) if isinstance(t, torch.Tensor)]
        assert all(t.is_cuda for t in tensors), "a kernel was given a CPU tensor"
        if GPU.cuLaunchKernel(self.name, x, y, z, 1, 1, 1, 0, ctypes.c_void_p(stream), None, None):
            raise RuntimeError("bad launch")


def leave_unbuilt():
    def stand_in(kernel, key, signature, device, *_):
        return kernel.device_caches[device][0].setdefault(key, Unbuilt(kernel.fn.__name__))

    triton.JITFunction._do_compile = stand_in


def show_retreats():
    retreat = stepper.Stepper._retreat

    def loud(self, fault):
        traceback.print_exception(fault)
        return retreat(self, fault)

    stepper.Stepper._retreat = loud


def write_data(root):
    rng = np.random.default_rng(0)
    for folder in ("marked/images", "marked/masks"):
        (root / folder).mkdir(parents=True)
    for number in range(3):
        Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(
            root / f"marked/images/{number}.png"
        )
        Image.fromarray(np.pad(np.ones((8, 8), bool), 28)).save(root / f"marked/masks/{number}.png")
    for folder in ("classes/a", "classes/b", "pairs/input", "pairs/target"):
        (root / folder).mkdir(parents=True)
        for number in range(12):
            picture = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
            picture.resize((64, 64)).save(root / folder / f"{number}.png")


def recipes(names, settings):
    """Trains, resumes and uses each recipe. Returns each one's plan and its number of replays."""
    leave_unbuilt()
    stepper.RACE_SECONDS = 0  # first tiles only
    pretrained.pretrained = lambda setting, _: dict(
        pretrained.BACKBONES[setting][0]().named_buffers()
    )  # no download
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_data(root := Path(scratch))
        os.environ["GANFORGE_CACHE"] = scratch
        for name in names:
            data = root / {"translate": "pairs", "paint": "marked"}.get(name, "classes")
            run = ganforge.train(data, root / name, recipe=name, steps=9, **settings)
            before = GPU.nullgpu_replays()
            model = ganforge.load(ganforge.resume(run, steps=10))
            if isinstance(model, ganforge.Model):
                model.sample(2)
            elif isinstance(model, ganforge.Classifier):
                ganforge.classify(run, root / "classes/a")
            elif isinstance(model, ganforge.Painter):
                ganforge.paint(run, root / "classes/a", root / "painted", count=2)
            else:
                ganforge.translate(run, root / "pairs/input", root / f"{name}-out")
            plan = Plan.from_json(Run(run).load("last", None)[0].plan)
            found[name] = {key: getattr(plan, key) for key in ("precision", "kernels", "compile", "graph")}
            found[name] |= {"failures": plan.failures, "replayed": GPU.nullgpu_replays() > before}
            torch.cuda.empty_cache()
    return found


def stock_rows(names, settings):
    """Takes two steps at each of these stock levels. Returns the nodes of each one's graph."""
    torch.backends.cudnn.benchmark = True
    config, found = workload.config().updated(settings), {}
    for name in names:
        level = stock_levels(cuda=True)[name]
        stock = Stock(level, config, workload.batches(config, DEVICE), DTYPES[native_precision(DEVICE)])
        stock.step()
        stock.step()
        found[name] = GPU.nullgpu_nodes() if level.graph else None
    return found


def last_tile(job):
    return candidates(job, chip_of(DEVICE))[-1]


def schedules(built, settings):
    """Captures `dcgan-2015` under each schedule. Returns the graph's nodes and its longest chain."""
    if not built:
        leave_unbuilt()
    config, found = workload.config().updated(settings), {}
    task = workload.task(config, DEVICE, torch.bfloat16, "triton")
    for name in (None, *Schedule._fields):
        with (
            scheduled(Schedule(**{name: True} if name else {})),
            torch.autograd.set_multithreading_enabled(False),
        ):
            with passes.choosing(last_tile):  # among which are the copy engine's
                capture(task.step)
            capture(task.step)
        found[name or "plain"] = {"nodes": GPU.nullgpu_nodes(), "chain": GPU.nullgpu_depth()}
    return found


def pools():
    """Returns the memory that training reserves with one variant of the step, and with four."""
    leave_unbuilt()
    stepper.RACE_SECONDS, found = 0, []
    for changes in ({"penalty_every": 1}, {"penalty_every": 3, "d_updates": 2}):
        config = workload.config(penalty="r1", **changes)
        made = workload.stepper(config, workload.batches(config, DEVICE))
        torch.cuda.empty_cache()
        found.append([len(made.task.variants()), torch.cuda.memory_reserved()])
        del made
    return found


def spoiled_captures():
    """Spoils captures in several ways, and then goes on. Returns their errors and the memory still held."""
    rng, x, errors = torch.Generator(DEVICE), torch.zeros(4, device=DEVICE), []

    def host_read():
        x.normal_(generator=rng).sum().item()

    def unjoined():
        stack.enter_context(beside(x.add_, DEVICE))(1)

    for work in (host_read, unjoined):
        with contextlib.ExitStack() as stack:
            try:
                capture(work, rng=rng)
            except RuntimeError as error:
                errors.append(type(error).__name__)
        x.normal_(generator=rng).normal_()
        capture(lambda: x.normal_(generator=rng), rng=rng).replay()
    torch.zeros(2**28, device=DEVICE)
    torch.cuda.empty_cache()
    return {"errors": errors, "reserved": torch.cuda.memory_reserved()}


if __name__ == "__main__":
    show_retreats()
    with contextlib.redirect_stdout(sys.stderr):
        result = globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))
    print(json.dumps(result))
