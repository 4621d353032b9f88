"""Races every recipe's step against the same networks in stock PyTorch, and then times the commands."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from bench import workload
from bench.speed import commands
from bench.speed.contender import Entry
from bench.speed.racing import OURS, Entries, measure, ratio, stock_levels
from ganforge.config import recipe
from ganforge.config.settings import Config
from ganforge.runtime.plan import choose_device, hardware, native_precision

# Sizes and batches that no recipe was tuned to.
UNTUNED: dict[str, tuple[str, dict[str, Any]]] = {
    "dcgan-2015, odd": ("dcgan-2015", {"size": 48, "channels": 1, "batch": 96}),
    "dcgan, odd": ("dcgan", {"size": 48, "batch": 24}),
    "dcgan, wide": ("dcgan", {"size": "311x171", "batch": 24}),
    "translate, wide": ("translate", {"size": "311x171", "batch": 4}),
    "semi, digits": ("semi", {"size": 28, "channels": 1}),
}
# The published recipes' batches would take a small CPU many seconds a step.
ON_A_CPU = {"colorize-lsgan": 2, "dcgan-3x3": 16, "dcgan-5x5": 48, "resnet-wgan": 2}


def cases(kind: str) -> dict[str, Config]:
    """Each in its steady state, so with any critic already at work."""
    found = {}
    for name, (base, changes) in ({name: (name, {}) for name in recipe.built_in()} | UNTUNED).items():
        batch = {"batch": ON_A_CPU[name]} if kind == "cpu" and name in ON_A_CPU else {}
        found[name] = workload.of_recipe(base, kind, critic_after_images=0, **changes | batch)
    return found


def main(argv: list[str]) -> dict[str, dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument(
        "--cases", nargs="*", choices=cases("cpu"), default=list(cases("cpu")), metavar="NAME"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="in every case")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--skip", nargs="+", default=[], help="stock rows with this in their name, or `commands`"
    )
    parser.add_argument("--out", type=Path, default=Path("reports/all.json"))
    options = parser.parse_args(argv)
    device, report = choose_device(options.device), dict[str, dict[str, Any]]()
    levels = stock_levels(device.type == "cuda")
    levels = {n: each for n, each in levels.items() if each.tuned and not any(t in n for t in options.skip)}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{hardware(device)}; {native_precision(device)}\n")
    print(f"| Case | Size | Batch | Images/s | {' | '.join(f'Against {n}' for n in levels)} |")
    print("|---" * (4 + len(levels)) + "|")
    for name in options.cases:
        config = cases(device.type)[name].updated(dict(pair.split("=", 1) for pair in options.set))
        entries: Entries = {n: Entry(level, config) for n, level in (levels | {OURS: None}).items()}
        try:
            *_, rows = measure(entries, device.type, options.rounds, by_hand=False)
        except (EOFError, ArithmeticError):  # it has said why
            continue
        ratios = {n: ratio(rows[n], rows[OURS]) if n in rows else math.nan for n in levels}
        report[name] = {
            "ratios": ratios,
            "rows": {n: {"times": r["times"], "parity": r["parity"]} for n, r in rows.items()},
        }
        options.out.write_text(json.dumps(report, indent=1))
        shape = "x".join(map(str, (*config.size, config.channels)))
        cells = [name, shape, config.batch, f"{config.batch / rows[OURS]['seconds']:,.4g}"]
        print(f"| {' | '.join(map(str, cells + [f'{each:.2f}' for each in ratios.values()]))} |", flush=True)
    if "commands" not in options.skip:
        commands.main(["--device", device.type])
    if failed := [name for name in options.cases if len(report.get(name, {}).get("rows", ())) <= len(levels)]:
        raise SystemExit(f"a row is missing from: {'; '.join(failed)}")
    return report
