"""Settings as people write them, turned into the types that a dataclass declares."""

import difflib
import functools
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ganforge.base.errors import UserError

_WORDS = {bool: "true or false", int: "a whole number", float: "a number"}


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]


def within(
    default: Any, low: float, high: float = math.inf, *, above: bool = False, below: bool = False
) -> Any:
    """Returns a field for numbers from `low` to `high`. `above` and `below` leave those bounds out."""
    return field(default=default, metadata={"range": (low, high, above, below)})


def one_of(default: str, names: Callable[[], Iterable[str]]) -> Any:
    """Returns a field for a name in a table, which is looked up at each use."""
    return field(default=default, metadata={"names": names})


def check_ranges(settings: Any) -> None:
    """Raises for the first field of a dataclass that lies outside its range or its table."""
    for each in fields(settings):
        value = getattr(settings, each.name)
        if "names" in each.metadata and value not in (names := list(each.metadata["names"]())):
            raise UserError(f"{each.name} must be {' or '.join(names)}, not {value!r}")
        if "range" not in each.metadata:
            continue
        low, high, above, below = each.metadata["range"]
        for number in value if isinstance(value, tuple) else (value,):
            if not isinstance(number, int | float):  # such as "auto"
                continue
            if (number > low if above else number >= low) and (number < high if below else number <= high):
                continue
            rule = f"{'above' if above else 'at least'} {low}"
            if high < math.inf:
                rule = (
                    f"{rule} and {'below' if below else 'at most'} {high}"
                    if above or below
                    else f"from {low} to {high}"
                )
            raise UserError(f"{each.name} must be {rule}, not {number}")


def parse(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` in the types of the fields of `cls`. A value of None counts as not given."""
    known = {each.name: each for each in fields(cls)}
    parsed = {}
    for key, value in values.items():
        if value is None:
            continue
        if key not in known:
            raise UserError(f"unknown setting {key!r}; the nearest is {nearest(key, known)!r}")
        names = known[key].metadata.get("names")
        hint = Literal[tuple(names())] if names else _hints(cls)[key]
        try:
            parsed[key] = _convert(value, hint)
        except (ValueError, OverflowError):
            raise UserError(f"{key} must be {_describe(hint)}, not {value!r}") from None
    return parsed


_hints = functools.cache(get_type_hints)


def _convert(value: Any, hint: Any) -> Any:
    """Returns `value`, or the text of it, as a `hint`. It raises ValueError if it is not one."""
    origin, options = get_origin(hint), get_args(hint)
    word = str(value).strip().lower()
    if origin in (Union, UnionType):
        for option in options:
            with suppress(ValueError):
                return _convert(value, option)
    elif origin is Literal:
        for option in options:
            if word == str(option).lower():
                return option
    elif origin is tuple:
        return _convert_tuple(value, options)
    elif hint is NoneType:
        pass
    elif hint is bool:
        if word in ("true", "false"):
            return word == "true"
    elif hint in (int, float):
        if isinstance(value, str | Real) and math.isfinite(number := float(word)) and hint(number) == number:
            return hint(number)
    elif isinstance(value, str | int | os.PathLike) and not isinstance(value, bool):
        return hint(str(value))
    raise ValueError(value)


def _convert_tuple(value: Any, options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Reads a list, `[a, b]` or `a,b`. A pair may also be `AxB`, or one value for both."""
    any_length = options[-1] is ...
    if isinstance(value, str) and re.fullmatch(r"\[.*\]", value):
        with suppress(tomllib.TOMLDecodeError):  # then it is a pattern such as [abc]
            value = tomllib.loads(f"list = {value}")["list"]
    if isinstance(value, str):
        value = [part.strip() for part in re.split("," if any_length else "[,xX\u00d7]", value)]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if any_length:
        return tuple(_convert(item, options[0]) for item in items if item != "")
    items *= len(options) if len(items) == 1 else 1
    return tuple(_convert(item, option) for item, option in zip(items, options, strict=True))


def _describe(hint: Any) -> str:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in options if option is not NoneType)
    if origin is Literal:
        return " or ".join(map(str, options))
    if origin is tuple:
        choices = f", from {', '.join(get_args(options[0]))}" if get_args(options[0]) else ""
        return f"a list such as a,b,c{choices}" if options[-1] is ... else "a number or a pair such as 96x64"
    return _WORDS.get(hint, "text")
