"""A run's settings, as they are asked for and as the data resolves them. Both are frozen data."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from ganforge.base.errors import UserError
from ganforge.config.data import FITTING, MAX_SIDE, DataSettings
from ganforge.config.parsing import one_of, parse, within
from ganforge.config.tasks import network_names

BUDGET = ("steps", "epochs", "minutes")
PLAN = ("precision", "kernels", "compile", "graph", "deterministic", "threads")
SAVING = ("checkpoint_every_minutes", "checkpoint_every_steps", "keep_checkpoints", "tensorboard")
SHOWING = ("grid", "grid_every_steps")
FILES = ("unlabeled", "labels_file", "class_names")  # paths, which may move
LOADING = ("loader", "memory_gb", "cache_dir", "cache_gb", "workers", *FILES)
RESUMABLE = (*BUDGET, *PLAN, *SAVING, *SHOWING, *LOADING)  # how a run is trained, never what
NETWORKS = (
    "size", "channels", "input_channels", "network", "latent", "width", "doublings", "smooth", "d_norm",
    "conditional", "aid", "encoder", "deep", "taper", "d_width_share", "codes", "critic", "standardise",
)  # fmt: skip
RESOLVED = ("size", "channels", "input_channels", "conditional")  # "auto" until the data is open
MOST_PASSES = 256
PASS_PIXELS = 16 * 512 * 512  # the most in one pass, under accumulate = "auto"


@dataclass(frozen=True)
class Settings(DataSettings):
    """Settings as a user or a recipe asks for them. Those in `RESOLVED` may be left to the data."""

    # Pictures
    size: tuple[int, int] | Literal["auto"] = within("auto", 4, MAX_SIDE)  # width, height
    flip: bool = False  # mirror real images at random
    # Each real image, or both halves of a pair alike, is moved, scaled and turned by up to so much.
    warp_shift: float = within(0.0, 0, 0.5)  # of a side
    warp_zoom: float = within(0.0, 0, 3)  # 1 is from half to double
    warp_degrees: float = within(0.0, 0, 180)
    warp_shear: float = within(0.0, 0, 1)  # slants it, and changes its proportions
    warp_share: float = within(1.0, 0, 1)  # of the images; the others are only shifted, and so stay sharp

    # Networks
    network: str = one_of("dcgan", network_names)
    latent: int = within(100, 1, 4096)
    width: int = within(64, 1, 512)  # channels next to the image; doubled at each halving
    doublings: int = within(3, 0, 6)  # of the width, at most
    smooth: bool = False  # G upsamples with filters that draw no checkerboard
    deep: bool = False  # the dcgan G has a dense layer first, and 3x3 blocks on its four smallest maps
    taper: bool = False  # above 64 px, the width halves with each doubling of the size
    d_width_share: float = within(1.0, 0, 8, above=True)  # D's width over G's
    codes: bool = False  # G learns to draw from a description of each real image, and a prior makes new ones
    blend_images: int = within(0, 0)  # up to so many, codes are fully blended; the effect fades with more
    standardise: bool = False  # D sees images about the set's mean, and faint ones amplified
    d_norm: Literal["batch", "spectral", "none"] = "batch"
    conditional: bool | Literal["auto"] = False  # learn the data's classes; auto: if it has any
    critic: str = "none"  # D also judges frozen features: none, convnext, or a folder that holds it
    critic_after_images: int = within(0, 0)
    # A pretrained network: none, resnet18, or a folder that holds one
    encoder: str = "none"  # the first half of the U-Net or the classifier
    aid: str = "none"  # D also judges its features
    aid_after_images: int = within(100_000, 0)
    aid_pull: float = within(0.02, 0, 1)  # share of its gradient that reaches G: it is far steeper than D's

    # Loss
    loss: Literal["non-saturating", "hinge", "least-squares", "wasserstein", "relativistic"] = (
        "non-saturating"
    )
    penalty: Literal["none", "r1", "gp"] = "none"
    penalty_weight: float = within(10.0, 0)
    penalty_every: int = within(1, 1, 64)  # steps; its weight grows to match
    energy_weight: float = within(0.0, 0)  # of the energy distance to the real batch, which keeps variety
    l1_weight: float = within(0.0, 0)  # of a paired task's mean absolute error
    l2_weight: float = within(0.0, 0)  # and of its mean squared error
    thumbnail_weight: float = within(0.0, 0)  # with codes: of the squared error in an 8x8 thumbnail
    feature_weight: float = within(0.0, 0)  # with codes or pairs: of that in the critic's coarse maps
    label_flip: float = within(0.0, 0, 0.5)  # share of real images that D is told are generated
    dropout: float = within(0.0, 0, 0.9)  # on D's input
    g_dropout: float = within(0.0, 0, 0.9)  # of the channels that the U-Net's encoder hands on
    clip: float = within(0.0, 0, 1e38)  # the bound on D's weights; 0 sets none
    augment: tuple[Literal["colour", "mild-colour", "shift", "cutout"], ...] = ()

    # A classifier's loss, besides that on its labels
    labels: int = within(0, 0)  # how many to draw, in equal shares, hiding the rest; 0 keeps all
    labelled_batch: int = within(32, 2, 65536)  # `batch` is then of unlabelled images
    consistency_weight: float = within(0.0, 0)  # of confident guesses, as labels of distorted copies
    confidence: float = within(0.95, 0, 1)
    teacher: bool = False  # the guesses are those of the averaged weights
    adversarial_weight: float = within(1.0, 0)  # of telling real from generated; 0 turns G off
    feature_matching: bool = False  # G matches the real images' mean features, and does not aim to fool D

    # Update rule
    batch: int = within(64, 1, 65536)
    accumulate: int | Literal["auto"] = within(1, 1, MOST_PASSES)  # passes that a batch is split into
    seed: int = within(0, 0, 2**32 - 1)
    optimizer: Literal["adam", "sgd"] = "adam"  # SGD takes beta1 as its momentum
    lr_g: float = within(2e-4, 0, 1)
    lr_d: float = within(2e-4, 0, 1)
    muon: float = within(0.0, 0, 1000)  # hidden filters turn by this many times lr_d; 0 leaves them to Adam
    muon_g: float = within(0.0, 0, 1000)  # the same for G, in multiples of lr_g
    beta1: float = within(0.5, 0, 0.9999)
    beta2: float = within(0.999, 0, 0.999999)
    gradient_cap: float = within(0.0, 0)  # a longer gradient is scaled down to this norm; 0 sets none
    d_updates: int = within(1, 1, 64)  # steps for each one that also updates G
    g_updates: int = within(1, 1, 16)  # in such a step
    simultaneous: bool = False  # G updates from the same forward pass as D, not through the new D
    g_first: bool = False  # G updates first, and then D on what it draws anew
    ema_half_life_images: int = within(0, 0, 1e38)  # of the generator's weight average; 0 keeps none

    # Plan
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    graph: bool = True  # replay the step as a CUDA graph
    deterministic: bool = False  # bit-identical results on CUDA; a CPU always gives them
    threads: int = within(0, 0, 1024)  # 0: as many as the process may use

    # Budget: one of the three, for the whole run
    steps: int | None = within(None, 0)
    epochs: float | None = within(None, 0, 1e200)
    minutes: float | None = within(10.0, 0)  # wall time, start-up included

    # Saving
    checkpoint_every_minutes: float = within(2.0, 0)
    checkpoint_every_steps: int = within(0, 0)  # 0: go by the minutes
    keep_checkpoints: int = within(1, 1)  # besides the best
    tensorboard: bool = False
    grid: int = within(0, 0, 1024)  # images in each of the run's grids; 0: as many as suit the size
    grid_every_steps: int = within(0, 0)  # besides one at every score

    @property
    def code_length(self) -> int:
        """The values of a latent that become its code."""
        return self.latent * 3 // 5 if self.codes and self.latent > 3 else 0

    def warps(self) -> tuple[float, float, float, float]:
        return self.warp_shift, self.warp_zoom, self.warp_degrees, self.warp_shear

    def fitting(self) -> dict[str, Any]:
        """Returns the data settings that a trained model needs, to prepare images as training did."""
        keys = list(FITTING)
        if self.task_spec.model != "generator":
            keys.append("white_level")
        if self.paired:
            keys.append("pairs")
        if self.input_half != "none":
            keys.append("input_half")
        return {key: getattr(self, key) for key in keys}

    def batch_keys(self) -> tuple[str, ...]:
        return ("batch", "labelled_batch") if self.reads == "labelled" else ("batch",)

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with `values` parsed and laid on top. A new budget replaces the old, in any unit."""
        values = parse(Settings, values)
        budget = {key: values[key] for key in BUDGET if key in values}
        if len(budget) > 1:
            raise UserError(f"{' and '.join(budget)} each set the length of the run; give one of them")
        cleared: dict[str, Any] = dict.fromkeys(BUDGET if budget else ())
        return replace(self, **cleared | values)

    def resolved(self, **values: Any) -> "Config":
        """Returns these settings with what the data has decided."""
        return Config(**vars(self) | values)

    def to_toml(self, keys: Iterable[str] | None = None) -> str:
        """Returns them as a recipe. JSON writes these numbers, strings and lists as TOML reads them."""
        values = vars(self)
        given = ((key, values[key]) for key in keys or values if values[key] is not None)
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False, default=str)}\n" for k, v in given)


