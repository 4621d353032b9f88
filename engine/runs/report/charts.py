"""Line charts as inline SVG. A plotting library would take longer to import than a refresh may last."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 440, 200, 52, 24, 8, 22
POINTS = 200  # a longer series is averaged down to this many
DOTTED = 24  # a series of up to so many points shows each
LOG_RATIO = 30

Series = Sequence[tuple[float, float]]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, evenly spaced, that enclose the range."""
    span = max(high - low, abs(high) * 1e-3) or 1
    unit = 10.0 ** math.floor(math.log10(span / 4))
    gap = next(unit * times for times in (1, 2, 5, 10) if unit * times >= span / 5)
    return [gap * n for n in range(math.floor(low / gap), math.ceil((low + span) / gap) + 1)]


def _short(value: float, digits: int = 4) -> str:
    size, suffix = next(((s, x) for s, x in ((1e6, "M"), (1e3, "k")) if s <= abs(value) < 1e9), (1, ""))
    return f"{value / size:.{digits}g}{suffix}"


def _averaged(rows: Series) -> np.ndarray:
    edges = np.linspace(0, len(rows), min(len(rows), POINTS) + 1).round().astype(int)
    return np.add.reduceat(np.array(rows, float), edges[:-1]) / np.diff(edges)[:, None]


def chart(title: str, note: str, series: Mapping[str, Series], best: int, from_zero: bool = True) -> str:
    """Returns values against steps, with a dashed line at the step `best`, or "" if there are none.

    Each line's latest value stands in the legend. Values that span decades get a logarithmic axis.
    """
    lines = {name: _averaged(rows) for name, rows in series.items() if rows}
    if not lines:
        return ""
    steps, values = np.concatenate(list(lines.values())).T
    log = 0 < LOG_RATIO * values.min() < values.max()
    scale = (lambda y: np.log10(np.maximum(y, 1e-6))) if log else (lambda y: y)
    xs = _ticks(0, max(steps.max(), best, 5))
    ys = _ticks(min(values.min(), 0) if from_zero else values.min(), values.max())
    if log:
        low = math.floor(scale(values.min()))
        ys = [10.0**n for n in range(low, max(math.ceil(scale(values.max())), low + 1) + 1)]

    def across(steps: Any) -> Any:
        """As `down`, of one number or of a whole line's."""
        return np.interp(steps, (xs[0], xs[-1]), (LEFT, WIDTH - RIGHT)).round().astype(int).tolist()

    def down(values: Any) -> Any:
        return (
            np.interp(scale(values), (scale(ys[0]), scale(ys[-1])), (HEIGHT - BOTTOM, TOP)).round(1).tolist()
        )

    parts = [f'<path class="grid" d="M{LEFT} {down(y)}H{WIDTH - RIGHT}"/>' for y in ys]
    parts += [f'<text x="{LEFT - 6}" y="{down(y) + 4}" text-anchor="end">{_short(y)}</text>' for y in ys]
    parts += [f'<text x="{across(x)}" y="{HEIGHT - 6}" text-anchor="middle">{_short(x)}</text>' for x in xs]
    parts += [f'<path class="best" d="M{across(best)} {TOP}V{HEIGHT - BOTTOM}"/>']
    for number, points in enumerate(lines.values()):
        places = [f"{x},{y}" for x, y in zip(across(points[:, 0]), down(points[:, 1]), strict=True)]
        parts.append(f'<path class="line s{number}" d="M{" ".join(places)}"/>')
        if len(places) <= DOTTED:
            parts.append(f'<path class="points s{number}" d="{"".join(f"M{each}h0" for each in places)}"/>')
    keys = "".join(
        f' <span class="s{n}">&#9632; {escape(name)} {_short(series[name][-1][1], 3)}</span>'
        for n, name in enumerate(lines)
    )
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{keys}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
        f"<small>{escape(note)}</small></figure>"
    )
