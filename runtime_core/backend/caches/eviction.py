"""Which entry leaves a full cache. docs/caches.md compares the policies on traces of steps."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Hashable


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


class Recency(Policy):
    """Keeps a history of the latest keys, evicted ones included."""

    _REMEMBERED = 1024

    def __init__(self) -> None:
        self._clock = 0
        self._history: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()  # its last use, and its score then
        self._latest: Hashable = None

    def use(self, key: Hashable) -> None:
        if key == self._latest:  # a thousand decode steps in a row are one visit, or a past shape would never leave
            return
        self._latest, self._clock = key, self._clock + 1
        self._history[key] = self._clock, self._score(key) + 1
        self._history.move_to_end(key)
        if len(self._history) > self._REMEMBERED:
            self._history.popitem(last=False)

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return min(keys, key=lambda key: self._history.get(key, (0, 0.0))[0])

    def _score(self, key: Hashable) -> float:
        return 0.0


class Frequency(Recency):
    """Counts visits, which fade with age. An evicted key keeps its count, so a scan cannot displace what recurs."""

    _HALF_LIFE = 64  # visits

    def victim(self, keys: Collection[Hashable]) -> Hashable:
        return min(keys, key=self._score)

    def _score(self, key: Hashable) -> float:
        then, score = self._history.get(key, (0, 0.0))
        return float(score * 0.5 ** ((self._clock - then) / self._HALF_LIFE))


POLICIES: dict[str, type[Policy]] = {"frequency": Frequency, "recency": Recency, "ring": Ring}
