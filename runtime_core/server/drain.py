"""Graceful shutdown: new requests are refused, and running ones have until a deadline to finish."""

import math
import time

from runtime_core.server.failures import Failure


class Drain:
    """The shutdown's deadline. Any thread may call `begin`; the other methods raise a 503 when their time has come."""

    def __init__(self) -> None:
        self._deadline = math.inf

    def begin(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def refuse_new_work(self) -> None:
        if self._deadline < math.inf:
            raise Failure(503, "the server is shutting down", remedy="try another, or again later")

    def end_late_work(self) -> None:
        if time.monotonic() >= self._deadline:
            raise Failure(503, "the server shut down before the answer was finished", remedy="ask again")
