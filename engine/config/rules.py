"""Refuses settings that contradict each other or the task, and names those that have nothing to tune."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ganforge.base.errors import UserError
from ganforge.config.settings import Settings
from ganforge.config.tasks import TASKS

NEVER_SMOOTH = ("dcgan-5x5", "resnet", "lsgan", "ss-dcgan")
PAINTER_LATENT = 5  # the least that holds a code, and the choice of its Gaussian
NO_ENCODER = ("lsgan",)  # of the networks whose tasks read `encoder` and `g_dropout`


def _refuse_unread(config: Settings) -> None:
    """Refuses a setting that only other tasks read, unless it is at its default."""
    read = set(config.task_spec.keys)
    if config.network in NO_ENCODER:
        read -= {"encoder", "g_dropout"}
    for task in TASKS.values():
        for key in task.keys:
            if key not in read and getattr(config, key) != (default := getattr(Settings, key)):
                raise UserError(
                    f"{key} is not used by task={config.task} with the {config.network} network; leave it at "
                    f"{json.dumps(default)}, or start from --recipe {task.recipe}"
                )


def check(config: Settings) -> None:
    task = config.task_spec
    if config.network not in task.networks:
        raise UserError(
            f"task={config.task} cannot train the {config.network} network; start from --recipe {task.recipe}"
        )
    _refuse_unread(config)
    if config.smooth and config.network in NEVER_SMOOTH:
        raise UserError(f"the {config.network} network has no smooth form; set smooth=false")
    if config.g_first and config.simultaneous:
        raise UserError("simultaneous contradicts g_first; set one of them to false")
    if task.model == "classifier" and config.d_norm == "spectral":
        raise UserError("a classifier has no spectral norm; set d_norm to batch or none")
    if config.muon and config.d_norm != "batch":
        raise UserError("muon moves only filters that a BatchNorm follows; set muon=0 or d_norm=batch")
    if config.muon and config.clip:
        raise UserError("muon keeps filters at a fixed length, which clip would cut; set one of them to 0")
    if task.model == "painter" and config.latent < PAINTER_LATENT:
        raise UserError(f"a painter's latent must be at least {PAINTER_LATENT}, not {config.latent}")
    if config.teacher and not config.ema_half_life_images:
        raise UserError("a teacher is the averaged weights; set ema_half_life_images, or teacher=false")


def _lacking(config: Settings) -> Iterator[tuple[str, str]]:
    """Returns each setting that tunes a part that this run does not have, with that part."""
    lacking = {
        "latent vector": (config.paired, ("latent",)),
        "input channels to choose": (config.reads != "pairs", ("input_channels",)),
        "doublings to limit": (config.network == "lsgan", ("doublings",)),
        "penalty": (config.penalty == "none", ("penalty_weight", "penalty_every")),
        "aid": (config.aid == "none", ("aid_after_images", "aid_pull")),
        "critic": (config.critic == "none", ("critic_after_images", "feature_weight")),
        "codes": (
            not (config.code_length or config.paired or config.reads == "defects"),
            ("thumbnail_weight", "feature_weight", "blend_images"),
        ),
        "dcgan generator": (config.network not in ("dcgan", "dcgan-3x3"), ("deep",)),
        "Adam": (config.optimizer != "adam", ("beta2",)),
        "warp but a shift": (not any(config.warps()[1:]), ("warp_share",)),
        "consistency loss": (not config.consistency_weight, ("confidence", "teacher")),
        "generator to train": (
            not config.adversarial_weight,
            ("latent", "smooth", "lr_g", "g_updates", "d_updates", "feature_matching"),
        ),
    }
    return ((key, part) for part, (absent, keys) in lacking.items() if absent for key in keys)


def unused(config: Settings) -> set[str]:
    """Returns the settings that change nothing in this run."""
    of_others = {key for task in TASKS.values() for key in task.keys} - {*config.task_spec.keys}
    return of_others | {key for key, _ in _lacking(config)}


def idle(config: Settings, asked: Mapping[str, Any]) -> Iterator[str]:
    """Yields a remark for each setting that was asked for, but tunes a part that this run does not have.

    They are not refused, since a recipe or a stored run may hold them, and the run is as good without them.
    """
    for key, part in _lacking(config):
        if asked.get(key) is not None:
            yield f"Warning: {key} is not used, because this run has no {part}"
