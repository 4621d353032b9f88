"""Lists every launch in one replay of the `dcgan-2015` step: start and length in microseconds."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from bench import workload
from ganforge.training.stepper import Stepper


def launches(stepper: Stepper) -> list[tuple[float, float, str]]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(replays := 4):
            stepper.step()
        torch.cuda.synchronize()
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    events = sorted((event.time_range.start, event.time_range.elapsed_us(), event.name) for event in on_gpu)
    last = events[-(len(events) // replays) :]
    return [(start - last[0][0], length, name) for start, length, name in last]


def main() -> None:
    config = workload.config()
    stepper = workload.stepper(config, workload.batches(config, "cuda"))
    for _ in range(50):
        stepper.step()
    timeline = launches(stepper)
    print(f"{len(timeline)} launches\n")
    for name, group in itertools.groupby(sorted(timeline, key=lambda row: row[2]), lambda row: row[2]):
        lengths = [length for _, length, _ in group]
        print(f"{len(lengths):4} x {sum(lengths):8.1f}  {name[:90]}")
    print(*(f"\n{start:8.1f} {length:6.1f}  {name[:90]}" for start, length, name in timeline), sep="")


if __name__ == "__main__":
    main()
