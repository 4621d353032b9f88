"""Refuses settings that contradict each other or the task, and names those that have nothing to tune."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ganforge.base.errors import UserError
from ganforge.config.data import PAIRED
from ganforge.config.settings import Config

RECIPES = {"generate": "dcgan", "colorize": "colorize", "translate": "translate", "classify": "semi"}
NETWORK_TASKS = {
    "unet": PAIRED,
    "lsgan": PAIRED,
    **dict.fromkeys(("semi", "semi-relu", "ss-dcgan"), ("classify",)),
}
ADVERSARIAL = "loss", "penalty", "label_flip", "dropout", "aid", "simultaneous", "g_first", "accumulate"
CLASSIFYING = (
    "labels",
    "unlabeled",
    "labelled_batch",
    "adversarial_weight",
    "consistency_weight",
    "confidence",
    "teacher",
    "muon",
)
ONLY = {  # a setting: the tasks or networks that read it
    **dict.fromkeys(("conditional", "energy_weight"), ("generate",)),
    **dict.fromkeys(("l1_weight", "l2_weight", "pairs", "validation"), PAIRED),
    **dict.fromkeys(ADVERSARIAL, ("generate", *PAIRED)),
    **dict.fromkeys((*CLASSIFYING, "feature_matching"), ("classify",)),
    "encoder": ("unet", "classify"),
    "g_dropout": ("unet",),
}


def check(config: Config) -> None:
    if config.task not in NETWORK_TASKS.get(config.network, ("generate",)):
        cure = f"start from --recipe {RECIPES[config.task]}"
        raise UserError(f"task={config.task} cannot train the {config.network} network; {cure}")
    for key, users in ONLY.items():
        default, used = getattr(Config, key), config.task in users or config.network in users
        if getattr(config, key) != default and not used:
            raise UserError(
                f"{key} is not used by task={config.task} with the {config.network} network; leave it at "
                f"{json.dumps(default)}, or start from --recipe {RECIPES.get(users[0], 'colorize')}"
            )
    if config.g_first and config.simultaneous:
        raise UserError("simultaneous contradicts g_first; set one of them to false")
    if config.task == "classify" and config.d_norm == "spectral":
        raise UserError("a classifier has no spectral norm; set d_norm to batch or none")
    if config.muon and config.d_norm != "batch":
        raise UserError("muon moves only filters that a BatchNorm follows; set muon=0 or d_norm=batch")
    if config.muon and config.clip:
        raise UserError("muon keeps filters at a fixed length, which clip would cut; set one of them to 0")
    if config.teacher and not config.ema_half_life_images:
        raise UserError("a teacher is the averaged weights; set ema_half_life_images, or teacher=false")


def idle(config: Config, asked: Mapping[str, Any]) -> Iterator[str]:
    """Yield a remark for each setting that was asked for, but tunes a part that this run does not have.

    They are not refused, since a recipe or a stored run may hold them, and the run is as good without them.
    """
    classifying = config.task == "classify"
    lacking = {
        "latent vector": (config.paired, ("latent",)),
        "input channels to choose": (config.task != "translate", ("input_channels",)),
        "doublings to limit": (config.network == "lsgan", ("doublings",)),
        "penalty": (config.penalty == "none", ("penalty_weight", "penalty_every")),
        "aid": (config.aid == "none", ("aid_after_images", "aid_pull")),
        "Adam": (config.optimizer != "adam", ("beta2",)),
        "warp but a shift": (not any(config.warps()[1:]), ("warp_share",)),
        "consistency loss": (not config.consistency_weight, ("confidence", "teacher")),
        "generator to train": (
            classifying and not config.adversarial_weight,
            ("latent", "smooth", "lr_g", "g_updates", "d_updates", "feature_matching"),
        ),
    }
    for part, (absent, keys) in lacking.items():
        for key in keys:
            if absent and asked.get(key) is not None:
                yield f"Warning: {key} is not used, because this run has no {part}"
