"""Records each decision with its reason: in the log, and on request in a trace file that Perfetto opens."""

import contextlib
import json
import logging
import os
import time
from pathlib import Path
from typing import TextIO

from runtime_core.errors import OptionError

log = logging.getLogger(__name__)

_OPENING = '{"traceEvents": ['


class Timeline:
    """Writes Chrome's trace format, with a track for each device. Events go straight to the file, not to memory."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._file = None if path is None else _create(path)
        self._tracks: dict[str, int] = {}
        self._origin = time.perf_counter()
        self._write({"ph": "M", "name": "process_name", "args": {"name": "runtime-core"}}, before=_OPENING)

    def wants(self, level: int) -> bool:
        """Whether an event of this log level would be recorded anywhere."""
        return self._file is not None or log.isEnabledFor(level)

    def note(
        self, level: int, track: str, name: str, reason: str, *, since: float | None = None, **facts: object
    ) -> None:
        """Record an event. It is an instant, or with `since` a span from that `time.perf_counter()` until now."""
        now = time.perf_counter()
        if log.isEnabledFor(level):
            took = "" if since is None else f" in {1000 * (now - since):.2f} ms"
            log.log(level, "%s on %s%s: %s", " ".join([name, *map(str, facts.values())]), track, took, reason)
        if self._file is None:
            return
        if track not in self._tracks:
            self._tracks[track] = len(self._tracks) + 1
            self._write({"ph": "M", "name": "thread_name", "tid": self._tracks[track], "args": {"name": track}})
        start = now if since is None else since
        extent = {"ph": "i", "s": "t"} if since is None else {"ph": "X", "dur": 1e6 * (now - since)}
        when = {"tid": self._tracks[track], "ts": 1e6 * (start - self._origin), **extent}
        self._write({"name": name, **when, "args": {"reason": reason, **facts}})

    def close(self) -> None:
        self._append("\n]}\n")
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _write(self, event: dict[str, object], before: str = ",") -> None:
        self._append(f"{before}\n{json.dumps({'pid': 1, **event}, default=str)}")

    def _append(self, text: str) -> None:
        if self._file is not None:
            try:
                self._file.write(text)
                self._file.flush()  # Perfetto opens what a killed process left
            except OSError as error:
                log.warning("the trace ends here, since it cannot be written: %s", error.strerror)
                with contextlib.suppress(OSError):
                    self._file.close()
                self._file = None


def _create(given: str | os.PathLike[str]) -> TextIO:
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"trace is {given!r:.60}", remedy="give the path of a file to write")
    path = Path(os.path.expanduser(given))
    try:
        if path.is_file():
            with path.open("rb") as earlier:
                if not _OPENING.encode().startswith(earlier.read(len(_OPENING))):
                    raise OptionError(f"{path} exists and is not a trace", remedy="choose another name for the trace")
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write the trace {path}: {error.strerror}", remedy="choose another path") from error
