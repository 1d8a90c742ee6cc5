"""The graphs that check the recurrent operations, and the checks of their slots."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from runtime_core.graph import WEIGHT_TYPES, Graph, Node, Recurrence, Weight, ops
from runtime_core.testing.pair import paired
from runtime_core.testing.subject import Subject, expect
from runtime_core.testing.support import Support, require_support
from runtime_core.testing.tiny import VOCAB_SIZE, random_weight


def _rows(name: str, width: int) -> Node:
    """Random rows for each token, and NaN for one more token after the vocabulary."""
    values = np.vstack([random_weight(name, VOCAB_SIZE, width).to_float(), np.full(width, np.nan)]).astype(np.float16)
    table = Weight(name=name, type=WEIGHT_TYPES["F16"], shape=values.shape, storage=values.tobytes())
    return ops.Embed(name=name, table=table)


def _convolution(taps: int = 4, width: int = 328) -> Node:
    return ops.CausalConv(name="y", x=_rows("x", width), taps=random_weight("taps", taps, width, type_name="F32"))


def _delta(*, tiled: bool = False, key_size: int = 32, value_size: int = 48) -> Node:
    """Two key heads serve six value heads, so that the two orders differ. The bias makes the state fade slowly."""
    return ops.GatedDelta(
        name="y",
        qkv=_rows("qkv", 4 * key_size + 6 * value_size),
        a=_rows("a", 6),
        b=_rows("b", 6),
        rate=random_weight("rate", 6, type_name="F32", mean=-1.5, spread=0.3),
        bias=random_weight("bias", 6, type_name="F32", mean=-4),
        key_heads=2,
        key_size=key_size,
        tiled=tiled,
    )


def _mamba(*, heads: int = 6, head_size: int = 48, groups: int = 2, state_size: int = 32) -> Node:
    """The bias makes the state fade slowly, and the skip is small enough not to hide it."""
    return ops.Mamba2(
        name="y",
        xbc=_rows("xbc", heads * head_size + 2 * groups * state_size),
        dt=_rows("dt", heads),
        rate=random_weight("rate", heads, type_name="F32", mean=-0.5, spread=0.1),
        bias=random_weight("bias", heads, type_name="F32", mean=-3),
        skip=random_weight("skip", heads, type_name="F32", spread=0.3),
        groups=groups,
        state_size=state_size,
    )


RECURRENT_OPERATIONS: dict[str, Callable[[], Node]] = {
    "CausalConv": _convolution,
    "CausalConv with three taps": partial(_convolution, taps=3, width=64),
    "GatedDelta": _delta,
    "GatedDelta with tiled heads": partial(_delta, tiled=True, key_size=128, value_size=128),
    "GatedDelta with a key size of 256": partial(_delta, key_size=256, value_size=16),
    "Mamba2": _mamba,
    "Mamba2 with one group and a state size of 128": partial(_mamba, heads=4, head_size=80, groups=1, state_size=128),
}


def rolls_back(build: Callable[[], Node], subject: Subject) -> Support:
    """Take back some, none and all of the tentative tokens, and keep tokens tentative over several steps."""
    graph = Graph({"y": build()})
    support = require_support(subject, graph)
    with paired(subject, graph) as pair:
        pair.advance([70, 2, 9])
        for counts, tentative, taken_back in [
            ([4, 4, 4], 3, [1, 0, 3]),
            ([1, 1, 1], 0, [0, 0, 0]),
            ([9, 3, 1], 8, [0, 1, 0]),
            ([1, 1, 2], 2, [1, 0, 0]),
            ([1, 1, 1], 8, [0, 2, 1]),
            ([12, 1, 5, 3], 2, [2, 1, 0, 1]),
            ([2, 2, 2, 2], 0, [0, 0, 0, 0]),
        ]:
            pair.advance(counts, tentative=tentative)
            for sequence, count in enumerate(taken_back):
                pair.lengths[sequence] -= count
        first = pair.scheduler.run(pair.last_step)["y"].copy()
        expect((pair.scheduler.run(pair.last_step)["y"] == first).all(), "a step that is run again gives other rows")
    return support


def starts_afresh(build: Callable[[], Node], subject: Subject) -> Support:
    """A slot may hold anything when it is written, and slot 0 stands for zeros whatever it holds."""
    graph = Graph({"y": build()})
    support = require_support(subject, graph)
    with paired(subject, graph) as pair:
        for _ in range(2):  # so that both of each sequence's slots hold NaN
            pair.soil([5, 5, 5], token=VOCAB_SIZE)
        pair.soil([5], token=VOCAB_SIZE)
        zero = np.zeros(1, np.int32)
        pair.runner.run(replace(pair.last_step, recurrence=Recurrence(zero, zero, zero, zero)))  # as padding would
        for counts in ([1, 2, 6], [1, 1, 1], [3, 1, 2]):
            pair.advance(counts, tentative=1)
    return support
