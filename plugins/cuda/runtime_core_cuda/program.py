"""A graph on the GPU: its weights, its scratch, and a launcher for each fused step."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from runtime_core import backend
from runtime_core.backend import Limits, MemoryPool, Projection, Shape, State
from runtime_core.graph import Graph, Node, Outputs, ops
from runtime_core_cuda import packing, structs
from runtime_core_cuda.launchers.attention import AttentionLauncher
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, KV_LAYOUT, Launcher, Pass, rows_of
from runtime_core_cuda.launchers.operations import OperationLauncher
from runtime_core_cuda.launchers.projection import ProjectionLauncher
from runtime_core_cuda.staging import Frame, Staging
from runtime_core_cuda.storage import Storage
from runtime_core_cuda.vendor.gpu import Gpu


class CudaProgram(backend.Program):
    block_size = BLOCK_TOKENS

    def __init__(self, gpu: Gpu, pool: MemoryPool, graph: Graph, limits: Limits, threads: int) -> None:
        self.gpu, self.limits, self._pool, self._graph = gpu, limits, pool, graph
        self.block_bytes = {kv.name: KV_LAYOUT.block_bytes(kv) for kv in graph.find(ops.KVWrite)}
        self.windowed = [cache.name for cache in graph.windows]
        self.staging: Staging | None = None
        self._storage = Storage(gpu, pool, threads)
        try:
            steps = list(_steps(graph))
            self._launchers = [self._launcher(step) for step in steps]
            self._scratch = self._lay_out(steps)
        except BaseException:
            self.close()
            raise
        self.nbytes = self._storage.nbytes

    def frame(self, shape: Shape, context: int) -> Frame:
        if self.staging is None or self.staging.context != context:
            self._drop_staging()
            self.staging = Staging(self.gpu, self._pool, self._graph, self.limits, context)
        return Frame(self.staging, shape, self._scratch)

    def enqueue(self, frame: Frame, state: State) -> Outputs:
        """A whole step, from pinned memory to the arrays returned, which are filled by the next synchronisation."""
        current = Pass(
            gpu=self.gpu,
            shape=frame.shape,
            arrays=frame.arrays,
            state=state,
            windowed=self._graph.windows,
            scratch=self._scratch,
        )
        frame.upload()
        for launcher in self._launchers:
            if rows := rows_of(launcher.node, frame.shape):
                launcher.launch(current, rows)
        return frame.download()

    def close(self) -> None:
        try:
            self._drop_staging()
        finally:
            self._storage.close()

    def _drop_staging(self) -> None:
        staging, self.staging = self.staging, None
        if staging:
            staging.close()

    def _launcher(self, step: Node | Projection) -> Launcher:
        if isinstance(step, Projection):
            return ProjectionLauncher(step, self._storage, self.limits.tokens)
        if isinstance(step, ops.Attention):
            return AttentionLauncher(step, self._storage)
        return OperationLauncher(step, self._storage)

    def _lay_out(self, steps: list[Node | Projection]) -> dict[Hashable, int]:
        """Every executable shares this scratch, since only one runs at a time."""
        sizes: dict[Hashable, int] = {node: 4 * self.limits.tokens * node.width for node in self._graph.nodes}
        uses: list[list[Hashable]] = [[*self._graph.find(ops.Input)]]
        for step, launcher in zip(steps, self._launchers, strict=True):
            sizes |= launcher.temporaries
            uses.append([*backend.values_used(step), *launcher.temporaries])
        offsets, total = backend.plan_scratch([*uses, self._graph.outputs.values()], sizes.__getitem__, alignment=256)
        start = self._storage.allocate(total)
        return {value: start + offset for value, offset in offsets.items()}


def _steps(graph: Graph) -> Iterator[Node | Projection]:
    for step in backend.fuse(graph, pairs=lambda gate, up: packing.bits_of(gate.weight) == packing.bits_of(up.weight)):
        if isinstance(step, Projection):
            for first in range(0, len(step.products), structs.MOST_PRODUCTS):
                yield replace(step, products=step.products[first : first + structs.MOST_PRODUCTS])
        elif not isinstance(step, ops.Input):  # which arrives with the step's arrays
            yield step
