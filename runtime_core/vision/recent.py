"""A cache of the most recently used values, bounded in bytes."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Any thread may use it. The latest value is kept whatever its size."""

    def __init__(self, max_bytes: int, size_of: Callable[[T], int]) -> None:
        self._max_bytes = max_bytes
        self._size_of = size_of
        self._values: dict[bytes, T] = {}  # the longest unused first
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: bytes, make: Callable[[], T]) -> T:
        found = self._values.get(key)
        value = make() if found is None else found  # outside the lock, since it is slow
        with self._lock:
            if self._values.pop(key, None) is None:
                self._bytes += self._size_of(value)
            self._values[key] = value
            while self._bytes > self._max_bytes and len(self._values) > 1:
                self._bytes -= self._size_of(self._values.pop(next(iter(self._values))))
        return value
