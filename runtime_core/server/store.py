"""Keeps finished responses in memory, for a later request's `previous_response_id`."""

import json
import threading
from typing import Any

from runtime_core.server.failures import Failure

MAX_STORED_BYTES = 2**26


class ResponseStore:
    """Holds each response with its whole conversation, as JSON. The least recently used go first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, str] = {}
        self._bytes = 0

    def put(self, name: str, entry: dict[str, Any]) -> None:
        text = json.dumps(entry)
        with self._lock:
            self._entries[name] = text
            self._bytes += len(text)
            while self._bytes > MAX_STORED_BYTES:
                self._bytes -= len(self._entries.pop(next(iter(self._entries))))

    def get(self, name: str) -> dict[str, Any]:
        with self._lock:
            if name not in self._entries:
                cause = f"the response {name!r:.60} is not stored, or no longer"
                raise Failure(404, cause, remedy="send the whole conversation", code="previous_response_not_found")
            text = self._entries[name] = self._entries.pop(name)
        return dict(json.loads(text))