@dataclass(frozen=True)
class Config(Settings):
    """Settings with nothing left to the data: what networks are built from, and what a run stores."""

    size: tuple[int, int] = within((64, 64), 4, MAX_SIDE)
    channels: int = 3
    input_channels: int = 1
    conditional: bool = False
    latent: int = 100  # unbounded, since an exported `ss-dcgan` generator adds a value for each class

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in RESOLVED:
            if getattr(self, key) == "auto":
                raise UserError(f"{key} cannot be auto here: the run's data has already decided it")

    def unresolved(self) -> Settings:
        return Settings(**vars(self))

    def judged_channels(self) -> int:
        """Returns the channels that D sees: for a U-Net also a pair's input, and for a painter the mask."""
        sees_input = self.reads == "defects" or (self.reads == "pairs" and self.network == "unet")
        return self.channels + (self.input_channels if sees_input else 0)

    def passes(self, ranks: int = 1) -> int:
        """Returns the number of passes that a rank's part of the batch is split into."""
        wanted, batch = self.accumulate, self.batch // ranks
        return min(-(-batch * math.prod(self.size) // PASS_PIXELS) if wanted == "auto" else wanted, batch)

    def for_ranks(self, before: int, now: int) -> Self:
        """Returns a copy for another number of ranks, in which no pass needs more memory than it did."""
        if "accumulate" not in self.task_spec.keys or self.accumulate == "auto":
            return self
        return replace(self, accumulate=min(-(-self.accumulate * before // now), MOST_PASSES))

    def total_steps(self, count: int) -> int | None:
        """Returns the budget in steps on `count` images, or None if it is a time."""
        return self.steps if self.epochs is None else math.ceil(round(self.epochs * count / self.batch, 6))
