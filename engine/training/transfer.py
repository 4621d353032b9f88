"""`--from`: a new run that starts from another's weights, with fresh optimisers, data and budget."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ganforge.base.errors import UserError
from ganforge.config.settings import NETWORKS, Settings
from ganforge.runs.folder import Run

if TYPE_CHECKING:
    from torch import Tensor


class Parent:
    """The best checkpoint of a run."""

    def __init__(self, path: str | Path) -> None:
        self.run = Run(path)
        if self.run.path.is_file():
            raise UserError(f"--from takes a run folder, not the file {path}: training needs D's weights too")
        self.header, self.state = self.run.load("best")
        self.levels = 0  # how often the new run doubles its size

    def networks(self, config: Settings, asked: Mapping[str, Any]) -> Settings:
        """Returns `config` with the parent's networks, which override a recipe's but not what was `asked`."""
        if (task := self.header.config.task) != config.task:
            raise UserError(
                f"{self.run.path} has task = {task}; give --recipe {self.header.recipe} with --from"
            )
        before = self.header.config
        own = {key: getattr(before, key) for key in NETWORKS}
        if asked.get("size") is not None and config.size not in (before.size, "auto"):
            own |= self._grown(config.size)
        for key, value in own.items():
            if asked.get(key) is not None and getattr(config, key) not in (value, "auto"):
                raise UserError(f"{key} cannot change with --from: {self.run.path} has {key} = {value}")
        for key in ("aid_after_images", "critic_after_images"):
            if key not in asked:  # what the parent has seen counts
                own[key] = max(getattr(before, key) - self.header.step * before.batch, 0)
        return config.updated(own)

    def _grown(self, size: Any) -> dict[str, Any]:
        """Returns the settings under which the parent's layers are the coarse ones of larger networks."""
        from ganforge.nets.parts import halvings, tapered

        before = self.header.config
        levels = halvings(size) - halvings(before.size)
        if before.network != "dcgan" or levels < 1 or size != tuple(side << levels for side in before.size):
            raise UserError(
                f"size cannot change with --from: {self.run.path} has size = {before.size}. "
                "Only the dcgan network grows, to 2, 4 or 8 times its size"
            )
        self.levels = levels
        halved = levels - (tapered(replace(before, size=size)) - tapered(before))  # the rest are tapered
        return {
            "size": size,
            "width": max(before.width >> halved, 1),
            "doublings": min(before.doublings + halved, 6),
        }

    def _source(self, net: str, kind: str, name: str) -> "Tensor | None":
        """Returns the parent's tensor for a new one. A network starts as the one that the parent ships."""
        if net == "d" and (block := re.fullmatch(r"blocks\.(\d+)(\..*)", name)):  # its new layers come first
            name = f"blocks.{int(block[1]) - self.levels}{block[2]}"
        kinds = ("buffer",) if kind == "buffer" else ("average", "master")
        return next(
            (self.state[key] for each in kinds if (key := f"{net}.{each}.{name}") in self.state), None
        )

    def weights(self, fresh: "dict[str, Tensor]", classes: tuple[str, ...]) -> "dict[str, Tensor]":
        """Returns a new run's state, with these weights. A class's vector carries over if its name does."""
        config = self.header.config
        if classes != self.header.classes and "g.master.classes.weight" not in fresh:
            whose = "a classifier's" if config.task_spec.model == "classifier" else "your own networks'"
            raise UserError(f"{whose} classes cannot change with --from; {self.run.path} has others")
        known = {name: row for row, name in enumerate(self.header.classes)}
        pairs = [(row, known[name]) for row, name in enumerate(classes) if name in known]
        for name, tensor in fresh.items():
            net, kind, weight = (*name.split(".", 2), "", "")[:3]
            source = self._source(net, kind, weight) if kind in ("master", "average", "buffer") else None
            if source is not None and weight == "classes.weight":
                tensor[[new for new, _ in pairs]] = source[[old for _, old in pairs]]
            elif (
                source is not None and source.shape == tensor.shape
            ):  # else it is new at this size, or refitted
                tensor.copy_(source)
        self.state.clear()
        return fresh
