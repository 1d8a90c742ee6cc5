"""A program's memory on the device: its weights, and whatever else it keeps until it closes."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Buffer, MemoryPool, note_loaded, round_up
from runtime_core.graph import Weight
from runtime_core_cuda import packing, structs
from runtime_core_cuda.vendor.gpu import Gpu
from runtime_core_cuda.vendor.memory import address_of

_WEIGHTS_AT_ONCE = 2**20


def matrix_bytes(weight: Weight, count: int = 1) -> dict[str, int]:
    """The bytes of each plane of that many packed matrices, with its alignment, by the plane's name."""
    return {plane: round_up(count * weight.rows * size, 256) for plane, size in packing.row_bytes(weight).items()}


class Storage:
    """Owns a program's buffers. A weight or constant that is used twice, as tied embeddings are, is stored once."""

    def __init__(self, gpu: Gpu, pool: MemoryPool, threads: int) -> None:
        self.gpu = gpu
        self._pool = pool
        self._threads = threads
        self._buffers: list[Buffer] = []
        self._matrices: dict[tuple[Weight, ...], structs.Matrix] = {}
        self._addresses: dict[Hashable, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, nbytes: int) -> int:
        self._buffers.append(self._pool.allocate(nbytes))
        return address_of(self._buffers[-1])

    def keeps_bfloat(self, weight: Weight) -> bool:
        """Whether a matrix stays in BF16, and is multiplied in it. The tensor cores have that type from sm_80."""
        return weight.type.name == "BF16" and self.gpu.architecture >= 80

    def can_pair(self, gate: Weight, up: Weight) -> bool:
        """Whether one kernel can multiply by both matrices, which it must unpack in the same way."""
        traits = (packing.bits_of, packing.is_fp4, self.keeps_bfloat)
        return all(trait(gate) == trait(up) for trait in traits)

    def matrix(self, *weights: Weight) -> structs.Matrix:
        """Upload a matrix, or several of one type and shape as one with all their rows, as experts are."""
        if weights not in self._matrices:
            weight = weights[0]
            sizes = matrix_bytes(weight, len(weights))
            planes = {}
            address = self.allocate(sum(sizes.values()))
            for plane, size in sizes.items():
                planes[plane] = address
                address = address + size
            self._pack_and_upload(weights, planes)
            self._matrices[weights] = structs.Matrix(
                **planes,
                bits=packing.bits_of(weight),
                zero=weight.type.zero,
                groups=packing.PIECE_COLUMNS // (weight.type.group_size or packing.PIECE_COLUMNS),
                chunks=packing.padded_columns(weight) // packing.CHUNK_COLUMNS,
                bfloat=self.keeps_bfloat(weight),
                fp4=packing.is_fp4(weight),
            )
        return self._matrices[weights]

    def vector(self, weight: Weight | None) -> int:
        """Upload a vector as float32, padded like a matrix's row, and return its address. None gives the address 0."""
        if weight is None:
            return 0
        values = weight.to_float().ravel()
        return self.constant(np.pad(values, (0, -len(values) % packing.CHUNK_COLUMNS)))

    def constant(self, values: NDArray[Any], key: Hashable = None) -> int:
        """Upload the values, unless the same are there already, and return their address.

        Memory that kernels will change needs a `key`. It is then shared only with callers that give the same key.
        """
        content = values.tobytes()
        if (key, content) not in self._addresses:
            self._addresses[key, content] = self.allocate(len(content))
            self._upload(self._addresses[key, content], np.ascontiguousarray(values))
        return self._addresses[key, content]

    def close(self) -> None:
        while self._buffers:
            self._pool.free(self._buffers.pop())

    def _pack_and_upload(self, weights: tuple[Weight, ...], planes: dict[str, int]) -> None:
        """Pack the rows on worker threads, and upload them from this thread, the only one that may call the GPU."""
        sizes = packing.row_bytes(weights[0])
        pack = partial(packing.pack, bfloat=self.keeps_bfloat(weights[0]))
        runs = (
            (index, weight, rows) for index, weight in enumerate(weights) for rows in weight.chunks(_WEIGHTS_AT_ONCE)
        )
        with ThreadPoolExecutor(self._threads) as packers:
            while batch := list(islice(runs, 4 * self._threads)):
                results = packers.map(lambda run: pack(*run[1:]), batch)
                for (index, weight, rows), packed in zip(batch, results, strict=True):
                    for plane, values in packed.items():
                        self._upload(planes[plane] + (index * weight.rows + rows.start) * sizes[plane], values)
        for weight in weights:
            weight.release_pages()
            note_loaded(weight)

    def _upload(self, address: int, values: NDArray[Any]) -> None:
        self.gpu.copy(address, values.ctypes.data, values.nbytes)
        self.gpu.synchronize()
