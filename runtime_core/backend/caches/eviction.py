"""The graph cache's eviction policies. docs/caches.md compares them on traces of steps."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import NamedTuple

_MAX_KEYS = 1024  # whose visits are remembered
_RECENT_HALF_LIFE = 2  # in visits
_LASTING_HALF_LIFE = 2000
_LASTING_WEIGHT = 0.002  # of the lasting count, beside the recent one


class Policy(ABC):
    """Chooses which entry leaves a full cache."""

    @abstractmethod
    def use(self, key: Hashable) -> None:
        """Called when an entry is stored or hit, and never on a miss."""

    @abstractmethod
    def victim(self, keys: Collection[Hashable]) -> Hashable:
        """Choose the key to evict. `keys` are in the order in which they were stored."""


class Ring(Policy):
    """Evicts the entry that was stored first (FIFO)."""

    def use(self, key: Hashable) -> None:
        pass

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return next(iter(keys))


class _Visits(NamedTuple):
    last: int = 0  # the time of the last visit, by a clock that counts visits to all keys
    recent: float = 0.0  # a count of visits that fades quickly
    lasting: float = 0.0  # a count of visits that fades slowly


class Recency(Policy):
    """Evicts the least recently used entry (LRU). It remembers the visits of the latest keys, even evicted ones."""

    def __init__(self) -> None:
        self._clock = 0
        self._history: OrderedDict[Hashable, _Visits] = OrderedDict()
        self._latest: Hashable = None

    def use(self, key: Hashable) -> None:
        # Consecutive uses are one visit. Otherwise the shape of a long answer would stay long after that has ended.
        if key == self._latest:
            return
        self._latest = key
        self._clock += 1
        _, recent, lasting = self._decayed(key)
        if key in self._history:  # a first visit does not count, so one-off shapes displace only each other
            recent += 1
        self._history[key] = _Visits(self._clock, recent, lasting + 1)
        self._history.move_to_end(key)
        if len(self._history) > _MAX_KEYS:
            self._history.popitem(last=False)

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return min(keys, key=lambda key: self._decayed(key).last)

    def _decayed(self, key: Hashable) -> _Visits:
        last, recent, lasting = self._history.get(key, _Visits())
        age = self._clock - last
        return _Visits(last, recent * 0.5 ** (age / _RECENT_HALF_LIFE), lasting * 0.5 ** (age / _LASTING_HALF_LIFE))


class Frequency(Recency):
    """Evicts the least visited entry. The last few visits count most, and those of the long run count a little."""

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return min(keys, key=self._score)

    def _score(self, key: Hashable) -> float:
        _, recent, lasting = self._decayed(key)
        return recent + _LASTING_WEIGHT * lasting


POLICIES: dict[str, type[Policy]] = {"frequency": Frequency, "recency": Recency, "ring": Ring}
