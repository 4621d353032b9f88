"""Lists the launches in one replay of a recipe's step: summed by kernel, and with `--timeline` one by one."""

import argparse
import time
from collections import defaultdict

import torch
from torch.profiler import ProfilerActivity, profile

from bench import workload
from ganforge.config import recipe
from ganforge.training.stepper import Stepper


def launches(stepper: Stepper) -> list[tuple[float, float, str]]:
    """Returns each launch's start and length in microseconds, and its name."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(replays := 4):
            stepper.step()
        torch.cuda.synchronize()
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    events = sorted((event.time_range.start, event.time_range.elapsed_us(), event.name) for event in on_gpu)
    last = events[-(len(events) // replays) :]
    return [(start - last[0][0], length, name) for start, length, name in last]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="dcgan-2015", choices=recipe.built_in())
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--timeline", action="store_true")
    options, begun = parser.parse_args(), time.perf_counter()
    config = workload.of_recipe(
        options.recipe, size=options.size, batch=options.batch, compile=options.compile
    )
    stepper = workload.stepper(config, workload.batches(config, "cuda"))
    print(*stepper.plan.describe(), f"ready in {time.perf_counter() - begun:.0f} s", sep="\n")
    stepper.steps = 10**6  # past any warm-up
    stepper.run(20)
    timeline, lengths = launches(stepper), defaultdict(list)
    for start, length, name in timeline:
        lengths[name].append(length)
        if options.timeline:
            print(f"{start:8.1f} {length:6.1f}  {name[:110]}")
    for name in sorted(lengths, key=lambda name: sum(lengths[name])):
        print(f"{len(lengths[name]):4} x {sum(lengths[name]):8.1f}  {name[:160]}")
    print(f"{len(timeline)} launches in {sum(timeline[-1][:2]):.0f} us")


if __name__ == "__main__":
    main()
