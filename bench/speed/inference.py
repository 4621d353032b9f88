"""Races a generator's ONNX files against the same network in PyTorch, and times whole `sample` commands.

On a GPU it also races the fused blocks, at one launch each, against cuDNN.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ganforge
from bench.speed.commands import command
from bench.speed.stock import plain_layers
from ganforge.export.description import PRECISIONS
from ganforge.export.latents import latents
from ganforge.kernels.replay import capture
from ganforge.nets.families import Generator
from ganforge.runs.folder import Run
from ganforge.runtime.plan import DTYPES, choose_device, hardware, native_precision
from ganforge.tasks.shipping import restore

EAGER, TURN_SECONDS, SEED = "PyTorch, eager", 0.1, 7  # export has seen only seeds 0 and 1
Draw = Callable[[], np.ndarray]


def pixels(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().byte().permute(0, 2, 3, 1).contiguous()


def stock(net: nn.Module, layout: torch.memory_format, dtype: torch.dtype, folded: bool) -> nn.Module:
    layers: list[Any] = list(plain_layers(net).eval())
    for place, norm in enumerate(layers):
        if folded and isinstance(norm, nn.BatchNorm2d):
            layers[place - 1 : place + 1] = (
                nn.utils.fuse_conv_bn_eval(layers[place - 1], norm, True),
                nn.Identity(),
            )
    return nn.Sequential(*layers).to(dtype).to(memory_format=layout)  # type: ignore[call-overload]


def in_torch(net: nn.Module, z: Tensor, graph: bool = False) -> Draw:
    out = pixels(net(z))
    work: Callable[[], object] = lambda: out.copy_(pixels(net(z)))  # noqa: E731
    run = capture(work).replay if graph else work
    return lambda: (run(), out.cpu().numpy())[1]


def contenders(net: Generator, files: dict[str, Path], batch: int, device: torch.device) -> dict[str, Draw]:
    noise, cuda = latents(SEED, range(batch), net.noise_shape[0]), device.type == "cuda"
    z, blocks = torch.from_numpy(noise).to(device)[:, :, None, None], net.blocks.to(device)
    found = {EAGER: in_torch(stock(blocks, torch.contiguous_format, torch.float32, False), z)}
    for name in dict.fromkeys(["fp32", native_precision(device)]):
        tuned = stock(blocks, torch.channels_last, dtype := DTYPES[name], True)
        found[f"PyTorch, tuned, {name}"] = in_torch(tuned, z.to(dtype), cuda)
    if cuda:
        fused = copy.deepcopy(blocks)
        fused.kernels = "triton"  # type: ignore[assignment]
        for weight in (each for each in fused.parameters() if each.dim() > 1):
            weight.data = weight.data.bfloat16()
        found["Triton, bf16"] = in_torch(fused, z.bfloat16(), True)
    for precision, file in files.items():
        model = ganforge.load(file, ganforge.Model, device=None if cuda else "cpu")
        found[f"{precision}, {model.backend}"] = partial(model.draw, noise)
    return found


def race(draws: dict[str, Draw], rounds: int) -> dict[str, tuple[float, float, float]]:
    """Each one's seconds, its median ratio to eager PyTorch in the same round, and its mean error."""
    truth = draws[EAGER]().astype(int)
    errors = {name: np.abs(draw() - truth).mean() for name, draw in draws.items()}
    counts = {name: int(TURN_SECONDS / timeit.timeit(draw, number=1)) + 1 for name, draw in draws.items()}
    times: dict[str, list[float]] = {name: [] for name in draws}
    for _ in range(rounds):
        for name, draw in draws.items():
            time.sleep(0.05)  # the previous one's threads stop spinning
            draw()
            times[name].append(timeit.timeit(draw, number=counts[name]) / counts[name])
    ratios = {name: float(np.median(np.divide(times[EAGER], each))) for name, each in times.items()}
    return {name: (statistics.median(times[name]), ratios[name], errors[name]) for name in draws}


def main(argv: list[str]) -> dict[int, dict[str, tuple[float, float, float]]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="of dcgan-2015 [default: trains one on the demo set]")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--counts", type=int, nargs="*", default=[16, 16, 16, 5000, 50_000])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(argv)
    device, results = choose_device(options.device), {}
    with tempfile.TemporaryDirectory() as scratch:
        brief = {"recipe": "dcgan-2015", "batch": 32, "steps": 200, "compile": False, "kernels": "torch"}
        run = options.run or ganforge.train("demo", Path(scratch, "run"), device=device.type, **brief)  # type: ignore[arg-type]
        files = {
            each: ganforge.export(run, Path(scratch, f"{each}.onnx"), precision=each) for each in PRECISIONS
        }
        net = restore(Run(run), "best")[0].eval()
        assert isinstance(net, Generator)
        print(
            hardware(device),
            *(f"{n}: {file.stat().st_size / 1e6:.1f} MB" for n, file in files.items()),
            sep="; ",
        )
        for batch in options.batches:
            with torch.no_grad():
                results[batch] = race(contenders(net, files, batch, device), options.rounds)
            print(f"\n{f'batch {batch}':48}{'ms':>9}{'x eager':>9}{'error':>9}")
            for name, (seconds, ratio, error) in results[batch].items():
                print(f"{name:48}{1000 * seconds:9.3f}{ratio:9.2f}{error:9.3f}")
        for count in options.counts:
            for precision in ("fp32", "int8"):
                with tempfile.TemporaryDirectory() as out:
                    os.sync()
                    seconds, peak = command("sample", files[precision], "--count", count, "--out", out)
                print(f"sample {precision}.onnx --count {count}: {seconds:.2f} s, {peak:.0f} MB")
    return results


if __name__ == "__main__":
    main(sys.argv[1:])
