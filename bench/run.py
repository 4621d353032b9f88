"""Races ganforge against stock PyTorch on `dcgan-2015`.

`--all` races every recipe instead and times the commands, `--whole DATA` times one whole `train`,
`--data ...` loading, `--quality DATA` the time to good pictures, and `--onnx` sampling.
"""

import argparse
import json
import math
import sys
from collections.abc import Collection
from dataclasses import asdict, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import workload
from bench.speed import ceiling
from bench.speed.contender import Entry
from bench.speed.racing import EAGER, MAX_AUTOTUNE, OURS, Entries, Row, measure, ratio, stock_levels
from ganforge.config.settings import Config
from ganforge.kernels.dialect import INSTALLED
from ganforge.kernels.launch import Schedule
from ganforge.runtime.plan import DTYPES, Plan, choose_device, hardware, kernels_obstacle, native_precision

OTHERS = {
    "--all": "speed.recipes",
    "--whole": "speed.whole",
    "--data": "speed.loading",
    "--quality": "quality.time_to_quality",
    "--onnx": "speed.inference",
}
LEGEND = """
images/s, ms: training speed and one step's time, as medians of the rounds. spread: half of their range.
peak MB: the most memory in use. parity: the largest error of the first step, against the first row's.
x eager, x stock: speed against the first row, and against the fastest stock row (only if all of those ran).
of peak: the convolutions' FLOPs against the machine's measured rate.
cold, warm: seconds to the first step, with empty and with filled caches."""


def variants(config: Config, fused: bool) -> Entries:
    """Returns ganforge on a GPU with one thing changed, and last with every candidate for more speed."""
    ours, compiled = Entry(None, config), replace(config, compile=True)
    if not fused:
        return {"  compiled": Entry(None, compiled), "  graph off": Entry(None, replace(config, graph=False))}
    return {
        "  every tile raced": ours._replace(race_seconds=math.inf),
        **{
            f"  {key.replace('_', ' ')}": ours._replace(schedule=Schedule(**{key: True}))
            for key in Schedule._fields
        },
        "  Triton off": Entry(None, replace(config, kernels="torch")),
        "  graph off": Entry(None, replace(config, graph=False)),
        "  compiled": Entry(None, compiled),
        "  compiled, every candidate": Entry(None, compiled, Schedule(True, True, True), math.inf),
    }


def summarise(rows: dict[str, Row], stock: Collection[str], batch: int, floor_seconds: float) -> None:
    """Adds each row's figures. Nothing is compared with the best of `stock` unless all of those ran."""
    whole = rows.keys() >= set(stock)
    for row in rows.values():
        seconds, times = row["seconds"], row["times"]
        row["ms"], row["images_per_second"] = seconds * 1000, batch / seconds
        row["share_of_peak"], row["spread"] = floor_seconds / seconds, (max(times) - min(times)) / seconds / 2
        row["over_eager"] = ratio(rows[EAGER], row)
        row["over_best_stock"] = min(ratio(rows[name], row) for name in stock) if whole else None


def show(rows: dict[str, Row]) -> None:
    columns = {
        "images/s": ("images_per_second", ",.0f"),
        "ms": ("ms", ".3f"),
        "spread": ("spread", ".1%"),
        "x eager": ("over_eager", ".2f"),
        "x stock": ("over_best_stock", ".2f"),
        "of peak": ("share_of_peak", ".0%"),
        "cold s": ("cold_seconds", ".1f"),
        "warm s": ("warm_seconds", ".1f"),
    }
    print(f"{'':36}{''.join(f'{title:>9}' for title in (*columns, 'peak MB', 'parity'))}")
    for name, row in rows.items():
        cells = ["-" if row[key] is None else format(row[key], style) for key, style in columns.values()]
        cells += [f"{row['peak_bytes'] / 1e6:,.0f}", f"{max(row['parity'].values()):.1%}"]
        print(f"{name:36}{''.join(f'{cell:>9}' for cell in cells)}")
    print(LEGEND)


def show_plan(plan: Plan) -> None:
    print("ganforge ran:", *plan.describe()[1:], sep="\n  ")
    if plan.verdicts:
        print(f"\n{'pass, with its tail':76}{'Triton us':>10}{'cuDNN us':>10}  winner")
    for name, verdict in plan.verdicts.items():
        triton_us = verdict.triton_us or math.nan
        print(f"{name:76}{triton_us:10.1f}{verdict.cudnn_us:10.1f}  {verdict.tile or 'cuDNN'}")


def main(argv: list[str]) -> None:
    if argv and argv[0] in OTHERS:
        import_module(f"bench.{OTHERS[argv[0]]}").main(argv[1:])
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=64, help="4 to 7 times a power of two")
    parser.add_argument("--channels", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7)
    modes = ["default", MAX_AUTOTUNE]
    parser.add_argument("--stock-mode", default=modes[0], choices=modes, help="of the baseline's compiler")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="TEXT", help="leave out rows with this in their name"
    )
    parser.add_argument("--variants", action="store_true", help="on a GPU, race ganforge's own forms instead")
    parser.add_argument("--no-cold", action="store_true", help="use the usual caches, and time no cold start")
    parser.add_argument("--out", type=Path, default=Path("reports/bench.json"))
    options = parser.parse_args(argv)
    device = choose_device(options.device)
    precision = native_precision(device)
    config = workload.config(
        batch=options.batch, size=(options.size, options.size), channels=options.channels
    )
    levels = stock_levels(device.type == "cuda", options.stock_mode)
    rivals = {name: Entry(level, config) for name, level in levels.items()}
    entries = {EAGER: rivals.pop(EAGER), OURS: Entry(None, config)}
    if options.variants:
        rivals = variants(config, not kernels_obstacle(device, precision))
    entries |= {
        name: entry for name, entry in rivals.items() if not any(text in name for text in options.skip)
    }

    flops, peak = ceiling.step_flops(config), ceiling.peak_flops(device, DTYPES[precision])
    versions = {name: version(name) for name in ["ganforge", "torch", *["triton"] * INSTALLED]}
    report = {"hardware": hardware(device), "versions": versions, "precision": precision, "step_flops": flops}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for rows in measure(entries, device.type, options.rounds, cold=not options.no_cold):
        peak = max(peak, ceiling.peak_flops(device, DTYPES[precision]))  # again, in case the machine was busy
        summarise(rows, levels, config.batch, flops / peak)
        report |= {"peak_flops": peak, "arguments": argv, "rows": rows}
        options.out.write_text(json.dumps(report, indent=1, default=asdict))
    show_plan(rows[OURS]["plan"])
    print(f"\ndcgan-2015, {options.size} px, batch {config.batch}: {flops / 1e9:.0f} GFLOP a step")
    print(f"{hardware(device)}; {precision} peak {peak / 1e12:.3g} TFLOP/s\n")
    show(rows)
    if len(rows) < len(entries):
        sys.exit(f"left out: {', '.join(entries.keys() - rows.keys())}")


if __name__ == "__main__":
    main(sys.argv[1:])
