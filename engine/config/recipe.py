"""Finds and reads recipes: TOML files of settings, with optional `[cpu]` and `[cuda]` tables."""

import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from ganforge.base.errors import UserError
from ganforge.base.files import expanded
from ganforge.config.parsing import nearest
from ganforge.config.settings import Settings

DEFAULT = "dcgan"
DEVICES = ("cpu", "cuda")


def built_in() -> dict[str, str]:
    """Returns the text of each recipe that ships, by name."""
    found = (file for file in files("ganforge.recipes").iterdir() if file.name.endswith(".toml"))
    return dict(sorted((file.name.removesuffix(".toml"), file.read_text("utf-8")) for file in found))


def text_of(recipe: str | Path) -> str:
    known = built_in()
    if recipe in known:
        return known[str(recipe)]
    path = expanded(recipe)
    if not path.exists():
        raise UserError(
            f"{recipe} is neither a recipe nor a file; the nearest recipe is {nearest(path.name, known)} "
            "(`ganforge recipes` lists them)"
        )
    try:  # a run's own settings may hold the name of a folder that is not UTF-8
        return path.read_text("utf-8-sig", "surrogateescape" if path.name == "config.toml" else "strict")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {recipe}: {error}; a recipe is a TOML file saved as UTF-8") from None


def read(recipe: str | Path) -> dict[str, Settings]:
    """Returns the recipe's settings for each kind of device. All are checked, wherever it will run."""
    text = text_of(recipe)
    try:
        shared: dict[str, Any] = tomllib.loads(text)
        if not shared:
            raise UserError("it holds no settings; `ganforge recipes dcgan` prints a recipe to start from")
        tables = {kind: shared.pop(kind) for kind in DEVICES if isinstance(shared.get(kind), Mapping)}
        for key, value in shared.items():
            if isinstance(value, Mapping):
                raise UserError(f"unknown table [{key}]; settings go at the top, or under [cpu] or [cuda]")
        base = Settings().updated(shared)
        return {kind: base.updated(tables.get(kind, {})) for kind in DEVICES}
    except tomllib.TOMLDecodeError as error:
        where = re.search(r"at line (\d+)", str(error))  # otherwise it is at the end
        line = text.split("\n")[int(where[1]) - 1 if where else -1]
        raise UserError(f"{recipe} is not valid TOML: {error}: {line.strip()}") from None
    except UserError as error:
        raise UserError(f"{recipe}: {error}") from None
