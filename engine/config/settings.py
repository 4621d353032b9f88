"""A run's settings: frozen data, saved with the run."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self

from ganforge.base.errors import UserError
from ganforge.config.data import FITTING, MAX_SIDE, DataSettings
from ganforge.config.parsing import parse

BUDGET = ("steps", "epochs", "minutes")
PLAN = ("precision", "kernels", "compile", "graph", "deterministic", "threads")
SAVING = ("checkpoint_every_minutes", "checkpoint_every_steps", "keep_checkpoints", "tensorboard")
SHOWING = ("grid", "grid_every_steps")
FILES = ("unlabeled", "labels_file", "class_names")  # paths, which may move
LOADING = ("loader", "memory_gb", "cache_dir", "cache_gb", "workers", *FILES)
RESUMABLE = (*BUDGET, *PLAN, *SAVING, *SHOWING, *LOADING)  # how a run is trained, never what
NETWORKS = (
    "size", "channels", "input_channels", "network", "latent", "width", "doublings", "smooth", "d_norm",
    "conditional", "aid", "encoder",
)  # fmt: skip
MOST_PASSES = 256
PASS_PIXELS = 16 * 512 * 512  # the most in one pass, under accumulate = "auto"


def _within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Config(DataSettings):
    # Pictures. Users may leave size and channels "auto"; opening the data resolves both.
    size: tuple[int, int] = _within((64, 64), 4, MAX_SIDE)  # width, height
    channels: int = 3
    input_channels: int = 1
    flip: bool = False  # mirror real images at random
    # Each real image, or both halves of a pair alike, is moved, scaled and turned by up to so much.
    warp_shift: float = _within(0.0, 0, 0.5)  # of a side
    warp_zoom: float = _within(0.0, 0, 3)  # 1 is from half to double
    warp_degrees: float = _within(0.0, 0, 180)
    warp_shear: float = _within(0.0, 0, 1)  # slants it, and changes its proportions
    warp_share: float = _within(1.0, 0, 1)  # of the images; the others are only shifted, and so stay sharp

    # Networks
    network: Literal[
        "dcgan", "dcgan-3x3", "dcgan-5x5", "resnet", "unet", "lsgan", "semi", "semi-relu", "ss-dcgan", "own"
    ] = "dcgan"
    latent: int = _within(100, 1, 4096)
    width: int = _within(64, 1, 512)  # channels next to the image; doubled at each halving
    doublings: int = _within(3, 0, 6)  # of the width, at most
    smooth: bool = False  # G upsamples with filters that draw no checkerboard
    d_norm: Literal["batch", "spectral", "none"] = "batch"
    conditional: bool | Literal["auto"] = False  # learn the data's classes; auto: if it has any
    # A pretrained network: none, resnet18, or a folder that holds one
    encoder: str = "none"  # the first half of the U-Net or the classifier
    aid: str = "none"  # D also judges its features
    aid_after_images: int = _within(100_000, 0)
    aid_pull: float = _within(0.02, 0, 1)  # share of its gradient that reaches G: it is far steeper than D's

    # Loss
    loss: Literal["non-saturating", "hinge", "least-squares", "wasserstein", "relativistic"] = (
        "non-saturating"
    )
    penalty: Literal["none", "r1", "gp"] = "none"
    penalty_weight: float = _within(10.0, 0)
    penalty_every: int = _within(1, 1, 64)  # steps; its weight grows to match
    energy_weight: float = _within(0.0, 0)  # of the energy distance to the real batch, which keeps variety
    l1_weight: float = _within(0.0, 0)  # of a paired task's mean absolute error
    l2_weight: float = _within(0.0, 0)  # and of its mean squared error
    label_flip: float = _within(0.0, 0, 0.5)  # share of real images that D is told are generated
    dropout: float = _within(0.0, 0, 0.9)  # on D's input
    g_dropout: float = _within(0.0, 0, 0.9)  # of the channels that the U-Net's encoder hands on
    clip: float = _within(0.0, 0, 1e38)  # the bound on D's weights; 0 sets none
    augment: tuple[Literal["colour", "mild-colour", "shift", "cutout"], ...] = ()

    # A classifier's loss, besides that on its labels
    labels: int = _within(0, 0)  # how many to draw, in equal shares, hiding the rest; 0 keeps all
    labelled_batch: int = _within(32, 2, 65536)  # `batch` is then of unlabelled images
    consistency_weight: float = _within(0.0, 0)  # of confident guesses, as labels of distorted copies
    confidence: float = _within(0.95, 0, 1)
    teacher: bool = False  # the guesses are those of the averaged weights
    adversarial_weight: float = _within(1.0, 0)  # of telling real from generated; 0 turns G off
    feature_matching: bool = False  # G matches the real images' mean features, and does not aim to fool D

    # Update rule
    batch: int = _within(64, 1, 65536)
    accumulate: int | Literal["auto"] = _within(1, 1, MOST_PASSES)  # passes that a batch is split into
    seed: int = _within(0, 0, 2**32 - 1)
    optimizer: Literal["adam", "sgd"] = "adam"  # SGD takes beta1 as its momentum
    lr_g: float = _within(2e-4, 0, 1)
    lr_d: float = _within(2e-4, 0, 1)
    muon: float = _within(0.0, 0, 1000)  # hidden filters turn by this many times lr_d; 0 leaves them to Adam
    beta1: float = _within(0.5, 0, 0.9999)
    beta2: float = _within(0.999, 0, 0.999999)
    gradient_cap: float = _within(0.0, 0)  # a longer gradient is scaled down to this norm; 0 sets none
    d_updates: int = _within(1, 1, 64)  # steps for each one that also updates G
    g_updates: int = _within(1, 1, 16)  # in such a step
    simultaneous: bool = False  # G updates from the same forward pass as D, not through the new D
    g_first: bool = False  # G updates first, and then D on what it draws anew
    ema_half_life_images: int = _within(0, 0, 1e38)  # of the generator's weight average; 0 keeps none

    # Plan
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    graph: bool = True  # replay the step as a CUDA graph
    deterministic: bool = False  # bit-identical results on CUDA; a CPU always gives them
    threads: int = _within(0, 0, 1024)  # 0: as many as the process may use

    # Budget: one of the three, for the whole run
    steps: int | None = _within(None, 0)
    epochs: float | None = _within(None, 0, 1e200)
    minutes: float | None = _within(10.0, 0)  # wall time, start-up included

    # Saving
    checkpoint_every_minutes: float = _within(2.0, 0)
    checkpoint_every_steps: int = _within(0, 0)  # 0: go by the minutes
    keep_checkpoints: int = _within(1, 1)  # besides the best
    tensorboard: bool = False
    grid: int = _within(0, 0, 1024)  # images in each of the run's grids; 0: as many as suit the size
    grid_every_steps: int = _within(0, 0)  # besides one at every score

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smooth and self.network in ("dcgan-5x5", "resnet", "lsgan", "ss-dcgan"):
            raise UserError(f"the {self.network} network has no smooth form; set smooth=false")

    def warps(self) -> tuple[float, float, float, float]:
        return self.warp_shift, self.warp_zoom, self.warp_degrees, self.warp_shear

    def judged_channels(self) -> int:
        """Of D's images. The U-Net's also sees the input, unless that is only the brightness of the rest."""
        return self.channels + self.input_channels * (self.task == "translate" and self.network == "unet")

    def fitting(self) -> dict[str, Any]:
        """A model that takes images must also read them as it did in training."""
        more = ("white_level",) * (self.task != "generate") + ("pairs",) * self.paired
        more += ("input_half",) * (self.input_half != "none")
        return {key: getattr(self, key) for key in (*FITTING, *more)}

    def batch_keys(self) -> tuple[str, ...]:
        return ("batch", "labelled_batch") if self.task == "classify" else ("batch",)

    def passes(self, ranks: int = 1) -> int:
        """That a rank's part of the batch is split into."""
        wanted, batch = self.accumulate, self.batch // ranks
        return min(-(-batch * math.prod(self.size) // PASS_PIXELS) if wanted == "auto" else wanted, batch)

    def for_ranks(self, before: int, now: int) -> Self:
        """With fewer ranks a batch takes more passes, so that each needs no more memory than it did."""
        if self.task == "classify" or self.accumulate == "auto":
            return self
        return replace(self, accumulate=min(-(-self.accumulate * before // now), MOST_PASSES))

    def updated(self, values: Mapping[str, Any]) -> Self:
        """With `values` checked and laid on top. A new budget replaces the old one, whatever its unit."""
        values = parse(Config, {key: value for key, value in values.items() if value is not None})
        budget = {key: values[key] for key in BUDGET if key in values}
        if len(budget) > 1:
            raise UserError(f"{' and '.join(budget)} each set the length of the run; give one of them")
        cleared: dict[str, Any] = dict.fromkeys(BUDGET if budget else ())
        return replace(self, **cleared | values)

    def changes(self, old: "Config") -> dict[str, Any]:
        return {f.name: new for f in fields(self) if (new := getattr(self, f.name)) != getattr(old, f.name)}

    def total_steps(self, count: int) -> int | None:
        """The budget in steps on `count` images, or None if it is a time."""
        return self.steps if self.epochs is None else math.ceil(round(self.epochs * count / self.batch, 6))

    def to_toml(self, keys: Iterable[str] | None = None) -> str:
        """JSON writes these numbers, strings and lists as TOML reads them."""
        values = asdict(self)
        given = ((key, values[key]) for key in keys or values if values[key] is not None)
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False, default=str)}\n" for k, v in given)
