"""Launches the norms that `fusion` joins with what follows them."""

import numpy as np

from runtime_core_cuda import structs
from runtime_core_cuda.fusion import AddedNorm, NormedHeads
from runtime_core_cuda.launchers.base import Launcher, Pass, threads_for
from runtime_core_cuda.storage import Storage


class HeadsLauncher(Launcher):
    def __init__(self, heads: NormedHeads, storage: Storage) -> None:
        self.node = heads.queries
        self._heads = heads
        self._struct = structs.Heads(
            query_gain=storage.vector(heads.query_norm.gain),
            key_gain=storage.vector(heads.key_norm.gain),
            frequencies=storage.constant(heads.queries.frequencies.astype(np.float32)),
            epsilon=heads.query_norm.epsilon,
            query_heads=heads.queries.width // heads.cache.head_size,
        )

    def launch(self, current: Pass, rows: int) -> None:
        struct, cache = self._struct, self._heads.cache
        struct.cache = current.cache(cache)
        struct.queries, struct.keys, struct.values, struct.out = (current.scratch[each] for each in self._heads.values)
        current.gpu.launch("finish_heads", (rows, struct.query_heads + cache.heads), 32, struct, current.arrays)


class AddedNormLauncher(Launcher):
    def __init__(self, fused: AddedNorm, storage: Storage) -> None:
        self.node = fused.result
        self._fused = fused
        self._gain = np.uint64(storage.vector(fused.norm.gain))

    def launch(self, current: Pass, rows: int) -> None:
        x, residual, out = map(current.at, self._fused.values)
        arguments = (x, self._gain, float(self._fused.norm.epsilon), residual, out, self.node.width)
        current.gpu.launch("rms_norm", (rows,), threads_for(self.node.width), *arguments)
