"""Prefix-aware routing: guesses which replica has a prompt's start cached, from the text that each was sent."""

import json
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from itertools import takewhile
from typing import Generic, TypeVar

import xxhash

Name = TypeVar("Name", bound=Hashable)

BLOCK = 128  # characters of JSON
SLACK = 4  # a replica with this many requests more than the least busy one gets no credit for its cache
_MAX_BLOCKS = 1024  # of one request
_REMEMBERED_BLOCKS = 2**15  # for each replica: about a million tokens


def prefixes_of(body: bytes) -> list[int]:
    """Return a hash for each whole block of a request's prompt. Each hash covers the blocks before it too."""
    request = json.loads(body)
    if not isinstance(request, dict):
        return []
    parts = [request.get(name) for name in ("tools", "system", "instructions", "messages", "input", "prompt")]
    text = json.dumps(parts, sort_keys=True).encode()
    hasher = xxhash.xxh3_64(json.dumps(request.get("model")).encode())  # no model has another's prefixes cached
    hashes = []
    for block in range(min(len(text) // BLOCK, _MAX_BLOCKS)):
        hasher.update(text[block * BLOCK : (block + 1) * BLOCK])
        hashes.append(hasher.intdigest())
    return hashes


class Affinity(Generic[Name]):
    """Remembers the prefix hashes that each replica was sent, and ranks the replicas for a new request."""

    def __init__(self) -> None:
        # The hashes by replica. Both the replicas and their hashes are in order of use, the least recent first.
        self._seen: dict[Name, OrderedDict[int, None]] = {}

    def rank(self, prefixes: Sequence[int], loads: Mapping[Name, int]) -> list[Name]:
        """Order the replicas in `loads` by the longest match, then the least load, then the least recent use.

        An overloaded replica counts as having no match. A replica that is not in `loads` is forgotten.
        """
        known = {name: seen for name, seen in self._seen.items() if name in loads}
        self._seen = {name: OrderedDict() for name in loads if name not in known} | known
        too_many = min(loads.values(), default=0) + SLACK

        def cost(name: Name) -> tuple[int, int]:
            match = len([*takewhile(self._seen[name].__contains__, prefixes)])
            return -match if loads[name] < too_many else 0, loads[name]

        return sorted(self._seen, key=cost)

    def record(self, prefixes: Sequence[int], name: Name) -> None:
        seen = self._seen[name] = self._seen.pop(name, OrderedDict())
        for prefix in reversed(prefixes):  # so that a prompt's end is forgotten before its beginning
            seen[prefix] = None
            seen.move_to_end(prefix)
        while len(seen) > _REMEMBERED_BLOCKS:
            seen.popitem(last=False)
