"""The state that the stand-ins for CuPy and the driver share."""

import gc
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from plugins.cuda.tests.standin.emulator import Fault
from plugins.cuda.tests.standin.memory import AddressSpace

INVALID_VALUE, OUT_OF_MEMORY, INVALID_HANDLE, ILLEGAL_ADDRESS = 1, 2, 400, 700
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901


class Refusal(Exception):
    """With CUDA's status, and the rule that was broken."""


def require(condition, rule, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status, rule)


@dataclass
class Card:
    capacity: int = 2**30
    capability: tuple = (9, 0)
    processors: int = 16
    virtual_memory: bool = True
    busy: bool = False
    fault: str = ""  # once a kernel has faulted, every later call fails
    contexts: int = 0  # held through the driver


@dataclass(eq=False)
class Queue:
    """A stream. Nothing runs before someone waits, so a missing synchronisation gives stale data."""

    card: int
    work: list = field(default_factory=list)
    recording: list | None = None
    spoilt: bool = False


@dataclass
class Resource:
    kind: str
    card: int
    nbytes: int = 0  # of the card's memory
    value: object = None


class _Thread(threading.local):
    card = 0
    capturing = None


class Machine:
    def __init__(self, emulator):
        self.emulator, self.space, self.cards = emulator, AddressSpace(), [Card()]
        self.driver_version = 13000
        self.thread = _Thread()
        self.resources = {}  # by handle or address
        self.functions = weakref.WeakValueDictionary()  # by handle
        self.calls, self.kernels = Counter(), Counter()
        self.broken_rules = []  # the plugin may recover from a refusal, but no test expects it to earn one
        self._failures, self._handles = {}, count(1)

    def fail(self, call, status=OUT_OF_MEMORY, *, after=0, times=1):
        """Make a function fail, that many calls from now."""
        first = self.calls[call] + after + 1
        self._failures[call] = status, range(first, first + times)

    def injected(self, call):
        self.calls[call] += 1
        status, when = self._failures.get(call, (0, ()))
        return status if self.calls[call] in when else 0

    def free_bytes(self, card=None):
        card = self.thread.card if card is None else card
        return self.cards[card].capacity - sum(r.nbytes for r in list(self.resources.values()) if r.card == card)

    def held(self, kind=None):
        return [resource for resource in list(self.resources.values()) if kind in (None, resource.kind)]

    def leaks(self):
        if self.resources:
            gc.collect()  # CuPy destroys a stream or a module with its last reference, which a traceback may hold
        return self.held()

    def handles(self, kind):
        return [handle for handle, resource in list(self.resources.items()) if resource.kind == kind]

    def create(self, kind, nbytes=0, value=None, *, place=None):
        require(not nbytes or nbytes <= self.free_bytes(), "", OUT_OF_MEMORY)
        handle = place() if place else next(self._handles)
        self.resources[handle] = Resource(kind, self.thread.card, nbytes, value)
        return handle

    def find(self, kind, handle):
        resource = self.resources.get(handle)
        require(resource and resource.kind == kind, f"{handle} is no live {kind}", INVALID_HANDLE)
        require(resource.card == self.thread.card, f"the {kind} is not of the current device", INVALID_HANDLE)
        return resource

    def destroy(self, kind, handle):
        self.find(kind, handle)
        return self.resources.pop(handle)

    def outside_capture(self, what):
        if queue := self.thread.capturing:
            queue.spoilt = True
            raise Refusal(CAPTURE_UNSUPPORTED, f"{what} during a capture")

    def enqueue(self, stream, work):
        queue = self.find("stream", stream).value
        require(not queue.spoilt, "", CAPTURE_INVALIDATED)
        (queue.work if queue.recording is None else queue.recording).append(work)

    def drain(self, queue):
        card = self.cards[queue.card]
        work, queue.work = queue.work, []
        try:
            for piece in () if card.fault else work:
                piece()
        except Fault as fault:
            card.fault = str(fault)
        require(not card.fault, card.fault, ILLEGAL_ADDRESS)
