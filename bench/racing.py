"""Contenders each have a process. After a parity check they take turns, so that drift hits all alike."""

import contextlib
import statistics
import sys
import tempfile
from typing import Any

import numpy as np

from bench.contender import Contender
from bench.stock import Level
from ganforge.config import Config
from ganforge.runtime.checks import GRADIENT_TOLERANCE, TOLERANCE

TURN_SECONDS = 0.25
PARITY = {"losses": 0.02, "d": 0.25, "g": 0.4}  # relative; bf16 rounding flips some ReLUs in the gradients
ROUNDED_PARITY = {"losses": TOLERANCE, "d": GRADIENT_TOLERANCE}  # where the first row is in 16 bits too
EAGER, OURS = "eager fp32", "ganforge"
COLD = ("+ compile", OURS)  # these fill the compile caches that all later rows find warm
Entries = dict[str, tuple[Level | None, Config]]
Row = dict[str, Any]


def stock_levels(cuda: bool, mode: str) -> dict[str, Level]:
    levels = {EAGER: Level(), "+ AMP, channels-last, fused Adam": Level(True), "+ compile": Level(True, mode)}
    graphs = {"+ CUDA graph": Level(True, mode, True), "+ CUDA graph, no compile": Level(True, None, True)}
    return levels | graphs if cuda else levels


def begin(
    warm: Contender, cold: Contender | None, truth: dict[str, np.ndarray] | None, limits: dict[str, float]
) -> Row:
    """Starts a contender, and compares its first step with the first row's."""
    row: Row = {"cold_seconds": None, "times": []}
    if cold:
        row["cold_seconds"] = cold.ask("start")["warm_seconds"]
        cold.close()
    row |= warm.ask("start")
    pairs = {key: (found, (truth or row["first"])[key]) for key, found in row["first"].items()}
    row["parity"] = {
        k: float(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)) for k, (a, b) in pairs.items()
    }
    if not all(difference <= limits[key] for key, difference in row["parity"].items()):
        raise ArithmeticError(f"its first step differs from the first row's: {row['parity']}")
    return row | {"guess": warm.ask("warm_up")}


def measure(entries: Entries, device: str, rounds: int, by_hand: bool = True) -> dict[str, Row]:
    """`by_hand`: the stock rows are those of `stock.py`, and start-up is timed with empty caches too."""
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def enter(name: str) -> Contender:
            level, config = entries[name]
            cache = f"{scratch}/{'stock' if level else 'ours'}" if by_hand else None
            return stack.enter_context(contextlib.closing(Contender(cache, level, config, device, by_hand)))

        cold = {name: enter(name) for name in COLD if name in entries and by_hand}
        warm = {name: enter(name) for name in entries}
        for contender in (*cold.values(), *warm.values()):
            contender.await_imports()
        for name, contender in warm.items():
            try:
                truth = next(iter(rows.values()))["first"] if rows else None
                row = begin(contender, cold.get(name), truth, PARITY if by_hand else ROUNDED_PARITY)
            except (EOFError, ArithmeticError) as fault:  # a process that dies has printed its traceback
                print(f"{name.strip()} is left out: {fault!r}", file=sys.stderr)
                if name == OURS or not rows:
                    raise
                continue
            rows[name] = row | {"stock": entries[name][0] is not None}
            if name.startswith(" "):  # a variant finds the caches part full
                rows[name]["warm_seconds"] = None
            print(f"{name.strip()}: ready, near {row['guess'] * 1000:.3g} ms a step", file=sys.stderr)
        for _ in range(rounds):
            for name, row in rows.items():
                row["times"].append(warm[name].ask("time", max(1, round(TURN_SECONDS / row["guess"]))))
        for name, row in rows.items():
            row["peak_bytes"], row["seconds"] = warm[name].ask("peak_bytes"), statistics.median(row["times"])
            del row["first"], row["guess"]
    return rows


def ratio(slower: Row, faster: Row) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(slower["times"], faster["times"], strict=True))
