"""Races ganforge against stock PyTorch on `dcgan-2015`.

`--data ...` benchmarks loading instead, `--quality DATA` the time to good pictures, and `--onnx` sampling.

Each contender has its own process. After a parity check they take turns, so drift hits all alike.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from dataclasses import asdict, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import ceiling, workload
from bench.contender import Contender
from bench.stock import Level
from ganforge.config import Config
from ganforge.kernels.dialect import INSTALLED
from ganforge.runtime.plan import DTYPES, choose_device, hardware, native_precision

OTHERS = {"--data": "loading", "--quality": "quality", "--onnx": "inference"}
TURN_SECONDS = 0.25
PARITY = {"losses": 0.02, "d": 0.25, "g": 0.4}  # relative; bf16 rounding flips some ReLUs in the gradients
EAGER, OURS = "eager fp32", "ganforge"
COLD = ("+ compile", OURS)  # these fill the compile caches that all later rows find warm


def line_up(config: Config, cuda: bool, mode: str) -> dict[str, tuple[Level | None, Config]]:
    levels = {EAGER: Level(), "+ AMP, channels-last, fused Adam": Level(True), "+ compile": Level(True, mode)}
    changes: dict[str, dict[str, Any]] = {OURS: {}}
    if cuda:
        levels |= {
            "+ CUDA graph": Level(True, mode, True),
            "+ CUDA graph, no compile": Level(True, None, True),
        }
        changes |= {
            "  Triton forced": {"kernels": "triton"},
            "  compile off": {"compile": False},
            "  graph off": {"graph": False},
            "  Triton off": {"kernels": "torch"},
        }
    rows: dict[str, tuple[Level | None, Config]] = {name: (level, config) for name, level in levels.items()}
    return rows | {name: (None, replace(config, **each)) for name, each in changes.items()}


def begin(warm: Contender, cold: Contender | None, truth: dict[str, np.ndarray] | None) -> dict[str, Any]:
    """Starts a contender, and compares its first step with the eager one."""
    row: dict[str, Any] = {"cold_seconds": None, "times": []}
    if cold:
        row["cold_seconds"] = cold.ask("start")["warm_seconds"]
        cold.close()
    row |= warm.ask("start")
    pairs = {key: (found, (truth or row["first"])[key]) for key, found in row["first"].items()}
    row["parity"] = {key: float(np.linalg.norm(a - b) / np.linalg.norm(b)) for key, (a, b) in pairs.items()}
    if not all(difference <= PARITY[key] for key, difference in row["parity"].items()):
        raise ArithmeticError(f"its first step differs from the eager one: {row['parity']}")
    return row | {"guess": warm.ask("time", 2)}


def measure(
    entries: dict[str, tuple[Level | None, Config]], device: str, rounds: int
) -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def enter(name: str) -> Contender:
            level, config = entries[name]
            contender = Contender(f"{scratch}/{'stock' if level else 'ours'}", level, config, device)
            return stack.enter_context(contextlib.closing(contender))

        cold = {name: enter(name) for name in COLD if name in entries}
        warm = {name: enter(name) for name in entries}
        for contender in (*cold.values(), *warm.values()):
            contender.await_imports()
        for name, contender in warm.items():
            try:
                row = begin(contender, cold.get(name), rows[EAGER]["first"] if rows else None)
            except (EOFError, ArithmeticError) as fault:  # a process that dies has printed its traceback
                print(f"{name.strip()} is left out: {fault!r}", file=sys.stderr)
                if name in (EAGER, OURS):
                    raise
                continue
            rows[name] = row | {"stock": entries[name][0] is not None}
            if name.startswith(" "):  # a variant finds the caches part full
                rows[name]["warm_seconds"] = None
            print(f"{name.strip()}: ready, near {row['guess'] * 1000:.3g} ms a step", file=sys.stderr)
        for _ in range(rounds):
            for name, row in rows.items():
                row["times"].append(warm[name].ask("time", max(2, round(TURN_SECONDS / row["guess"]))))
        for name, row in rows.items():
            row["peak_bytes"] = warm[name].ask("peak_bytes")
            del row["first"], row["guess"]
    return rows


def summarise(rows: dict[str, dict[str, Any]], batch: int, floor_seconds: float) -> None:
    """Adds the figures. A ratio is the median of the rounds' own ratios."""

    def over(rival: dict[str, Any]) -> float:
        return statistics.median(theirs / ours for theirs, ours in zip(rival["times"], times, strict=True))

    for row in rows.values():
        seconds = statistics.median(times := row["times"])
        row["ms"], row["images_per_second"] = seconds * 1000, batch / seconds
        row["share_of_peak"], row["spread"] = floor_seconds / seconds, (max(times) - min(times)) / seconds / 2
        row["over_eager"] = over(rows[EAGER])
        row["over_best_stock"] = min(over(rival) for rival in rows.values() if rival["stock"])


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
