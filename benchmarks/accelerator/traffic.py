"""Counts the bytes that one sequence's decode step must read."""

from typing import NamedTuple

from benchmarks.accelerator.plan import Case
from runtime_core.backend import KVLayout
from runtime_core.formats import open_checkpoint
from runtime_core.graph import ops
from runtime_core.models import Model

_KV = KVLayout(block_size=1, value_bytes=2)


class Traffic(NamedTuple):
    stored: int  # all the weights, for comparison
    fixed: int  # weights as the file stores them, and recurrent state
    caches: list[tuple[int, int | None]]  # each attention layer's bytes for a token, and its window

    @classmethod
    def of(cls, source: str) -> "Traffic":
        """It leaves out the embedding, of which one row is read, and the experts that are not chosen."""
        checkpoint = open_checkpoint(source)
        graph = Model(checkpoint).graph_with_weights(checkpoint)
        fixed = sum(4 * node.state_floats(0) for node in graph.find(ops.Recurrent))
        for node in graph.nodes:
            nbytes = 0 if isinstance(node, ops.Embed) else sum(weight.nbytes for weight in node.weights)
            fixed += nbytes * node.active // len(node.gate) if isinstance(node, ops.Experts) else nbytes
        return cls(graph.nbytes, fixed, [(_KV.token_bytes(x.cache), x.window) for x in graph.find(ops.Attention)])

    def bytes_for(self, case: Case) -> int:
        """The bytes of the case's middle step."""
        depth = case.prompt + case.steps // 2
        return self.fixed + sum(nbytes * min(depth, window or depth) for nbytes, window in self.caches)
