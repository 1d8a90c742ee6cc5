"""A graph loaded on the GPU."""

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
    """A graph's weights and scratch on the GPU, with a launcher for each stage: a node or a fused projection."""

    block_size = BLOCK_TOKENS

    def __init__(self, gpu: Gpu, pool: MemoryPool, graph: Graph, limits: Limits, threads: int) -> None:
        self.gpu = gpu
        self.limits = limits
        self._pool = pool
        self._graph = graph
        self.block_bytes = {kv.name: KV_LAYOUT.block_bytes(kv) for kv in graph.find(ops.KVWrite)}
        self.windowed = [cache.name for cache in graph.windows]
        self.staging: Staging | None = None
        self._storage = Storage(gpu, pool, threads)
        try:
            stages = list(_fused_stages(graph))
            self._launchers = [self._make_launcher(stage) for stage in stages]
            self._scratch = self._allocate_scratch(stages)
        except BaseException:
            self.close()
            raise
        self.nbytes = self._storage.nbytes

    def frame(self, shape: Shape, context: int) -> Frame:
        """Lay out the staging buffers for steps of this shape. A change of context size replaces the buffers."""
        if self.staging is None or self.staging.context != context:
            self._drop_staging()
            self.staging = Staging(self.gpu, self._pool, self._graph, self.limits, context)
        return Frame(self.staging, shape, self._scratch)

    def enqueue(self, frame: Frame, state: State) -> Outputs:
        """Queue a whole step: the upload from pinned memory, the kernels and the download.

        The arrays that are returned hold the outputs only after the GPU is synchronised.
        """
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
        staging = self.staging
        self.staging = None
        if staging:
            staging.close()

    def _make_launcher(self, stage: Node | Projection) -> Launcher:
        if isinstance(stage, Projection):
            return ProjectionLauncher(stage, self._storage, self.limits.tokens)
        if isinstance(stage, ops.Attention):
            return AttentionLauncher(stage, self._storage)
        return OperationLauncher(stage, self._storage)

    def _allocate_scratch(self, stages: list[Node | Projection]) -> dict[Hashable, int]:
        """Allocate scratch and return each value's address. Executables share it, since only one runs at a time."""
        sizes: dict[Hashable, int] = {node: 4 * self.limits.tokens * node.width for node in self._graph.nodes}
        uses: list[list[Hashable]] = [[*self._graph.find(ops.Input)]]
        for stage, launcher in zip(stages, self._launchers, strict=True):
            sizes |= launcher.temporaries
            uses.append([*backend.values_used(stage), *launcher.temporaries])
        offsets, total = backend.plan_scratch([*uses, self._graph.outputs.values()], sizes.__getitem__, alignment=256)
        start = self._storage.allocate(total)
        return {value: start + offset for value, offset in offsets.items()}


def _fused_stages(graph: Graph) -> Iterator[Node | Projection]:
    """Fuse the graph, and split each projection that has more products than one kernel takes."""
    for stage in backend.fuse(graph, pairs=lambda gate, up: packing.bits_of(gate.weight) == packing.bits_of(up.weight)):
        if isinstance(stage, Projection):
            for first in range(0, len(stage.products), structs.MOST_PRODUCTS):
                yield replace(stage, products=stage.products[first : first + structs.MOST_PRODUCTS])
        elif not isinstance(stage, ops.Input):  # an input needs no kernel, since it is uploaded with the step's arrays
            yield stage
