"""A whole `train --recipe dcgan-2015` command, by the clock, against the eager example's bare pace.

The command pays for its start-up, loading, scores, grids and checkpoints. The example pays for none of them:
it is timed just before and just after, on resident images.
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from bench import workload
from bench.speed.commands import command
from bench.speed.contender import Contender, Entry
from bench.speed.stock import Level
from ganforge.runs.folder import Run
from ganforge.runtime.plan import choose_device, hardware


def main(argv: list[str]) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--steps", type=int, default=15, help="of the example, on each side")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    options = parser.parse_args(argv)
    device = choose_device(options.device)
    config = workload.of_recipe("dcgan-2015", device.type)
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Contender(None, Entry(Level(), config), device.type, True)) as eager,
    ):
        eager.await_imports()
        eager.ask("start")
        paces, run = [eager.ask("time", options.steps)], Path(scratch, "run")
        flags = "--recipe", "dcgan-2015", "--minutes", options.minutes, "--device", device.type
        seconds, peak = command("train", options.data, "--out", run, *flags)
        paces.append(eager.ask("time", options.steps))
        steps = Run(run).load("last", None)[0].step
    found = steps * statistics.mean(paces) / seconds
    print(hardware(device))
    print(f"eager: {' and '.join(f'{config.batch / pace:.1f}' for pace in paces)} images/s")
    print(f"ganforge: {steps * config.batch / seconds:.1f} images/s over {seconds:.0f} s, in {peak:.0f} MB")
    print(f"{found:.2f}x eager")
    return found
