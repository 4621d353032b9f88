"""Races ganforge against stock PyTorch on `dcgan-2015`.

`--all` races every recipe instead and times the commands, `--whole DATA` times one whole `train`,
`--data ...` loading, `--quality DATA` the time to good pictures, and `--onnx` sampling.
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import ceiling, workload
from bench.racing import EAGER, OURS, Entries, measure, ratio, stock_levels
from ganforge.config import Config
from ganforge.kernels.dialect import INSTALLED
from ganforge.runtime.plan import DTYPES, choose_device, hardware, native_precision

OTHERS = {
    "--all": "recipes",
    "--whole": "whole",
    "--data": "loading",
    "--quality": "quality",
    "--onnx": "inference",
}


def line_up(config: Config, cuda: bool, mode: str) -> Entries:
    changes: dict[str, dict[str, Any]] = {OURS: {}}
    if cuda:
        changes |= {
            "  Triton forced": {"kernels": "triton"},
            "  compile off": {"compile": False},
            "  graph off": {"graph": False},
            "  Triton off": {"kernels": "torch"},
        }
    rows: Entries = {name: (level, config) for name, level in stock_levels(cuda, mode).items()}
    return rows | {name: (None, replace(config, **each)) for name, each in changes.items()}


def summarise(rows: dict[str, dict[str, Any]], batch: int, floor_seconds: float) -> None:
    for row in rows.values():
        seconds, times = row["seconds"], row["times"]
        row["ms"], row["images_per_second"] = seconds * 1000, batch / seconds
        row["share_of_peak"], row["spread"] = floor_seconds / seconds, (max(times) - min(times)) / seconds / 2
        row["over_eager"] = ratio(rows[EAGER], row)
        row["over_best_stock"] = min(ratio(rival, row) for rival in rows.values() if rival["stock"])


def show(rows: dict[str, dict[str, Any]]) -> None:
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
    print(f"{'':34}{''.join(f'{title:>9}' for title in (*columns, 'peak MB', 'parity'))}")
    for name, row in rows.items():
        cells = ["-" if row[key] is None else format(row[key], style) for key, style in columns.values()]
        cells += [f"{row['peak_bytes'] / 1e6:,.0f}", f"{max(row['parity'].values()):.1%}"]
        print(f"{name:34}{''.join(f'{cell:>9}' for cell in cells)}")
    plan = rows[OURS]["plan"]
    print("\nganforge ran:", *plan.describe()[1:], sep="\n  ")
    if plan.verdicts:
        print(f"\n{'pass, with its tail':76}{'Triton us':>10}{'cuDNN us':>10}  winner")
    for name, verdict in plan.verdicts.items():
        print(
            f"{name:76}{verdict.triton_us or np.nan:10.1f}{verdict.cudnn_us:10.1f}  {verdict.tile or 'cuDNN'}"
        )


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
    modes = ["default", "max-autotune-no-cudagraphs"]
    parser.add_argument("--stock-mode", default=modes[0], choices=modes, help="of the baseline's compiler")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="TEXT", help="leave out rows with this in their name"
    )
    parser.add_argument("--out", type=Path, default=Path("reports/bench.json"))
    options = parser.parse_args(argv)
    device = choose_device(options.device)
    precision = native_precision(device)
    config = workload.config(
        batch=options.batch, size=(options.size, options.size), channels=options.channels
    )
    entries = line_up(config, device.type == "cuda", options.stock_mode)
    entries = {
        n: e for n, e in entries.items() if n in (EAGER, OURS) or not any(text in n for text in options.skip)
    }

    peak = ceiling.peak_flops(device, DTYPES[precision])  # and again after, in case the machine was busy
    rows = measure(entries, device.type, options.rounds)
    flops, peak = ceiling.step_flops(config), max(peak, ceiling.peak_flops(device, DTYPES[precision]))
    summarise(rows, config.batch, flops / peak)
    versions = {name: version(name) for name in ["ganforge", "torch", *["triton"] * INSTALLED]}
    print(f"dcgan-2015, {options.size} px, batch {config.batch}: {flops / 1e9:.0f} GFLOP a step")
    print(f"{hardware(device)}; {precision} peak {peak / 1e12:.3g} TFLOP/s\n")
    show(rows)
    report = {"hardware": hardware(device), "versions": versions, "precision": precision, "step_flops": flops}
    report |= {"peak_flops": peak, "arguments": argv, "rows": rows}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(report, indent=1, default=asdict))
    if len(rows) < len(entries):
        sys.exit(f"left out: {', '.join(entries.keys() - rows.keys())}")


if __name__ == "__main__":
    main(sys.argv[1:])
