"""Lowers `GatedDelta`: prepares its inputs, arranges them by head, and reads and writes its state.

Huawei's aclnnRecurrentGatedDeltaRule keeps the state in BF16, writes one for every token, and takes at most eight
tokens of a sequence. The rule is therefore built from float32 products.
"""

from itertools import accumulate

import numpy as np

from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import F32, INT32, Tensor
from runtime_core_cann.lowering import delta_rule
from runtime_core_cann.lowering.delta_rule import Inputs
from runtime_core_cann.lowering.history import History, own_rows
from runtime_core_cann.lowering.layout import Group
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.weights import constant

_LONGEST_CHUNK = 64
_MOST_STATE_FLOATS = 2**24  # that are advanced together, since scratch holds a few copies of them


def state_name(node: ops.GatedDelta) -> str:
    return f"{node.name}.state"


def gated_delta(node: ops.GatedDelta, plan: Plan, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    key_width = node.key_heads * node.key_size
    q, k, v = _split(qkv, [key_width, key_width, node.width])
    history = History(node, plan.target.tentative)
    if history.slot_rows:
        joined = history.join(plan, plan.concat([qkv.narrow(1, key_width, key_width + node.width), a, b], 1, F32))
        k, v, a, b = _split(joined, [part.shape[1] for part in (k, v, a, b)])
    # softplus(x) is -logsigmoid(-x), and Huawei does not list aclnnSoftplus for the 950.
    softened = plan.apply("LogSigmoid", plan.add(constant(-node.bias.to_float()), a, -1))
    inputs = Inputs(
        q=_unit_heads(node, plan, q, node.key_size**-0.5),
        k=_unit_heads(node, plan, k, 1),
        v=plan.cast(v, F32).reshape(-1, node.value_size),
        log_decay=plan.mul(softened, constant(-node.rate.to_float())).reshape(-1, 1),
        beta=plan.apply("Sigmoid", plan.cast(b, F32)).reshape(-1, 1),
    )
    at_once = max(1, _MOST_STATE_FLOATS // node.state_floats(0))
    groups = (part for group in plan.layout.groups for part in group.split(at_once))
    results = [_Chunks(node, plan, group, history).run(inputs) for group in groups]
    return (plan.concat(results, 0) if len(results) > 1 else results[0]).reshape(*plan.shape_of(node))


def _split(x: Tensor, widths: list[int]) -> list[Tensor]:
    return [x.narrow(1, end - width, width) for end, width in zip(accumulate(widths), widths, strict=True)]


def _unit_heads(node: ops.GatedDelta, plan: Plan, x: Tensor, length: float) -> Tensor:
    """Give each head that length, as a row of its own. RMSNorm takes a mean of squares where the rule takes a sum."""
    size = node.key_size
    return plan.normalise(plan.cast(x, F32), constant(np.full(size, length * size**-0.5)), 1e-6 / size)


class _Chunks:
    """A group's histories, cut into chunks of equal length and ordered as [chunks, sequences, value heads, length]."""

    def __init__(self, node: ops.GatedDelta, plan: Plan, group: Group, history: History) -> None:
        self._node, self._plan, self._group, self._history = node, plan, group, history
        longest = history.slot_rows + group.tokens
        count = -(-longest // _LONGEST_CHUNK)
        self._length = -(-longest // count)
        self._shape = count, group.sequences, node.value_heads, self._length
        self._sequences = np.arange(group.members.stop)[group.members, None, None]
        self._indexes = np.arange(count * self._length).reshape(count, 1, 1, -1)  # in the history

    def run(self, inputs: Inputs) -> Tensor:
        """Advance the group's states, and return a row of results for each of its rows and value heads."""
        node, plan, group = self._node, self._plan, self._group
        sources, targets = (self._slots(name) for name in ("sources", "targets"))
        states = plan.buffer(state_name(node), F32, node.key_size * node.width)
        state = plan.take(states, sources).reshape(-1, node.key_size, node.value_size)
        by_key_head = node.key_heads, tuple(node.key_head_of.tolist())
        by_value_head = node.value_heads, tuple(range(node.value_heads))
        inputs = Inputs(
            self._arrange(inputs.q, *by_key_head, only_in_step=True),
            self._arrange(inputs.k, *by_key_head),
            *(self._arrange(x, *by_value_head) for x in inputs[2:]),
        )
        if self._length == 1:
            results, state = delta_rule.one_token(plan, inputs, state)
        else:
            settled = self._mask(with_tentative=False) if self._history.slot_rows else None
            results, state = delta_rule.chunked(plan, inputs, state, self._mask(with_tentative=True), settled)
        plan.call("InplaceIndexCopy", states, 0, targets, state.reshape(group.sequences, -1))
        places = plan.feed(("results", group, self._shape), self._result_places, INT32, group.rows * node.value_heads)
        return plan.take(results.reshape(-1, node.value_size), places)

    def _slots(self, name: str) -> Tensor:
        group = self._group
        return self._plan.feed(
            (name, group), lambda step: getattr(step.recurrence, name)[group.members], INT32, group.sequences
        )

    def _arrange(self, x: Tensor, heads: int, head_of: tuple[int, ...], *, only_in_step: bool = False) -> Tensor:
        """Gather `x`, which has a row for each head of each token. Replayed tokens have no queries, and need none."""

        def places(step: PaddedStep) -> Array:
            if only_in_step:
                rows = own_rows(step, self._sequences, self._indexes - step.recurrence.replayed[self._sequences])
            else:
                rows = self._history.rows(step, self._sequences, self._indexes)
            return np.asarray(rows * heads + np.array(head_of)[:, None])

        key = "heads", self._group, heads, head_of, only_in_step
        indexes = self._plan.feed(key, places, INT32, int(np.prod(self._shape)))
        return self._plan.take(x, indexes).reshape(-1, self._length, x.shape[1])

    def _mask(self, *, with_tentative: bool) -> Tensor:
        """One for each token of the histories, and zero for their padding."""

        def marks(step: PaddedStep) -> Array:
            ends = step.recurrence.replayed + step.counts - (0 if with_tentative else step.recurrence.tentative)
            return np.broadcast_to(self._indexes < ends[self._sequences], self._shape)

        marked = self._plan.feed(("marks", self._group, self._shape, with_tentative), marks, F32, *self._shape)
        return marked.reshape(-1, self._length, 1)

    def _result_places(self, step: PaddedStep) -> Array:
        """Where the result for each of [sequences, tokens, value heads] lies in the chunks."""
        _, sequences, heads, length = self._shape
        indexes = step.recurrence.replayed[self._sequences] + np.arange(self._group.tokens)[:, None]
        place = indexes // length, np.arange(sequences)[:, None, None], np.arange(heads), indexes % length
        return np.asarray(np.ravel_multi_index(place, self._shape))
