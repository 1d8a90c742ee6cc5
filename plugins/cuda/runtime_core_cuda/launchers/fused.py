"""Launches the fusions that `fusion` adds to the core's."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.fusion import AddedEmbedding, AddedNorm, NormedHeads
from runtime_core_cuda.launchers.base import Launcher, Pass, threads_for
from runtime_core_cuda.launchers.operations import embed
from runtime_core_cuda.storage import Storage


class HeadsLauncher(Launcher):
    def __init__(self, heads: NormedHeads, storage: Storage) -> None:
        self.node = rotation = heads.queries.result
        self._cache = heads.cache
        self._operands = heads.operands
        self._struct = structs.Heads(
            cache=structs.Cache(head_size=rotation.head_size),
            query_gain=storage.vector(heads.queries.norm.gain),
            key_gain=storage.vector(heads.keys.norm.gain if heads.keys else None),
            value_gain=storage.vector(heads.value_norm.gain if heads.value_norm else None),
            epsilon=heads.queries.norm.epsilon,
            query_heads=rotation.width // rotation.head_size,
        )
        if isinstance(rotation, ops.RoPE):
            self._struct.frequencies = storage.constant(rotation.frequencies.astype(np.float32))

    def launch(self, current: Pass, rows: int) -> None:
        struct = self._struct
        if self._cache:
            struct.cache = current.cache(self._cache)
        for name, value in self._operands.items():
            setattr(struct, name, current.scratch[value])
        grid = (rows, struct.query_heads + 2 * struct.cache.heads)
        current.gpu.launch("finish_heads", grid, 32, struct, current.arrays)


class AddedNormLauncher(Launcher):
    def __init__(self, fused: AddedNorm, storage: Storage) -> None:
        self.node = fused.result
        self._fused = fused
        self._gain = np.uint64(storage.vector(fused.norm.gain))

    def launch(self, current: Pass, rows: int) -> None:
        x, residual, out = map(current.at, self._fused.values)
        arguments = (x, self._gain, float(self._fused.norm.epsilon), residual, out, self.node.width)
        current.gpu.launch("rms_norm", (rows,), threads_for(self.node.width), *arguments)


class AddedEmbeddingLauncher(Launcher):
    def __init__(self, fused: AddedEmbedding, storage: Storage) -> None:
        self.node = fused.result
        self._added = fused.rows
        self._table = storage.matrix(fused.embedding.table)

    def launch(self, current: Pass, rows: int) -> None:
        embed(current, self._table, rows, self.node, added=current.at(self._added))
