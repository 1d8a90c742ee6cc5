"""The input rows that a recurrent operation keeps from step to step, and `CausalConv`, whose state is nothing else."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import F32, INT32, Tensor
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.weights import dense


class History:
    """A slot holds the `reach` rows that are still needed from before the tentative tokens, and then those tokens'.

    A sequence's history is the first of these, then its replayed rows, and then its rows in the step.
    """

    def __init__(self, node: ops.Recurrent, tentative: int) -> None:
        self.name = f"{node.name}.rows"
        self.reach = node.taps.rows - 1 if isinstance(node, ops.CausalConv) else 0
        self.slot_rows = self.reach + tentative

    def join(self, plan: Plan, x: Tensor) -> Tensor:
        """Return every sequence's source rows with `x` below them, and write the targets' rows."""
        within = np.arange(self.slot_rows)

        def in_slots(slots: Array) -> Array:
            return np.asarray(slots[:, None] * self.slot_rows + within)

        def kept(step: PaddedStep) -> Array:
            settled = step.recurrence.replayed + step.counts - step.recurrence.tentative
            return self.rows(step, np.arange(len(settled))[:, None], settled[:, None] + within)

        fills = {
            "source rows": lambda step: in_slots(step.recurrence.sources),
            "target rows": lambda step: in_slots(step.recurrence.targets),
            "kept rows": kept,
        }
        count = plan.layout.sequences * self.slot_rows
        sources, targets, rows = (plan.feed((name, self.reach), fill, INT32, count) for name, fill in fills.items())
        slots = plan.buffer(self.name, F32, x.shape[1])
        joined = plan.concat([plan.take(slots, sources), x], 0)
        plan.call("InplaceIndexCopy", slots, 0, targets, plan.take(joined, rows))
        return joined

    def rows(self, step: PaddedStep, sequences: Array, indexes: Array) -> Array:
        """Where `join` puts these rows of these sequences' histories. Beyond its end a history repeats its last row."""
        in_step = indexes - self.reach - step.recurrence.replayed[sequences]
        own = len(step.counts) * self.slot_rows + own_rows(step, sequences, in_step)
        return np.where(in_step < 0, sequences * self.slot_rows + indexes, own)


def own_rows(step: PaddedStep, sequences: Array, indexes: Array) -> Array:
    """The layout's rows for these tokens of the sequences, or for the nearest that exist: padding may hold NaN."""
    return np.asarray(step.first_rows[sequences] + np.maximum(0, np.minimum(indexes, step.counts[sequences] - 1)))


def causal_conv(node: ops.CausalConv, plan: Plan, x: Tensor) -> Tensor:
    history = History(node, plan.target.tentative)
    tokens, taps = plan.layout.tokens, node.taps.rows

    def windows(step: PaddedStep) -> Array:
        sequences = np.arange(len(step.counts)).repeat(step.sequence_rows)[:, None]
        first = np.arange(tokens)[:, None] - step.first_rows[sequences] + step.recurrence.replayed[sequences]
        return history.rows(step, sequences, first + np.arange(taps))

    rows = plan.take(history.join(plan, x), plan.feed(("windows", taps), windows, INT32, tokens * taps))
    return plan.sum(plan.mul(rows.reshape(tokens, taps, -1), dense(node.taps, F32)), 1).reshape(tokens, -1)
