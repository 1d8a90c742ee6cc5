"""Records the steps that the engine's own `BatchScheduler` makes of seeded traffic. No model runs."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from runtime_core.backend import Limits
from runtime_core.engine.batch_scheduler import BatchScheduler
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.engine.sequence import BlockTable
from runtime_core.scheduler.kv_groups import FULL, ByGroup, make_groups
from runtime_core.tracing.timeline import Timeline

BLOCK = 32


@dataclass(frozen=True)
class Shape:
    """The size of one step: its tokens, its sequences and its longest KV."""

    tokens: int
    sequences: int
    longest: int


@dataclass(eq=False)
class Request:
    """Stands in for the engine's `Sequence`. It finishes when it has `end` tokens."""

    tokens: list[int]
    end: int
    computed: int = 0
    tables: dict[str, BlockTable] = field(default_factory=dict)
    length = property(lambda self: len(self.tokens))
    pending = ready = property(lambda self: len(self.tokens) - self.computed)
    state = None
    spans = ()

    def start(self) -> None:
        pass


@dataclass
class Recording:
    """What `record` saw. It also stands in for the `BlockManager`'s KV storage, so that it sees KV grow."""

    steps: list[Shape] = field(default_factory=list)
    growth: list[int] = field(default_factory=list)  # KV's blocks after each growth
    lives: list[tuple[Request, int]] = field(default_factory=list)  # a request's blocks, as they change; 0 at its end
    max_blocks: ByGroup = field(default_factory=lambda: {FULL: 1025})
    block_size = BLOCK
    kv_groups = make_groups(block_size=BLOCK, window=0, step_tokens=0)
    timeline = Timeline()

    def grow(self, blocks: ByGroup) -> None:
        self.growth.append(blocks[FULL])


def record(*, users: int, steps: int, drafted: Callable[[random.Random], int] = lambda _: 0) -> Recording:
    """Simulate chatting users for that many steps. `drafted` draws the number of draft tokens in a step.

    Each user chats for some turns, with pauses, then starts afresh. Earlier turns count as being in the prefix cache.
    """
    draw = random.Random(f"{users} users")
    recording = Recording()
    batcher = BatchScheduler(Limits(tokens=512, sequences=64), BlockManager(recording))
    histories = [0] * users
    asking = {}
    held = {}
    while len(recording.steps) < steps:
        for user in set(range(users)) - set(asking.values()):
            if not asking or draw.random() < 0.01:
                history = histories[user] if histories[user] < 3000 and draw.random() < 0.8 else 0
                length = history + 1 + min(1000, int(draw.lognormvariate(4, 1)))
                histories[user] = length + 1 + min(600, int(draw.lognormvariate(4.3, 0.8)))
                request = Request([0] * length, end=histories[user], computed=history // BLOCK * BLOCK)
                batcher.waiting.append(request)
                asking[request] = user
        batch = batcher.next_batch()
        longest = max(request.computed + count for request, count in batch)
        recording.steps.append(Shape(sum(count for _, count in batch), len(batch), longest))
        draft = drafted(draw)
        for request, count in batch:
            request.computed += count
            if not request.pending:
                request.tokens += [0] * (1 + draft)
            if len(request.tokens) >= request.end:
                batcher.remove(request)
                del asking[request]
            blocks = len(request.tables[FULL].blocks) if request.tables else 0
            if held.get(request) != blocks:
                held[request] = blocks
                recording.lives.append((request, held[request]))
    return recording
