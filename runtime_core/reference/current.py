"""What an operation may need beside its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Program, State, host_view
from runtime_core.graph import Node, Step, Weight, ops

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One step through one program."""

    step: Step
    state: State
    program: Program
    values: Callable[[Weight], Array]

    _slots: dict[bool, tuple[Array, list[Array]]] = field(default_factory=dict)

    def slots(self, cache: Node) -> tuple[Array, list[Array]]:
        """The slots of the step's tokens in a cache, and those of each whole sequence. Layers share them."""
        windowed = cache.name in self.program.windowed
        if windowed not in self._slots:
            size = self.program.block_size
            sequences = range(len(self.step.past_lengths))
            whole = [self.step.slots(sequence, size, windowed=windowed) for sequence in sequences]
            self._slots[windowed] = self.step.new_slots(size, windowed=windowed), whole
        return self._slots[windowed]

    def states(self, node: ops.Recurrent) -> Array:
        """The node's buffer, with a row for each slot."""
        floats = self.program.slot_bytes[node.name] // 4
        return np.ndarray((self.state.slots, floats), np.float32, host_view(self.state[node.name]))
