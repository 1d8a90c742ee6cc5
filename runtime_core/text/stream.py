"""Turns an answer's tokens into text as they arrive."""

import codecs
from collections.abc import Callable, Sequence


class TextStream:
    """An incremental detokenizer, which never takes back text that it has returned.

    So it holds back an unfinished character, and any text that may yet become a stop string. With `trim_start`, one
    space at the start of the answer is dropped.
    """

    def __init__(self, token_bytes: Callable[[int], bytes], stop: Sequence[str], *, trim_start: bool = False) -> None:
        self.token_bytes = token_bytes
        self._stop = stop
        self._trim_start = trim_start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped: str | None = None  # the stop string that ended the text, if one did

    def push(self, token: int) -> str:
        return self._release(self._decoder.decode(self.token_bytes(token)))

    def flush(self) -> str:
        """Return the text that was held back. Call this when no more tokens will come."""
        if self.stopped:
            return ""
        return self._release(self._decoder.decode(b"", final=True)) + self._held

    def _release(self, new: str) -> str:
        if self._trim_start and new:
            new = new.removeprefix(" ")
            self._trim_start = False
        if not self._stop:
            return new
        text = self._held + new
        found = [(index, stop) for stop in self._stop if (index := text.find(stop)) >= 0]
        if found:
            end, self.stopped = min(found)
            self._held = ""
            return text[:end]
        safe = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stop))
        self._held = text[safe:]
        return text[:safe]
