"""The table of tasks: all that is known of each without importing torch. The rest is in its own file."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

GENERATORS = ("dcgan", "dcgan-3x3", "dcgan-5x5", "resnet", "own")
IMAGE_TO_IMAGE = ("unet", "lsgan")
CLASSIFIERS = ("semi", "semi-relu", "ss-dcgan")

ADVERSARIAL_KEYS = (
    "loss", "penalty", "label_flip", "dropout", "aid", "simultaneous", "g_first", "accumulate", "critic",
    "feature_weight", "d_width_share",
)  # fmt: skip
GENERATOR_KEYS = (
    *ADVERSARIAL_KEYS, "conditional", "energy_weight", "codes", "thumbnail_weight", "blend_images", "deep",
    "standardise",
)  # fmt: skip
PAIRED_KEYS = (*ADVERSARIAL_KEYS, "l1_weight", "l2_weight", "pairs", "validation", "encoder", "g_dropout")
PAINTER_KEYS = (*ADVERSARIAL_KEYS, "thumbnail_weight")
CLASSIFIER_KEYS = (
    "labels", "unlabeled", "labelled_batch", "adversarial_weight", "consistency_weight", "confidence",
    "teacher", "muon", "feature_matching", "encoder",
)  # fmt: skip


@dataclass(frozen=True)
class TaskSpec:
    """One row of the table."""

    implementation: str  # its subclass of `Task`, as module:name
    recipe: str  # the one to start from
    # colours: photos, each the target of its own brightness; labelled: images of which some have a class;
    # defects: photos with masks, polygons or boxes
    reads: Literal["images", "colours", "pairs", "labelled", "defects"]
    networks: tuple[str, ...]  # the families that it can train
    keys: tuple[str, ...]  # of the settings that only some tasks read, its own
    model: Literal["generator", "translator", "classifier", "painter"]  # what the user gets
    ships: Literal["g", "d"]  # the network inside that model
    command: str  # the one that uses the model, with {} for its path

    def load(self) -> Any:
        """Imports the task's class, and with it torch."""
        module, _, name = self.implementation.partition(":")
        return getattr(import_module(module), name)


TASKS = {
    "generate": TaskSpec(
        "ganforge.tasks.generate:Generate", "dcgan", "images", GENERATORS,
        GENERATOR_KEYS, "generator", "g", "sample {}",
    ),
    "colorize": TaskSpec(
        "ganforge.tasks.translate:Translate", "colorize", "colours", IMAGE_TO_IMAGE,
        PAIRED_KEYS, "translator", "g", "colorize {} PHOTOS --out DIR",
    ),
    "translate": TaskSpec(
        "ganforge.tasks.translate:Translate", "translate", "pairs", IMAGE_TO_IMAGE,
        PAIRED_KEYS, "translator", "g", "translate {} PHOTOS --out DIR",
    ),
    "classify": TaskSpec(
        "ganforge.tasks.classify:Classify", "semi", "labelled", CLASSIFIERS,
        CLASSIFIER_KEYS, "classifier", "d", "classify {} IMAGES",
    ),
    "paint": TaskSpec(
        "ganforge.tasks.paint:Paint", "paint", "defects", ("painter",),
        PAINTER_KEYS, "painter", "g", "paint {} PHOTOS --count 100 --out DIR",
    ),
}  # fmt: skip


def network_names() -> list[str]:
    return list(dict.fromkeys(name for task in TASKS.values() for name in task.networks))
