"""Takes the states of `GatedDelta` or `Mamba2` through a step, from their source slots to their targets."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import F32, INT32, Tensor
from runtime_core_cann.lowering import delta_rule
from runtime_core_cann.lowering.delta_rule import Inputs
from runtime_core_cann.lowering.history import History, own_rows
from runtime_core_cann.lowering.layout import Group
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.plan import Plan

_LONGEST_CHUNK = 64
_MOST_STATE_FLOATS = 2**24  # that are advanced together, since scratch holds a few copies of them


def state_name(node: ops.Recurrent) -> str:
    return f"{node.name}.state"


def scan(node: ops.Recurrent, plan: Plan, history: History, inputs: Inputs, key_head_of: Array) -> Tensor:
    """The node's results. Each input has a row for each head of each token, and `key_head_of` is by value head."""
    at_once = max(1, _MOST_STATE_FLOATS // node.state_floats(0))
    groups = (part for group in plan.layout.groups for part in group.split(at_once))
    results = [_Chunks(node, plan, group, history, tuple(key_head_of.tolist())).run(inputs) for group in groups]
    return (plan.concat(results, 0) if len(results) > 1 else results[0]).reshape(*plan.shape_of(node))


class _Chunks:
    """A group's histories, cut into chunks of equal length and ordered as [chunks, sequences, value heads, length]."""

    def __init__(
        self, node: ops.Recurrent, plan: Plan, group: Group, history: History, key_head_of: tuple[int, ...]
    ) -> None:
        self._node, self._plan, self._group, self._history = node, plan, group, history
        self._key_head_of = key_head_of
        longest = history.slot_rows + group.tokens
        count = -(-longest // _LONGEST_CHUNK)
        self._length = -(-longest // count)
        self._shape = count, group.sequences, len(key_head_of), self._length
        self._sequences = np.arange(group.members.stop)[group.members, None, None]
        self._indexes = np.arange(count * self._length).reshape(count, 1, 1, -1)  # in the history

    def run(self, inputs: Inputs) -> Tensor:
        """Advance the group's states, and return a row of results for each of its rows and value heads."""
        node, plan, group = self._node, self._plan, self._group
        sources, targets = (self._slots(name) for name in ("sources", "targets"))
        heads, key_size, value_size = len(self._key_head_of), inputs.k.shape[1], inputs.v.shape[1]
        states = plan.buffer(state_name(node), F32, node.state_floats(0))
        state = plan.take(states, sources).reshape(-1, key_size, value_size)
        by_key_head = max(self._key_head_of) + 1, self._key_head_of
        by_value_head = heads, tuple(range(heads))
        inputs = Inputs(
            self._arrange(inputs.q, *by_key_head, only_in_step=True),
            self._arrange(inputs.k, *by_key_head),
            self._arrange(inputs.v, *by_value_head),
            self._arrange(inputs.log_decay, *by_value_head),
            inputs.beta and self._arrange(inputs.beta, *by_value_head),
        )
        if self._length == 1:
            results, state = delta_rule.one_token(plan, inputs, state)
        else:
            settled = self._mask(with_tentative=False) if self._history.slot_rows else None
            results, state = delta_rule.chunked(plan, inputs, state, self._mask(with_tentative=True), settled)
        plan.call("InplaceIndexCopy", states, 0, targets, state.reshape(group.sequences, -1))
        places = plan.feed(("results", group, self._shape), self._result_places, INT32, group.rows * heads)
        return plan.take(results.reshape(-1, value_size), places)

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
