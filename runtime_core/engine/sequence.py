"""A sequence of tokens that the engine computes, to generate text or to return logits."""

from abc import ABC, abstractmethod
from array import array
from typing import Any

from numpy.typing import NDArray

from runtime_core.errors import Error


class BlockTable:
    """A sequence's blocks in one KV group, in the order of its tokens."""

    def __init__(self) -> None:
        self.blocks = array("i")
        self.dropped = 0  # how many of the first blocks have been given back, and are 0 in `blocks`


class Sequence(ABC):
    """What the batch scheduler and the block manager know of a request. Subclasses decide what its outputs are for."""

    def __init__(self, tokens: list[int], *, first_wanted: int, output: str) -> None:
        self.tokens = tokens
        self.draft: list[int] = []  # guesses at the next tokens, which the next step verifies
        self.first_wanted = first_wanted  # the first position whose output is still wanted
        self.output = output  # the graph output that it wants
        self.uses_cache = True  # whether it may start from a cached prefix
        self.computed = 0  # tokens whose KV is stored
        self.tables: dict[str, BlockTable] = {}  # by KV group; empty while it is not running
        self.block_keys: list[bytes] = []  # the prefix cache's keys for its first blocks
        self.published = 0  # blocks that have been offered to the prefix cache
        self.finished = False

    @property
    def length(self) -> int:
        """The number of tokens, those of the draft included."""
        return len(self.tokens) + len(self.draft)

    @property
    def pending(self) -> int:
        """The number of tokens that are still to be computed."""
        return self.length - self.computed

    def start(self) -> None:  # noqa: B027
        """Called when the sequence leaves the queue, and again after each preemption."""

    @abstractmethod
    def fit(self, context: int) -> None:
        """Obey this context size from now on. That may finish the sequence."""

    @abstractmethod
    def consume(self, rows: NDArray[Any]) -> None:
        """Take the output of the positions from `first_wanted`. The array is valid only during the call."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def fail(self, error: Error) -> None: ...


class NonFiniteLogits(Exception):
    """Raised by `consume`. The engine fails the sequence with an error that names the model."""
