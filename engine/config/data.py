"""The data keys of a run's configuration. Imports nothing heavy, so that `--help` stays quick."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from ganforge.base.errors import UserError
from ganforge.config.parsing import check_ranges, one_of, within
from ganforge.config.tasks import TASKS, TaskSpec

Say = Callable[[str], None]  # shows the user one line of plain text

MAX_SIDE = 4096
FITTING = ("fit", "resample", "background")  # with size and channels, how a model's pictures were made


def _is_encoding(name: str) -> bool:
    try:
        return b"a.png".decode(name) == "a.png"
    except (LookupError, ValueError):
        return False


@dataclass(frozen=True)
class DataSettings:
    # What is learned from them
    task: str = one_of("generate", TASKS.keys)
    unlabeled: str = ""  # a classifier's further images, whose folders mean nothing
    # Input and target: the halves of one image, or a photo and its mask
    pairs: Literal["auto", "left-right", "right-left", "photo-mask", "mask-photo"] = "auto"
    input_half: Literal["none", "left", "right"] = "none"  # of side-by-side pairs; the data decides it
    validation: float = within(0.08, 0, 0.5, above=True)  # share of the pairs that choose the best model

    # What a picture looks like
    size: tuple[int, int] | Literal["auto"] = within("auto", 1, MAX_SIDE)  # width, height
    auto_side: int = within(64, 8, MAX_SIDE)  # the most that size = "auto" takes
    channels: int | Literal["auto"] = "auto"  # 1 grey, 3 colour, 4 with alpha; auto is 1 or 3
    input_channels: int | Literal["auto"] = "auto"  # the same, of a paired task's inputs
    # patch: random windows at native resolution; ink: a written character, cropped to its strokes
    fit: Literal["crop", "pad", "stretch", "patch", "ink"] = "crop"
    resample: Literal["smooth", "nearest", "soft"] = "smooth"  # nearest keeps pixel art crisp; soft blurs
    background: int = within(255, 0, 255)  # grey level of padding, and behind transparency
    white_level: float | Literal["auto"] = within("auto", 0, above=True)  # of 16-bit and float images

    # How files and folders are read
    layout: Literal["auto", "classes", "inner-classes", "legacy"] = "auto"
    labels_file: str = ""  # a CSV file of images and their classes
    class_names: str = ""  # a CSV file of classes and their names
    zip_encoding: str = ""  # of the names in a zip that does not use UTF-8, such as gbk

    # Which pictures
    classes: tuple[str, ...] = ()  # none named: all
    include: tuple[str, ...] = ()  # glob patterns on the path inside the data
    exclude: tuple[str, ...] = ()
    split: Literal["train", "val", "test", "all"] = "train"
    holdout: float = within(0.0, 0, 1, below=True)  # share of unsplit data that becomes the test split

    # How they are loaded
    loader: Literal["auto", "resident", "cache", "dali"] = "auto"
    memory_gb: float | Literal["auto"] = within("auto", 0, above=True)  # auto is half of what is free
    cache_dir: str = ""  # empty: $GANFORGE_CACHE, or else ganforge under the user's cache folder
    cache_gb: float = within(50.0, 0, above=True)
    workers: int = within(0, 0, 1024)  # decoding processes; 0: as many as the process may use

    @property
    def task_spec(self) -> TaskSpec:
        return TASKS[self.task]

    @property
    def reads(self) -> str:
        return self.task_spec.reads

    @property
    def paired(self) -> bool:
        """Whether the task makes an image of an image."""
        return self.reads in ("colours", "pairs")

    @property
    def patterns(self) -> dict[str, tuple[str, ...]]:
        return {key: getattr(self, key) for key in ("include", "exclude") if getattr(self, key)}

    def unchosen(self) -> Self:
        """Returns the settings that take all of another folder's images, and none of its classes."""
        every = replace(self, classes=(), include=(), exclude=(), split="all", holdout=0.0)
        return replace(every, labels_file="", class_names="")

    def __post_init__(self) -> None:
        check_ranges(self)
        rules = {
            "channels": (self.channels in ("auto", 1, 3, 4), "1, 3, 4 or auto"),
            "input_channels": (self.input_channels in ("auto", 1, 3, 4), "1, 3, 4 or auto"),
            "fit": (not self.paired or self.fit != "ink", "crop, pad, stretch or patch for pairs"),
            "zip_encoding": (_is_encoding(self.zip_encoding or "utf-8"), "an encoding, such as gbk"),
        }
        if self.reads == "colours":
            rules["channels"] = self.channels in ("auto", 3), "3 to colourise"
        if self.reads == "labelled":
            rules["fit"] = self.fit != "patch", "crop, pad, stretch or ink to classify"
        if self.reads == "defects":
            rules["channels"] = self.channels in ("auto", 1, 3), "1, 3 or auto to paint"
            rules["fit"] = self.fit == "crop", "crop to paint, which keeps the photos' own resolution"
        if self.pairs in ("photo-mask", "mask-photo"):
            finds_masks = self.reads == "pairs" and self.layout in ("auto", "inner-classes")
            rules["pairs"] = finds_masks, "auto, left-right or right-left, but for translate with layout=auto"
        for key, (valid, rule) in rules.items():
            if not valid:
                raise UserError(f"{key} must be {rule}, not {getattr(self, key)!r}.")
