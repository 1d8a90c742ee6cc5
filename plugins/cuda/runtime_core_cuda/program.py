"""A graph loaded on the GPU."""

from collections.abc import Hashable

import numpy as np

from runtime_core import backend
from runtime_core.backend import Limits, MemoryPool, Projection, Shape, State
from runtime_core.graph import CANDIDATES, LOGITS, Graph, ops
from runtime_core_cuda import fusion
from runtime_core_cuda.launchers.attention import AttentionLauncher
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, KV_LAYOUT, Launcher, Pass, rows_of, threads_for
from runtime_core_cuda.launchers.experts import ExpertsLauncher, RouterLauncher
from runtime_core_cuda.launchers.fused import AddedEmbeddingLauncher, AddedNormLauncher, HeadsLauncher
from runtime_core_cuda.launchers.latent import LatentLauncher
from runtime_core_cuda.launchers.operations import OperationLauncher
from runtime_core_cuda.launchers.projection import ProjectionLauncher
from runtime_core_cuda.launchers.recurrent import ConvolutionLauncher, DeltaLauncher, MambaLauncher
from runtime_core_cuda.staging import Frame, Output, Staging
from runtime_core_cuda.storage import Storage
from runtime_core_cuda.vendor.gpu import Gpu

_CANDIDATES = 128  # above the top_k that any family recommends


class CudaProgram(backend.Program):
    """A graph's weights and scratch on the GPU, with a launcher for each of its stages."""

    block_size = BLOCK_TOKENS

    def __init__(self, gpu: Gpu, pool: MemoryPool, graph: Graph, limits: Limits, threads: int) -> None:
        self.gpu = gpu
        self.limits = limits
        self._pool = pool
        self._graph = graph
        self.block_bytes = {node.name: nbytes for node in graph.nodes if (nbytes := KV_LAYOUT.block_bytes(node))}
        self.windowed = [cache.name for cache in graph.windows]
        self.slot_bytes = {node.name: 4 * node.state_floats(limits.tentative) for node in graph.find(ops.Recurrent)}
        self.candidates = min(_CANDIDATES, graph.outputs[LOGITS].width) if LOGITS in graph.outputs else 0
        self.staging: Staging | None = None
        self._storage = Storage(gpu, pool, threads)
        try:
            stages = list(fusion.stages_of(graph, self._storage))
            self._launchers = [self._make_launcher(stage) for stage in stages]
            self._scratch = self._allocate_scratch(stages)
        except BaseException:
            self.close()
            raise
        self.nbytes = self._storage.nbytes

    def frame(self, shape: Shape, context: int, *, is_long_prefill: bool) -> Frame:
        """Lay out the staging buffers for steps of this shape. A change of context size replaces the buffers."""
        if self.staging is None or self.staging.context != context:
            self._drop_staging()
            self.staging = Staging(self.gpu, self._pool, self._graph, self._outputs(), self.limits, context)
        return Frame(self.staging, shape, self._scratch, is_long_prefill=is_long_prefill)

    def enqueue(self, frame: Frame, state: State) -> None:
        """Queue a whole step: the upload from pinned memory, the kernels and the download."""
        current = Pass(
            gpu=self.gpu,
            shape=frame.shape,
            is_long_prefill=frame.is_long_prefill,
            arrays=frame.arrays,
            state=state,
            windowed=self._graph.windows,
            scratch=frame.addresses,
        )
        frame.upload()
        for launcher in self._launchers:
            if rows := rows_of(launcher.node, frame.shape):
                launcher.launch(current, rows)
        if CANDIDATES in frame.shape.outputs and (rows := rows_of(logits := self._graph.outputs[LOGITS], frame.shape)):
            arguments = (current.at(logits), logits.width, self.candidates, current.at(CANDIDATES))
            self.gpu.launch("top_k", (rows,), threads_for(logits.width // 8 + 1, 1024), *arguments)
        frame.download()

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

    def _outputs(self) -> dict[str, Output]:
        outputs = {}
        for name, node in self._graph.outputs.items():
            row, kind = ((), np.int32) if isinstance(node, ops.Argmax) else ((node.width,), np.float32)
            outputs[name] = Output(node, node, row, kind)
        if self.candidates:
            outputs[CANDIDATES] = outputs[LOGITS]._replace(value=CANDIDATES, row=(2, self.candidates))
        return outputs

    def _make_launcher(self, stage: fusion.Stage) -> Launcher:
        storage = self._storage
        match stage:
            case Projection():
                return ProjectionLauncher(stage, storage, self.limits.tokens)
            case fusion.NormedHeads():
                return HeadsLauncher(stage, storage)
            case fusion.AddedNorm():
                return AddedNormLauncher(stage, storage)
            case fusion.AddedEmbedding():
                return AddedEmbeddingLauncher(stage, storage)
            case ops.BaseAttention():
                return AttentionLauncher(stage, storage)
            case ops.LatentAttention():
                return LatentLauncher(stage, storage, self.limits.tokens)
            case ops.SoftmaxRouter() | ops.SigmoidRouter():
                return RouterLauncher(stage, storage)
            case ops.BaseExperts():
                return ExpertsLauncher(stage, storage, self.limits.tokens)
            case ops.CausalConv():
                return ConvolutionLauncher(stage, storage, self.limits.tentative)
            case ops.GatedDelta():
                return DeltaLauncher(stage, storage, self.limits.tentative)
            case ops.Mamba2():
                return MambaLauncher(stage, storage, self.limits.tentative)
        return OperationLauncher(stage, storage)

    def _allocate_scratch(self, stages: list[fusion.Stage]) -> dict[Hashable, int]:
        """Allocate scratch and return each value's address. Executables share it, since only one runs at a time."""
        sizes: dict[Hashable, int] = {node: 4 * self.limits.tokens * node.width for node in self._graph.nodes}
        sizes[CANDIDATES] = 8 * self.limits.tokens * self.candidates
        uses: list[list[Hashable]] = []
        for stage, launcher in zip(stages, self._launchers, strict=True):
            sizes |= launcher.temporaries
            uses.append([*fusion.values_used(stage), *launcher.temporaries])
        uses.append([*self._graph.outputs.values(), CANDIDATES])
        uses = [[value for value in used if not isinstance(value, ops.Input)] for used in uses]  # those lie in staging
        offsets, total = backend.plan_scratch(uses, sizes.__getitem__, alignment=256)
        start = self._storage.allocate(total)
        return {value: start + offset for value, offset in offsets.items()}
