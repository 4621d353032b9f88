"""Contenders each have a process. After a parity check they take turns, so that drift hits all alike."""

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench.speed.contender import Contender, Entry
from bench.speed.stock import Level
from ganforge.training.checks import GRADIENT_TOLERANCE, TOLERANCE

TURN_SECONDS = {"cpu": 0.25, "cuda": 0.04}
PARITY = {"losses": 0.02, "d": 0.25, "g": 0.4}  # relative; bf16 rounding flips some ReLUs in the gradients
ROUNDED_PARITY = {"losses": TOLERANCE, "d": GRADIENT_TOLERANCE}  # where the first row is in 16 bits too
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"  # the whole step is captured, which Inductor's graphs are not
EAGER, OURS = "eager fp32", "ganforge"
COLD = ("+ compile", OURS)  # these fill the compile caches that all later rows find warm
Entries = dict[str, Entry]
Row = dict[str, Any]


def stock_levels(cuda: bool, mode: str = "default") -> dict[str, Level]:
    """Returns stock PyTorch's levels. The slowest to start come last."""
    levels = {EAGER: Level(), "+ AMP, channels-last, fused Adam": Level(True)}
    if not cuda:
        return levels | {"+ compile": Level(True, mode)}
    return levels | {
        "+ CUDA graph": Level(True, None, True),
        "+ compile": Level(True, mode),
        "+ compile, CUDA graph": Level(True, mode, True),
        "+ compile max-autotune, CUDA graph": Level(True, MAX_AUTOTUNE, True),
    }


def begin(
    warm: Contender, cold: Contender | None, truth: dict[str, np.ndarray] | None, limits: dict[str, float]
) -> Row:
    """Starts a contender, and compares its first step with the first row's."""
    row: Row = {"cold_seconds": None}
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


def measure(
    entries: Entries, device: str, rounds: int, by_hand: bool = True, cold: bool = False
) -> Iterator[dict[str, Row]]:
    """Yields the rows after each race. A GPU's are so short that one is run whenever a contender joins.

    `by_hand`: the stock rows are those of `stock.py`. `cold`: start-up is timed with empty caches too.
    """
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def enter(name: str) -> Contender:
            cache = f"{scratch}/{'stock' if entries[name].level else 'ours'}" if cold else None
            return stack.enter_context(contextlib.closing(Contender(cache, entries[name], device, by_hand)))

        fillers = {name: enter(name) for name in COLD if name in entries and cold}
        contenders = {name: enter(name) for name in entries}
        for contender in (*fillers.values(), *contenders.values()):
            contender.await_imports()
        truth, limits = None, PARITY if by_hand else ROUNDED_PARITY
        for number, (name, contender) in enumerate(contenders.items(), 1):
            try:
                rows[name] = row = begin(contender, fillers.get(name), truth, limits)
            except (EOFError, ArithmeticError) as fault:  # a process that dies has printed its traceback
                print(f"{name.strip()} is left out: {fault!r}", file=sys.stderr)
                if name == OURS or not rows:
                    raise
            else:
                first = row.pop("first")
                truth = truth or first
                print(f"{name.strip()}: ready, near {row['guess'] * 1000:.3g} ms a step", file=sys.stderr)
            if device == "cuda" or number == len(contenders):
                _race(rows, contenders, rounds, TURN_SECONDS[device])
                yield rows


def _race(rows: dict[str, Row], contenders: dict[str, Contender], rounds: int, turn_seconds: float) -> None:
    times: dict[str, list[float]] = {name: [] for name in rows}
    for _ in range(rounds):
        for name, row in rows.items():
            times[name].append(contenders[name].ask("time", max(1, round(turn_seconds / row["guess"]))))
    for name, row in rows.items():
        row["times"], row["seconds"] = times[name], statistics.median(times[name])
        row["peak_bytes"] = contenders[name].ask("peak_bytes")


def ratio(slower: Row, faster: Row) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(slower["times"], faster["times"], strict=True))
