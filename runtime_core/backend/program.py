"""What a backend makes of a graph, and the records that decide whether it may be used again."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from types import MappingProxyType

from runtime_core.backend.memory.allocator import Buffer
from runtime_core.errors import DeviceError
from runtime_core.graph import Outputs, Step


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest step that a program takes."""

    tokens: int
    sequences: int
    tentative: int = 0  # the most tokens of a sequence that a state slot keeps for replay; see `Recurrence`


@dataclass(frozen=True, eq=False, kw_only=True)
class State(Mapping[str, Buffer]):
    """A program's KV buffers by name. The scheduler makes a new one whenever anything in it changes."""

    buffers: Mapping[str, Buffer]
    buffer_ids: tuple[int, ...]  # as the `buffer_id` hook gave them
    blocks: int  # in each buffer, block 0 included
    context: int  # no sequence is longer
    window_blocks: int = 0  # in place of `blocks`, for the buffers in `Program.windowed`
    slots: int = 0  # in place of `blocks`, for the buffers in `Program.slot_bytes`

    def __getitem__(self, name: str) -> Buffer:
        return self.buffers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.buffers)

    def __len__(self) -> int:
        return len(self.buffers)


class Program(ABC):
    """A graph loaded on a device. It owns the prepared weights and is never evicted."""

    limits: Limits
    block_size: int  # tokens in a KV block
    block_bytes: Mapping[str, int]  # the KV buffers that it needs, and one block's size in each
    nbytes: int  # of device memory that it holds
    block_layouts: Mapping[str, Hashable] = MappingProxyType({})  # by buffer, for `Allocator.allocate_as`
    windowed: Collection[str] = ()  # its buffers for `Graph.windows`, if their old blocks may be freed
    slot_bytes: Mapping[str, int] = MappingProxyType({})  # its buffers of recurrent state, and one slot's size in each
    candidates: int = 0  # if positive, a step may name the output CANDIDATES, which has this many logits and their ids
    default_context: int | None = None  # for a device on which every step pays for the whole context

    def warm_up(self) -> None:  # noqa: B027
        """Finish whatever `load_graph` left to be done in the background."""

    @abstractmethod
    def close(self) -> None: ...


class Executable(ABC):
    """A program made ready for one class of steps and bound to buffers. Graph caches hold these."""

    state: State  # what it is bound to
    nbytes: int = 0  # of device memory that closing it gives back
    cacheable: bool = True  # if not, it is closed after one run: a shape that is not worth capturing, or failed to be

    def bind(self, state: State) -> None:
        """Use these KV buffers from now on. Needed only where `check_reuse` may answer REBIND."""
        raise NotImplementedError("check_reuse asked for a rebind, but the executable has no bind()")

    def unbind(self) -> bool:
        """Let go of the KV buffers, which are about to be freed. Return False to have the executable closed instead."""
        return False

    @abstractmethod
    def run(self, step: Step) -> Outputs:
        """The outputs that the step names, as host arrays that stay valid until the next run."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the executable holds."""


_REQUIRED_MEMBERS: dict[type, dict[str, type]] = {
    Program: {"limits": Limits, "block_size": Integral, "block_bytes": Mapping, "nbytes": Real},
    Executable: {"state": State},
}


def check_members(made: object, kind: type[Program | Executable], device: str) -> None:
    """Raise a `DeviceError` that names the first required member which a plugin's program or executable lacks."""
    for name, member_type in _REQUIRED_MEMBERS[kind].items():
        value = getattr(made, name, None)
        if not isinstance(value, member_type) or (name == "block_size" and not value):
            found = f"has no {name}" if value is None else f"has the {name} {value!r:.60}"
            raise DeviceError(
                f"the {kind.__name__} of {device} ({type(made).__name__}) {found}",
                remedy=f"its plugin must set {name} as the hook reference describes",
            )


class Verdict(Enum):
    """What to do with a cached executable before it runs a step."""

    REUSE = "reuse"  # run it as it is
    REBIND = "rebind"  # call its `bind` with the new state first
    REBUILD = "rebuild"  # close it, and compile another


@dataclass(frozen=True, kw_only=True)
class Reuse:
    """The answer of the `check_reuse` hook. The reason goes to the log and the trace."""

    verdict: Verdict
    reason: str = ""


REUSE = Reuse(verdict=Verdict.REUSE)


def rebind_if_changed(executable: Executable, state: State) -> Reuse:
    """The reuse rule of a backend whose executables take any step and any buffers."""
    bound = executable.state
    reason = _what_moved(bound, state) or what_grew(bound, state)
    return Reuse(verdict=Verdict.REBIND, reason=reason) if reason else REUSE


def rebuild_if_moved(executable: Executable, state: State) -> Reuse:
    """The reuse rule of a captured graph, which holds addresses. It outlives a buffer's growth in place."""
    reason = _what_moved(executable.state, state)
    return Reuse(verdict=Verdict.REBUILD, reason=reason) if reason else REUSE


def what_grew(bound: State, state: State) -> str:
    """Describe how the number of blocks or slots has changed since `bound`, or return "" if it has not."""
    if bound.blocks != state.blocks:
        return f"KV went from {bound.blocks} to {state.blocks} blocks"
    if bound.window_blocks != state.window_blocks:
        return f"windowed KV went from {bound.window_blocks} to {state.window_blocks} blocks"
    return f"recurrent state went from {bound.slots} to {state.slots} slots" if bound.slots != state.slots else ""


def _what_moved(bound: State, state: State) -> str:
    if bound.buffer_ids != state.buffer_ids:
        return "the KV buffers were replaced"
    return f"the context went from {bound.context} to {state.context}" if bound.context != state.context else ""
