"""A sequence of tokens that the engine computes, to generate text or to return logits."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from runtime_core.errors import Error


class BlockTable:
    """A sequence's blocks in one KV group, in the order of its tokens."""

    def __init__(self) -> None:
        self.blocks = array("i")
        self.dropped = 0  # how many of the first blocks have been given back, and are 0 in `blocks`


class Span(NamedTuple):
    """Tokens that are placeholders for other rows, such as an image's."""

    start: int
    stop: int
    digest: bytes  # of the content, since the tokens say nothing about it
    whole: bool  # whether its rows see one another, so that they need a step of their own and no prefix may end inside
    content: Any


class SavedState(NamedTuple):
    """The recurrent state at `position`, which is the one in `slot` after `replayed` of its tentative tokens."""

    slot: int
    position: int
    replayed: int


@dataclass(kw_only=True)
class StateTable:
    """A sequence's slots of recurrent state. A step reads `source`, and writes the last of the `spare` ones."""

    source: int  # 0 before the first token; it may belong to the prefix cache
    position: int  # the tokens in the source's state, after which it holds tentative ones
    spare: "array[int]" = field(default_factory=lambda: array("i"))
    stops: list[int]  # the positions at which a step is to end so that the state can be saved, in order
    forks: list[int]  # those of the stops at which other prompts are likely to branch off
    saved: list[SavedState] = field(default_factory=list)  # at the stops, until the prefix cache has their KV
    latest: SavedState | None = None  # at the last block's end that the sequence passed
    trail: list[bytes]  # the keys of the cached states that it began from and saved
    superseded: list[bytes]  # those of the chat's earlier states, which go once it has saved one
    least_latest: int  # an earlier position is too near another saved state to be worth a slot


class Sequence(ABC):
    """What the batch scheduler and the block manager know of a request. Subclasses decide what its outputs are for."""

    def __init__(self, tokens: list[int], *, first_wanted: int, output: str) -> None:
        self.tokens = tokens
        self.spans: list[Span] = []  # in order
        self.lora: tuple[float, ...] = ()  # the scale of each of the model's adapters, if it uses any
        self.draft: list[int] = []  # guesses at the next tokens, which the next step verifies
        self.first_wanted = first_wanted  # the first position whose output is still wanted
        self.output = output  # the graph output that it wants
        self.uses_cache = True  # whether it may start from a cached prefix
        self.computed = 0  # tokens whose KV is stored
        self.tables: dict[str, BlockTable] = {}  # by KV group; empty while it is not running
        self.state: StateTable | None = None  # while it is running, if the model has recurrent layers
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

    @property
    def ready(self) -> int:
        """How many of the pending tokens one step may take: up to a state to be saved, or a whole span's edge."""
        for span in self.spans:
            if span.whole and span.stop > self.computed:
                return (span.start if span.start > self.computed else span.stop) - self.computed
        for stop in self.state.stops if self.state else ():
            if stop > self.computed:
                return stop - self.computed
        return self.pending

    @property
    def preamble(self) -> int:
        """The number of first tokens that other prompts are likely to share, such as a system prompt's."""
        return 0

    @property
    def is_at_a_whole_span(self) -> bool:
        return any(span.whole and span.start == self.computed for span in self.spans)

    def spans_within(self, start: int, stop: int) -> list[Span]:
        """The spans that have a token among these. If there are none, those that a cut at `start` would divide."""
        return [span for span in self.spans if span.start < stop and span.stop > start]

    def settled(self, end: int) -> int:
        """How many of the first `end` tokens are certain, and so not the draft's."""
        return min(end, len(self.tokens))

    def start(self) -> None:  # noqa: B027
        """Called when the sequence leaves the queue, and again after each preemption."""

    def report_progress(self) -> None:  # noqa: B027
        """Called after each of its steps, before `consume`."""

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
