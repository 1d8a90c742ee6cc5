"""Walks through everything that a node's fields hold, to find weights however deep they lie."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import MemberDescriptorType, ModuleType

import numpy as np

from runtime_core.graph.weight import Weight

_LEAVES = (Weight, str, bytes, int, float, np.ndarray, type(None), type, ModuleType)
_COLLECTIONS = (tuple, list, set, frozenset, deque)


def walk(values: Iterable[object], *, stop_at: type) -> Iterator[tuple[object, int | None]]:
    """Yield the values and all that they hold, depth first, each with its number of members.

    That number is None for a value that is not entered: a weight, a plain value, an object of the type `stop_at`, or
    an object that was entered before.
    """
    entered: dict[int, object] = {}  # holding the objects keeps their ids from being used again
    pending = list(values)[::-1]
    while pending:  # a loop, since a plugin's object may be deeper than Python's recursion limit
        value = pending.pop()
        if isinstance(value, (*_LEAVES, stop_at)) or id(value) in entered:
            yield value, None
        else:
            entered[id(value)] = value
            members = _members(value)
            yield value, len(members)
            pending += reversed(members)


def _members(value: object) -> list[object]:
    """A collection's items, or an object's attributes. Keys and attribute names are included."""
    if isinstance(value, _COLLECTIONS):
        return list(value)
    if not isinstance(value, Mapping):
        descriptors = [item for kind in type(value).__mro__ for item in vars(kind).items()]
        slots = [name for name, each in descriptors if isinstance(each, MemberDescriptorType) and name[:2] != "__"]
        value = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return [member for item in value.items() for member in item]
