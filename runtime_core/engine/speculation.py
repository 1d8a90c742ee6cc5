"""What the engine asks of speculative decoding. `drafts.speculator` implements it."""

from typing import Protocol

from runtime_core.engine.batch_scheduler import Batch
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.engine.sequence import Sequence
from runtime_core.graph import Outputs
from runtime_core.scheduler.kv_groups import ByGroup


class Speculation(Protocol):
    """Before a step it adds draft tokens to the batch. `Generation.consume` then verifies them."""

    reads: tuple[str, ...]  # further outputs of the model's graph, which `observe` needs
    lookahead: int  # tokens after a position that the draft's KV there depends on, if that lies in the model's blocks

    def extend(self, batch: Batch, blocks: BlockManager, most_tokens: int) -> Batch:
        """Set the sequences' drafts, reserve blocks for them, and return the batch with their tokens counted."""

    def observe(self, batch: Batch, past_lengths: list[int], outputs: Outputs) -> dict[Sequence, int]:
        """Take a step's outputs. Returns, by sequence, the number of tokens that have draft KV, where that matters."""

    def learn(self, seconds: float) -> None:
        """Note which guesses were right, after a step that took this long."""

    def keep_only(self, running: set[Sequence]) -> None:
        """Forget every other sequence."""

    def reset(self, context: int, tokens: ByGroup) -> None:
        """Free the draft's KV. From now on each of its groups may hold this many tokens."""

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None: ...
