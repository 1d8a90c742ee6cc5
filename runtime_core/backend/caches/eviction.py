"""Which entry leaves a full cache. docs/caches.md compares the policies on traces of steps."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import NamedTuple

_REMEMBERED = 1024
_BRIEF, _LONG, _LASTING_WEIGHT = 2, 2000, 0.002


class Policy(ABC):
    @abstractmethod
    def use(self, key: Hashable) -> None:
        """Called for an entry that is stored or found, never for a key that is only looked up."""

    @abstractmethod
    def victim(self, keys: Collection[Hashable]) -> Hashable:
        """One of the keys, which come in the order that they were stored."""


class Ring(Policy):
    def use(self, key: Hashable) -> None:
        pass

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return next(iter(keys))


class _Visits(NamedTuple):
    last: int = 0  # by a clock that counts visits
    recent: float = 0.0  # a count that halves every _BRIEF visits
    lasting: float = 0.0  # and one that halves every _LONG


class Recency(Policy):
    """Keeps the visits of the latest keys, evicted ones included."""

    def __init__(self) -> None:
        self._clock = 0
        self._history: OrderedDict[Hashable, _Visits] = OrderedDict()
        self._latest: Hashable = None

    def use(self, key: Hashable) -> None:
        if key == self._latest:  # a thousand decode steps in a row are one visit, or a past shape would never leave
            return
        self._latest, self._clock = key, self._clock + 1
        _, recent, lasting = self._aged(key)
        recent += key in self._history  # a first visit earns nothing here, so a scan displaces only itself
        self._history[key] = _Visits(self._clock, recent, lasting + 1)
        self._history.move_to_end(key)
        if len(self._history) > _REMEMBERED:
            self._history.popitem(last=False)

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return min(keys, key=lambda key: self._aged(key).last)

    def _aged(self, key: Hashable) -> _Visits:
        last, recent, lasting = self._history.get(key, _Visits())
        age = self._clock - last
        return _Visits(last, recent * 0.5 ** (age / _BRIEF), lasting * 0.5 ** (age / _LONG))


class Frequency(Recency):
    """Keeps the shapes that are in use now, and then those that recur most over the long run."""

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return min(keys, key=self._worth)

    def _worth(self, key: Hashable) -> float:
        _, recent, lasting = self._aged(key)
        return recent + _LASTING_WEIGHT * lasting


POLICIES: dict[str, type[Policy]] = {"frequency": Frequency, "recency": Recency, "ring": Ring}
