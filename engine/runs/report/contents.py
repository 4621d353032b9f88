"""What the report of each kind of model shows: its charts, the headings of its grid, and its settings."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import NamedTuple

from ganforge.config import rules
from ganforge.config.data import DataSettings
from ganforge.config.settings import BUDGET, LOADING, NETWORKS, PLAN, SAVING, SHOWING, Config
from ganforge.runs.checkpoint import Header


class Line(NamedTuple):
    name: str
    keys: tuple[str, ...]  # of a row of the log
    value: Callable[..., float] = float  # of what the row holds under them


class Chart(NamedTuple):
    title: str
    note: str
    lines: Sequence[Line]
    from_zero: bool = True


class Contents(NamedTuple):
    about: str  # the grid
    charts: Sequence[Chart]
    private: bool = True  # the grid shows training images
    columns: Sequence[str] = ()  # their headings, which repeat across the grid
    rows: Sequence[str] = ()
    tiles: Sequence[str] = ()  # likewise, through all of it


QUALITY = Chart(
    "Quality", "Distance from the data: lower is better. Variety: 1 is the data's, and near 0 is collapse.",
    [Line("distance", ("distance",)), Line("variety", ("variety",))],
)  # fmt: skip
ADVERSARIAL = (
    Chart(
        "Losses", "They balance each other, so neither need fall.",
        [Line("G", ("loss_g",)), Line("D", ("loss_d",))],
    ),
    Chart(
        "Scores", "G: how real D finds its images. D: how often it is right. 0.5 is a balance.",
        [Line("G", ("d_fake",)), Line("D", ("d_real", "d_fake"), lambda real, fake: (real + 1 - fake) / 2)],
    ),
)  # fmt: skip
SPEED = Chart("Speed", "While stepping.", [Line("images/s", ("images_per_second",))])


def _generator(header: Header) -> Contents:
    return Contents(
        "The first images of seed 0.", [QUALITY, *ADVERSARIAL, SPEED], False, tiles=header.classes
    )


def _translator(header: Header) -> Contents:
    unchanged = "grey input" if header.config.reads == "colours" else "input"
    lines = [Line("model", ("psnr",)), Line(unchanged, ("input_psnr",))]
    psnr = Chart("PSNR", "Against held-out targets, in dB: higher is better.", lines, from_zero=False)
    about = "Pairs that are held out of training."
    return Contents(about, [psnr, QUALITY, *ADVERSARIAL, SPEED], columns=("Input", "Real", "Output"))


def _classifier(header: Header) -> Contents:
    def percent(title: str, note: str, key: str) -> Chart:
        return Chart(title, note, [Line("percent", (key,), lambda share: 100 * share)])

    warning = "It trains on these, so new images will do worse: `ganforge eval` gives the error on those."
    charts = [
        percent("Error on the labelled training images", warning, "distance"),
        percent("Classes in use", "Of all classes, among its guesses. Near 0 is collapse.", "variety"),
        *(
            ADVERSARIAL
            if header.config.adversarial_weight
            else [Chart("Loss", "", [Line("loss", ("loss_d",))])]
        ),
        SPEED,
    ]
    about = "Each row has one labelled image of a class, then others that the model puts in it."
    return Contents(about, charts, rows=header.classes)


def _painter(header: Header) -> Contents:
    about = "Real defects, each with three that were painted in its place."
    return Contents(about, [QUALITY, *ADVERSARIAL, SPEED], columns=("Real", *["New"] * 3))


def contents(header: Header) -> Contents:
    kinds = {
        "generator": _generator,
        "translator": _translator,
        "classifier": _classifier,
        "painter": _painter,
    }
    return kinds[header.config.task_spec.model](header)


def settings(config: Config) -> dict[str, dict[str, object]]:
    """Returns, by group, the settings that this run reads, less those that are off."""
    unused = rules.unused(config)
    groups = {
        "Plan, loading and saving": (*PLAN, *LOADING, *SAVING, *SHOWING),
        "Data": [field.name for field in fields(DataSettings)],
        "Networks": NETWORKS,
    }
    found: dict[str, dict[str, object]] = {name: {} for name in ("Data", "Networks", "Training", *groups)}
    for key, value in vars(config).items():
        off = value in (None, (), "", "none", 0) and key not in ("seed", "beta1", "background", *PLAN[:-1])
        if key not in unused and (not off or (key in BUDGET and value == 0)):
            found[next((name for name, keys in groups.items() if key in keys), "Training")][key] = value
    return found
