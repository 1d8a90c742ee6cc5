"""Finds the weights that a node holds, however deep they lie in its fields."""

from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

import numpy as np

from runtime_core.graph.weight import Weight

_PLAIN = (str, bytes, int, float, np.ndarray, type(None), type, ModuleType)


def weights_in(values: Iterable[object], *, stop_at: type) -> Iterator[Weight]:
    """Yield each weight among the values, or in their collections and attributes, in order.

    Objects of the type `stop_at` are not entered.
    """
    entered: set[int] = set()

    def search(value: object) -> Iterator[Weight]:
        if isinstance(value, Weight):
            yield value
        elif not isinstance(value, (stop_at, *_PLAIN)) and id(value) not in entered:
            entered.add(id(value))
            for member in _members(value):
                yield from search(member)

    for value in values:
        yield from search(value)


def _members(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, tuple | list | set | frozenset):
        return value
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
