"""Checks of the values that users pass as options. A wrong value raises an `OptionError` that names the option."""

import difflib
import math
import numbers
import re
import sys
from collections.abc import Iterable, Mapping

from runtime_core.errors import OptionError

KV_TYPES = ("f16", "f32", "q16", "q8_0")


def integer(name: str, value: object, *, least: int, most: float = math.inf) -> int:
    if not isinstance(value, bool) and isinstance(value, numbers.Integral) and least <= int(value) <= most:
        return int(value)
    raise OptionError(f"{name} is {value!r:.60}", remedy=f"use a whole number {_span(least, most)}")


def from_text(value: object) -> object:
    """Convert text that spells a whole number. Any other value is returned as it is, for `integer` to refuse."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,30}\s*", value) else value


def number(name: str, value: object, *, least: float, most: float) -> float:
    if not isinstance(value, bool) and isinstance(value, numbers.Real) and not value < least and value <= most:
        if isinstance(value, int):  # `float` would raise for an int beyond its range
            return float(max(min(value, sys.float_info.max), -sys.float_info.max))
        return float(value)
    raise OptionError(f"{name} is {value!r:.60}", remedy=f"use a number {_span(least, most)}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise OptionError(f"{name} is {value!r:.60}", remedy="use True or False")


def adapter_name(name: str, value: object) -> str:
    if isinstance(value, str) and value.isprintable() and 0 < len(value) <= 256:
        return value
    raise OptionError(f"{name} is {value!r:.60}", remedy="use a name of up to 256 printable characters")


def adapter_scale(name: str, value: object) -> float:
    return number(name, value, least=-1000, most=1000)


def known(kind: str, names: Iterable[object], choices: Iterable[str]) -> None:
    """Refuse the first of `names` that is not among `choices`."""
    choices = sorted(choices)
    for name in names:
        if name not in choices:
            close = difflib.get_close_matches(str(name), choices, n=1)
            remedy = f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(choices) or 'none'}"
            raise OptionError(f"unknown {kind} {name!r:.60}", remedy=remedy)


def _span(least: float, most: float) -> str:
    return f"of at least {least:g}" if most == math.inf else f"from {least:.10g} to {most:.10g}"


def kv_type(value: object, backend_options: Mapping[str, object]) -> str | None:
    if value is None:
        return None
    if "kv_type" in backend_options:
        raise OptionError("kv_type is given both by itself and as a backend option", remedy="give only one")
    if (name := str(value).lower()) not in KV_TYPES:
        raise OptionError(f"kv_type is {value!r:.60}", remedy=f"choose from: {', '.join(KV_TYPES)}")
    return name
