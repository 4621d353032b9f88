"""`--from`: a new run that starts from another's weights, with fresh optimisers, data and budget."""

from collections.abc import Mapping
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

    def networks(self, config: Settings, asked: Mapping[str, Any]) -> Settings:
        """Returns `config` with the parent's networks, which override a recipe's but not what was `asked`."""
        if (task := self.header.config.task) != config.task:
            raise UserError(
                f"{self.run.path} has task = {task}; give --recipe {self.header.recipe} with --from"
            )
        own = {key: getattr(self.header.config, key) for key in NETWORKS}
        for key, value in own.items():
            if asked.get(key) is not None and getattr(config, key) not in (value, "auto"):
                raise UserError(f"{key} cannot change with --from: {self.run.path} has {key} = {value}")
        before = self.header.config
        if "aid_after_images" not in asked:  # what the parent has seen counts
            own["aid_after_images"] = max(before.aid_after_images - self.header.step * before.batch, 0)
        return config.updated(own)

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
            if kind in ("master", "average"):  # a network starts as the one that the parent ships
                source = self.state.get(f"{net}.average.{weight}", self.state[f"{net}.master.{weight}"])
                if weight == "classes.weight":
                    tensor[[new for new, _ in pairs]] = source[[old for _, old in pairs]]
                else:
                    tensor.copy_(source)
            elif kind == "buffer":
                tensor.copy_(self.state[name])
        self.state.clear()
        return fresh
