"""The two ways to run a plan: operator by operator, or captured once and replayed."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Buffer, Executable, State
from runtime_core.errors import DeviceError
from runtime_core.graph import Outputs, Step, ops
from runtime_core_cann.ascendcl.aclnn import Launcher
from runtime_core_cann.ascendcl.prototypes import CAPTURE
from runtime_core_cann.ascendcl.tensor import Tensor
from runtime_core_cann.lowering.layout import Layout, extent
from runtime_core_cann.lowering.padded_step import PaddedStep
from runtime_core_cann.lowering.weights import Resident
from runtime_core_cann.memory import address_of
from runtime_core_cann.program import CannProgram


class Eager(Executable):
    """Runs a plan by calling each operator from Python.

    It owns its scratch and workspace until it is closed, so no other executable can change their addresses.
    """

    cacheable = False

    def __init__(self, program: CannProgram, layout: Layout, state: State) -> None:
        self.state = state
        self._layout = layout
        self.extent = extent(state)
        self._program = program
        self._stream = program.stream
        self._pool = program.pool
        self._plan = program.plan(layout, self.extent)
        self._workspace: Buffer | None = None
        self._scratch = self._pool.allocate(self._plan.scratch_bytes)

    def run(self, step: Step) -> Outputs:
        padded = PaddedStep(step, self._layout)
        if self._plan.feeds:  # a plan without feeds has nothing to compute for this step
            self._stream.upload(address_of(self._scratch), self._plan.pack_feeds(padded))
            for name, offset, nbytes in self._program.stale_bytes(padded):
                self._stream.zero(self._locate(name) + offset, nbytes)
            self._launch()
            self._stream.synchronize()
        return {name: self._output(name, padded) for name in step.outputs}

    def close(self) -> None:
        self._free_workspace()
        self._pool.free(self._scratch)

    def _launch(self) -> None:
        Launcher(self._stream, self._locate, self._grow_workspace).launch(self._plan.calls)

    def _locate(self, memory: Hashable) -> int:
        """The address of a tensor's memory: a resident, the name of a buffer of state, or a value's number."""
        if isinstance(memory, Resident):
            return address_of(self._program.residents.buffers[memory])
        if isinstance(memory, str):
            return address_of(self.state[memory])
        return address_of(self._scratch) + self._plan.offsets[memory]

    def _grow_workspace(self, nbytes: int) -> int:
        """Return the address of a workspace of at least `nbytes`, replacing the current one if it is too small.

        Queued work may still use the old workspace. That is safe, because the pool waits for queued work before any
        memory goes back to the device.
        """
        if self._workspace is None or self._workspace.nbytes < nbytes:
            self._free_workspace()
            self._plan.workspace_bytes = max(nbytes, self._plan.workspace_bytes)
            self._workspace = self._pool.allocate(self._plan.workspace_bytes)
        return address_of(self._workspace)

    def _free_workspace(self) -> None:
        if self._workspace is not None:
            self._pool.free(self._workspace)
            self._workspace = None

    def _output(self, name: str, padded: PaddedStep) -> NDArray[Any]:
        node = self._program.graph.outputs[name]
        if node.selected and not self._layout.rows:
            return np.empty(0, np.int32) if isinstance(node, ops.Argmax) else np.empty((0, node.width), np.float32)
        values = [self._download(tensor, padded, node.selected) for tensor in self._plan.outputs[name]]
        if isinstance(node, ops.Argmax):
            best, sums = values
            return np.where(np.isfinite(sums), best, np.int32(-1))
        return values[0]

    def _download(self, tensor: Tensor, padded: PaddedStep, selected: bool) -> NDArray[Any]:
        rows = len(padded.step.rows) if selected else tensor.shape[0]
        values = np.empty((rows, *tensor.shape[1:]), tensor.dtype.on_host)
        self._stream.download(self._locate(tensor.memory), values)
        return values if selected else values[padded.places]


class Captured(Eager):
    """Records a plan as a graph when it is created, and replays the graph for each step.

    Everything that differs between those steps, sequence lengths included, is data that is uploaded to its scratch.
    """

    cacheable = True

    def __init__(self, program: CannProgram, layout: Layout, state: State, step: Step) -> None:
        program.stream.binding.require(CAPTURE)
        super().__init__(program, layout, state)
        self._recording: int | None = None
        try:
            # Nothing may be loaded or allocated during a capture, so one eager run first loads the kernels and sizes
            # the workspace. It writes only the KV that the step is about to write anyway.
            self.run(step)
            launcher = Launcher(self._stream, self._locate, self._fixed_workspace)
            self._recording = self._stream.capture(lambda: launcher.launch(self._plan.calls))
        except BaseException:
            self.close()
            raise
        self.nbytes = self._scratch.nbytes + (self._workspace.nbytes if self._workspace else 0)

    def close(self) -> None:
        try:
            if self._recording is not None:
                self._stream.synchronize()  # an interrupted step may have left the graph running
                self._stream.call("aclmdlRIDestroy", self._recording)
        finally:
            super().close()

    def _launch(self) -> None:
        if self._recording is None:
            super()._launch()
        else:
            self._stream.call("aclmdlRIExecuteAsync", self._recording, self._stream.handle)

    def _fixed_workspace(self, nbytes: int) -> int:
        if self._workspace is None or self._workspace.nbytes < nbytes:
            raise DeviceError("an operator wants more workspace in a capture than outside it", remedy="use graphs=off")
        return address_of(self._workspace)
