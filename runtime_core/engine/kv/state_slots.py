"""Decides which slots of recurrent state belong to which sequence, and at which positions states are saved.

KV can be cut back to any length, but a state is valid at one position only. So a cached prefix must end at a saved
state, and states are saved where the next prompt is likely to leave this one.
"""

from collections.abc import Container
from typing import NamedTuple

from runtime_core.engine.kv.block_pool import BlockPool
from runtime_core.engine.sequence import SavedState, Sequence, StateTable

# A chat's next prompt leaves this one within its last few tokens, since templates drop the opening of the thinking.
_PROMPT_TAIL = 16
_LEAST_GAIN = 32  # tokens that a saved state must spare a later prompt, since it costs a slot and perhaps a step
_LEAST_FORK_GAIN = 128  # a fork is less sure to be used again


class _Cached(NamedTuple):
    """What is known of a state in the prefix cache."""

    replayed: int  # as in `SavedState`
    is_fork: bool
    trail: list[bytes]  # of the sequence that saved it


class StateSlots:
    """Gives each running sequence two slots to alternate between, and further ones to save states in if there are any.

    A saved state lies at a block's end, and has that block's key in the prefix cache.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self._cache = pool.prefix_cache
        self._block_size = pool.group.block_size
        self._cached: dict[int, _Cached] = {}  # by slot; stale once a slot is evicted

    def __contains__(self, key: bytes) -> bool:
        return key in self._cache.blocks

    def admit(self, sequence: Sequence, shared_tokens: int) -> bool:
        """Start the sequence from the state at `computed`. An earlier prompt began with its first `shared_tokens`."""
        start = sequence.computed
        keys = sequence.block_keys[: start // self._block_size]
        for key in keys:  # or a long chat would push out the state of the system prompt that it shares with others
            if self._is_fork(key):
                self._cache.release(self._cache.hold(key))
        source = self._cache.hold(keys[-1]) if keys else 0
        known = self._cached[source] if source else _Cached(0, True, [])
        forks = [self._floor(end) for end in (sequence.preamble, shared_tokens) if end >= start + _LEAST_FORK_GAIN]
        stops = self._spaced([*forks, self._floor(len(sequence.tokens) - _PROMPT_TAIL)], after=start)
        sequence.state = StateTable(
            source=source,
            position=start - known.replayed,
            stops=stops,
            forks=[fork for fork in forks if fork in stops],
            trail=keys[-1:],
            superseded=[] if known.is_fork else [key for key in known.trail if key != keys[-1]],
            least_latest=max([start, *stops]) + _LEAST_GAIN,
        )
        return self.pool.extend(sequence.state.spare, 2)

    def advance(self, sequence: Sequence, past: int, position: int) -> None:
        """After a step that began at `past`, make its target, which has the state at `position`, the source."""
        state = sequence.state
        assert state
        if sequence.computed < position:  # the step's result was thrown away, so it will be run again
            return
        written = state.spare.pop()
        self._retire_source(sequence, state, past)
        state.source = written
        state.position = position

    def publish(self, sequence: Sequence) -> None:
        """Put those of the sequence's saved states into the prefix cache whose KV is there."""
        state = sequence.state
        while state and state.saved and state.saved[0].position <= sequence.published * self._block_size:
            saved = state.saved.pop(0)
            key = sequence.block_keys[saved.position // self._block_size - 1]
            is_fork = saved.position in state.forks or self._is_fork(key)
            slot = self.pool.publish(key, saved.slot)
            replayed = saved.replayed if slot == saved.slot else self._cached[slot].replayed
            self._cached[slot] = _Cached(replayed, is_fork, state.trail)
            state.trail.append(key)
            self.pool.evict([old for old in state.superseded if not self._is_fork(old)])
            state.superseded = []
            self.pool.release([slot])

    def release(self, sequence: Sequence) -> None:
        """Take back all of the sequence's slots. The prefix cache is offered the latest state that it saved."""
        state = sequence.state
        if state is None:
            return
        self._retire_source(sequence, state, sequence.computed)
        if state.latest:
            state.saved.append(state.latest)
        self.publish(sequence)
        self.pool.release([*state.spare, *(saved.slot for saved in state.saved)])
        sequence.state = None

    def keep_only(self, keys: Container[bytes]) -> None:
        """Evict the saved states whose KV is no longer under one of these keys."""
        self.pool.evict([key for key in self._cache.blocks if key not in keys])

    def _is_fork(self, key: bytes) -> bool:
        return key in self and self._cached[self._cache.blocks[key]].is_fork

    def _retire_source(self, sequence: Sequence, state: StateTable, reached: int) -> None:
        """Let go of the source, whose tentative tokens were right up to `reached`. It may become a saved state."""
        if not state.source or state.source in self._cache:
            return self.pool.release([state.source])
        end = self._floor(sequence.settled(reached))
        is_wanted = end >= state.position and (end in state.stops or end >= state.least_latest)
        if not (is_wanted and self.pool.max_idle_blocks and self._find_a_spare(state)):
            return state.spare.append(state.source)
        saved = SavedState(state.source, end, end - state.position)
        if end in state.stops:
            state.saved.append(saved)
        else:
            state.latest = saved

    def _find_a_spare(self, state: StateTable) -> bool:
        """Make sure that the next step has a slot to write, although the source is kept. The latest state gives way."""
        if state.latest:
            state.spare.append(state.latest.slot)
        return self.pool.extend(state.spare, 1)

    def _spaced(self, positions: list[int], *, after: int) -> list[int]:
        """The positions that are worth a saved state. Of two near ones the earlier is kept, which serves both."""
        kept = [after]
        for position in sorted(positions) if self.pool.max_idle_blocks else ():
            if position >= kept[-1] + _LEAST_GAIN:
                kept.append(position)
        return kept[1:]

    def _floor(self, position: int) -> int:
        return position - position % self._block_size
