"""Runs `trees.py` in a process of its own.

In a thread, parsing would take the interpreter's lock from the engine, and a stalled lexer could not be interrupted.
"""

import atexit
import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

from runtime_core import Error
from runtime_core.server.failures import Failure
from runtime_core.server.tasks import in_own_thread

MAX_CHARACTERS = 200_000
MAX_WAITING = 16  # texts
WAIT_SECONDS = 10  # for one text; the process also limits its own CPU time, except on Windows

_COMMAND = [sys.executable, str(Path(__file__).with_name("trees.py"))]


class Renderer:
    """Renders one text at a time. Its process starts with the first text, and ends with the server's."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()
        self._places = threading.Semaphore(MAX_WAITING)
        atexit.register(self.close)

    async def render(self, text: str) -> bytes:
        """Return the JSON of `trees.document`."""
        if not self._places.acquire(blocking=False):
            raise Failure(429, f"{MAX_WAITING} texts are waiting to be formatted", remedy="try again shortly")
        try:
            reply = await in_own_thread(self._exchange, json.dumps(text).encode())
        finally:
            self._places.release()
        if not reply:
            raise Error("the process that formats text ended or got stuck", remedy="reload the page to try again")
        if not reply.startswith(b"{"):
            raise Failure(400, "the text is too costly to format", remedy="show it as it is")
        return reply

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _exchange(self, line: bytes) -> bytes:
        """Send a line and return the reply, which is empty if the process ended first."""
        with self._turn:
            if not self._process or self._process.poll() is not None:
                self.close()
                pipe = subprocess.PIPE  # and a session of its own, so that Ctrl-C reaches only the server
                self._process = subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True)
            process = self._process
            assert process.stdin
            assert process.stdout
            deadline = threading.Timer(WAIT_SECONDS, process.kill)
            deadline.start()
            try:
                with contextlib.suppress(OSError):
                    process.stdin.write(line + b"\n")
                    process.stdin.flush()
                    if (reply := process.stdout.readline()).endswith(b"\n"):
                        return reply
            finally:
                deadline.cancel()
            self.close()
            return b""
