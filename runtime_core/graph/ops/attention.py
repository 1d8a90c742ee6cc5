"""Attention, its caches, and the rotation of its queries and keys."""

from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.derived import Transposed
from runtime_core.graph.ops.elementwise import Add, Multiply, Scale, ScaleColumns
from runtime_core.graph.ops.node import Node
from runtime_core.graph.ops.rows import Concat, GatherColumns, Linear
from runtime_core.graph.weight import Weight


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RoPE(Node):
    """Rotates value i of each head with value i + head size / 2, by position times `frequencies[i]`."""

    x: Node
    frequencies: NDArray[np.float32] = field(repr=False)

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Rotary(Node):
    """`RoPE` by angles that are given for each row, as for an image's rows and columns.

    A row of `turns` is as wide as a head: the cosine of each pair's angle, and then the sine of each.
    """

    x: Node
    turns: Node

    @property
    def head_size(self) -> int:
        return self.turns.width

    def decompose(self) -> Node:
        name, half = self.name, self.head_size // 2
        index = np.arange(self.width, dtype=np.int32)
        is_first = index % self.head_size < half
        cosines = GatherColumns(name=f"{name}.cosines", x=self.turns, columns=index % half)
        sines = GatherColumns(name=f"{name}.sines", x=self.turns, columns=index % half + half)
        partners = GatherColumns(
            name=f"{name}.partners", x=self.x, columns=np.where(is_first, index + half, index - half)
        )
        signed = ScaleColumns(name=f"{name}.signed", x=partners, factors=np.where(is_first, -1, 1).astype(np.float32))
        kept = Multiply(name=f"{name}.kept", left=self.x, right=cosines)
        return Add(name=name, left=kept, right=Multiply(name=f"{name}.turned", left=signed, right=sines))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class KVWrite(Node):
    """Stores each token's keys and values in this node's own paged cache. Only `Attention` takes it as an input."""

    keys: Node
    values: Node
    head_size: int

    @property
    def heads(self) -> int:
        return self.width // self.head_size


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BaseAttention(Node):
    """The base of the operations that attend to a `KVWrite`. Consecutive query heads share a KV head.

    Several of them may read one cache. None derives from another, so that no plugin mistakes one for `Attention`.
    """

    queries: Node
    cache: KVWrite
    scale: float
    window: int | None = None  # a token sees only the positions less than this far away

    @property
    def heads(self) -> int:
        return self.width // self.cache.head_size

    def __repr__(self) -> str:
        """Name the variant too, since it is the usual reason for a device to refuse attention."""
        return super().__repr__() + (f", with a sliding window of {self.window}" if self.window else "")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Attention(BaseAttention):
    """Attends to the sequence's cache."""

    causal: bool = True  # if not, a token also sees the later tokens of its step

    def __repr__(self) -> str:
        return super().__repr__() + ("" if self.causal else ", not causal")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SinkAttention(BaseAttention):
    """Causal attention whose softmax has one more score for each head, which is not scaled and has no value."""

    sinks: Weight  # float32, one for each query head


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SpanAttention(BaseAttention):
    """Attention that is causal, except for the sequences whose tokens in this step are a span, such as an image.

    Those tokens also see the later ones of the step. `two_way` has one column, which is 1 in every row of such a
    sequence, and 0 in every row of the others.
    """

    two_way: Node

    def decompose(self) -> Node:
        name = self.name
        attend = partial(Attention, queries=self.queries, cache=self.cache, scale=self.scale, window=self.window)
        causal, both_ways = attend(name=f"{name}.causal"), attend(name=f"{name}.both_ways", causal=False)
        chosen = GatherColumns(name=f"{name}.chosen", x=self.two_way, columns=np.zeros(self.width, np.int32))
        change = Add(name=f"{name}.change", left=both_ways, right=Scale(name=f"{name}.undone", x=causal, factor=-1))
        return Add(name=name, left=causal, right=Multiply(name=f"{name}.chosen_change", left=change, right=chosen))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LatentAttention(Node):
    """Causal multi-head latent attention (MLA). Its own paged cache holds each token's `latent` and `rotated_key`.

    For each head, with that head's rows of the two matrices:

        score = scale * ((key_up @ query) . latent + rotated_query . rotated_key)
        result = value_up @ (the softmax-weighted sum of the latents)
    """

    queries: Node  # for each head, the part that has no RoPE
    rotated_queries: Node  # for each head, as wide as `rotated_key`
    latent: Node
    rotated_key: Node  # which all heads share
    key_up: Weight  # [heads * rank, query size]
    value_up: Weight  # [heads * value size, rank]
    scale: float

    @cached_property
    def width(self) -> int:
        return self.value_up.rows

    @property
    def rank(self) -> int:
        return self.latent.width

    @property
    def heads(self) -> int:
        return self.key_up.rows // self.rank

    @property
    def cached_width(self) -> int:
        """The numbers that the cache holds for a token."""
        return self.rank + self.rotated_key.width

    def decompose(self) -> Node:
        """Plain attention, whose cache holds whole keys and values for every head, and is many times as large."""
        name, heads = self.name, self.heads
        plain, rotated, value_size = self.key_up.columns, self.rotated_key.width, self.width // heads
        size = max(plain + rotated, value_size)

        def gather(label: str, x: Node, *runs: tuple[int, int, int]) -> Node:
            """For each head in turn, some runs of columns. A run is its start, its length, and its step by head."""
            parts = [start + np.add.outer(step * np.arange(heads), np.arange(length)) for start, length, step in runs]
            return GatherColumns(name=label, x=x, columns=np.hstack(parts).ravel().astype(np.int32))

        def joined(label: str, left: Node, right: Node, step: int) -> Node:
            both = Concat(name=f"{label}.parts", left=left, right=right)
            return gather(label, both, (0, plain, plain), (left.width, rotated, step), (0, size - plain - rotated, 0))

        queries = joined(f"{name}.queries", self.queries, self.rotated_queries, rotated)
        if size > plain + rotated:  # the padding must add nothing to a score
            is_real = np.arange(queries.width) % size < plain + rotated
            queries = ScaleColumns(name=f"{name}.padded", x=queries, factors=is_real.astype(np.float32))
        keys: Node = Linear(name=f"{name}.plain_keys", x=self.latent, weight=Transposed.of(self.key_up, heads))
        keys = joined(f"{name}.keys", keys, self.rotated_key, 0)
        values: Node = Linear(name=f"{name}.values", x=self.latent, weight=self.value_up)
        if is_padded := size > value_size:
            values = gather(
                f"{name}.padded_values", values, (0, value_size, value_size), *[(0, 1, 0)] * (size - value_size)
            )
        cache = KVWrite(name=f"{name}.kv", keys=keys, values=values, head_size=size)
        attended = Attention(name=f"{name}.wide" if is_padded else name, queries=queries, cache=cache, scale=self.scale)
        return gather(name, attended, (0, value_size, size)) if is_padded else attended
