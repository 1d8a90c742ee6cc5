"""The buffers of recurrent state, and the host's work on them in each step.

OpenVINO's kernels take a table that holds only states, so the inputs of tentative tokens lie in a second buffer.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import State, host_view
from runtime_core.graph import Graph, Recurrence, Step, ops
from runtime_core_openvino.vendor import ov

SEQUENCE_INPUTS = tuple(
    f"slots.{name}" for name in ("begins", "indices", "indices_begins", "past_lengths", "cache_intervals")
)
REPLAY_INPUTS = tuple(f"slots.{name}" for name in ("replayed", "order", "own", "kept"))
SCAN_INPUTS = tuple(f"scan.{name}" for name in (*SEQUENCE_INPUTS, "order", "own"))


@dataclass(frozen=True)
class Table:
    """A float32 buffer with an entry for each slot. The model's parameter for it has the same name."""

    name: str
    shape: tuple[int, ...]  # of one slot


class SlotLayout:
    """The tables of a graph's recurrent nodes, whose slots have room for `tentative` tokens."""

    def __init__(self, graph: Graph, tentative: int) -> None:
        nodes = graph.find(ops.Recurrent)
        self.tentative = tentative if nodes else 0
        self.scans_twice = bool(self.tentative and graph.find(ops.Mamba2))  # see `_scan_inputs`
        self.states = {node: Table(f"state.{index}", _state_shape(node)) for index, node in enumerate(nodes)}
        self.inputs = {
            node: Table(f"tentative.{index}", (tentative, node.state_floats(1) - node.state_floats(0)))
            for index, node in enumerate(nodes)
            if tentative
        }
        self.tables = [*self.states.values(), *self.inputs.values()]
        self.slot_bytes = {table.name: 4 * int(np.prod(table.shape)) for table in self.tables}


class Slots:
    """Binds the tables to an infer request, and does before and after each run what OpenVINO's kernels do not."""

    def __init__(self, layout: SlotLayout, state: State, request: Any) -> None:
        self._tentative = layout.tentative
        self._scans_twice = layout.scans_twice
        self._request = request
        arrays = {
            table: host_view(state[table.name]).view(np.float32).reshape(-1, *table.shape) for table in layout.tables
        }
        for table, array in arrays.items():
            request.set_tensor(table.name, ov.Tensor(array, shared_memory=True))
        self._states = [arrays[table] for table in layout.states.values()]
        self._inputs = [arrays[table].reshape(-1, table.shape[1]) for table in layout.inputs.values()]

    def prepare(self, step: Step) -> dict[str, NDArray[Any]]:
        """Clear slot 0 if the step reads it, and return the values of the parameters that describe the step."""
        assert step.recurrence
        sources, targets, replayed, tentative = step.recurrence
        if not sources.all():
            for states in self._states:
                states[0] = 0
        begins = step.starts + np.concatenate([[0], replayed.cumsum()])
        # The kernels save a state after every interval, but only into as many slots as they are given, which is one.
        intervals = np.maximum(np.diff(begins) - tentative, 1)
        indices = np.stack([sources, targets], axis=1).ravel()
        values = (begins, indices, 2 * np.arange(len(begins)), np.zeros_like(sources), intervals)
        inputs: dict[str, Any] = dict(zip(SEQUENCE_INPUTS, values, strict=True))
        if self._tentative:
            inputs |= zip(REPLAY_INPUTS, self._replay_rows(step.recurrence, begins), strict=True)
        if self._scans_twice:
            inputs |= zip(SCAN_INPUTS, _scan_inputs(step.recurrence, begins), strict=True)
        return {name: value.astype(np.int32) for name, value in inputs.items()}

    def finish(self, step: Step, first_result: int) -> None:
        """Store the tentative tokens' inputs, which are the model's results from `first_result` on."""
        assert step.recurrence
        sources, targets, replayed, tentative = step.recurrence
        if not tentative.any():
            return
        rows = _runs(targets * self._tentative, tentative)
        for index, inputs in enumerate(self._inputs, first_result):
            inputs[rows] = self._request.get_output_tensor(index).data
        # The kernels cannot save the state before a sequence's first token.
        for sequence in np.flatnonzero(tentative == replayed + np.diff(step.starts)):
            for states in self._states:
                states[targets[sequence]] = states[sources[sequence]]

    def _replay_rows(self, recurrence: Recurrence, begins: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """The values of `REPLAY_INPUTS`. The kernels see each sequence's replayed tokens, and then its own."""
        sources, _, replayed, tentative = recurrence
        own = _runs(begins[:-1] + replayed, np.diff(begins) - replayed)
        order = np.argsort(np.concatenate([own, _runs(begins[:-1], replayed)]))
        return _runs(sources * self._tentative, replayed), order, own, _runs(begins[1:] - tentative, tentative)


def _scan_inputs(recurrence: Recurrence, begins: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """The values of `SCAN_INPUTS`, for a kernel that insists on saving the state after a sequence's last token.

    Each sequence is given as two. The first has the settled tokens, and saves its state. The second has all the tokens
    if any is tentative, and saves nothing.
    """
    sources, targets, replayed, tentative = recurrence
    totals = np.diff(begins)
    lengths = np.stack([totals - tentative, np.where(tentative, totals, 0)], axis=1)
    own_begins = np.concatenate([[0], lengths.cumsum()])
    indices = np.stack([sources, targets] * 2, axis=1).ravel()
    intervals = (lengths * [1, 0]).ravel()
    sequences = own_begins, indices, 2 * np.arange(len(own_begins)), np.zeros_like(intervals), intervals
    counts = totals - replayed
    return *sequences, _runs(begins[:-1].repeat(2), lengths.ravel()), _runs(own_begins[2::2] - counts, counts)


def _state_shape(node: ops.Recurrent) -> tuple[int, ...]:
    if isinstance(node, ops.CausalConv):
        return node.width, node.taps.rows  # the kernel keeps one row more than the taps will reach again
    if isinstance(node, ops.Mamba2):
        return node.heads, node.head_size, node.state_size
    assert isinstance(node, ops.GatedDelta)
    return node.value_heads, node.value_size, node.key_size


def _runs(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """The ranges with these starts and lengths, end to end."""
    return np.asarray(np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts))
