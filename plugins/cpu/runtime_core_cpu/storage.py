"""A program's memory: packed weights, small constants and scratch."""

import contextlib
import mmap
from collections.abc import Container, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime_core.backend import Buffer, MemoryPool, host_view, note_loaded
from runtime_core.graph import Weight, WeightType
from runtime_core_cpu import packing, structs
from runtime_core_cpu.numa import Region
from runtime_core_cpu.settings import Settings
from runtime_core_cpu.threads import Threads


def address_of(buffer: Buffer) -> int:
    return int(host_view(buffer).ctypes.data)


class Storage:
    """Owns a program's buffers. A weight or constant that is used twice, as tied embeddings are, is stored once."""

    def __init__(self, settings: Settings, pool: MemoryPool, threads: Threads) -> None:
        self._settings = settings
        self._pool = pool
        self._threads = threads
        self._buffers: list[Buffer] = []
        self._addresses: dict[Weight | bytes, int] = {}
        self.unpacked: dict[Weight, int] = {}  # those that `pack` left for later, with their addresses

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(self._pool.allocate(nbytes))
        return self._buffers[-1]

    def pack(self, jobs: Sequence[Sequence[Weight]], *, may_wait: Container[Weight]) -> None:
        """Pack the weights end to end in one buffer, in the order of use. Threads share out each job's rows.

        Huge pages can then hold them, and a step reads through memory without a jump.
        """
        weights = (weight for job in jobs for weight in job)
        sizes = {weight: self._settings.isa.packed_bytes(self._settings.describe(weight)) for weight in weights}
        buffer = self.allocate(sum(size + -size % 64 for size in sizes.values()))
        _ask_for_huge_pages(buffer)
        address = address_of(buffer)
        for weight, size in sizes.items():
            self._addresses[weight] = address
            address += size + -size % 64
        self._threads.place([[Region(self._addresses[w], sizes[w], w.rows) for w in job] for job in jobs])
        waits = self._settings.packs_later and buffer.nbytes > packing.BYTES_AT_ONCE
        for weight in sizes:
            if waits and weight in may_wait and self._settings.row_step(weight):
                self.unpacked[weight] = self._addresses[weight]
                weight.touch_pages()
            else:
                self._pack_now(weight)
            note_loaded(weight)

    def matrix(self, weight: Weight, bias: Weight | None = None) -> structs.Matrix:
        """The native struct of a weight that `pack` was given."""
        matrix = self._describe(weight)
        matrix.panels = self._addresses[weight]
        if weight in self.unpacked:
            matrix.stored, matrix.mapped = packing.address_in_file(weight), self._settings.row_step(weight)
            if weight.row_order is not None:
                matrix.first_rows = self.constant(packing.first_rows_of(weight, self._settings), np.int32)
        matrix.bias = bias and self.constant(bias.to_float())
        return matrix

    def experts(self, weights: Sequence[Weight]) -> structs.Matrix:
        """The native struct of one projection of every expert. Those that `pack` was not given are left mapped."""
        matrix = self._describe(weights[0])
        matrix.mapped = weights[0] not in self._addresses
        addresses = [
            packing.address_in_file(weight) if matrix.mapped else self._addresses[weight] for weight in weights
        ]
        matrix.experts = self.constant(np.array(addresses), np.uintp)
        return matrix

    def constant(self, values: NDArray[Any], dtype: DTypeLike = np.float32) -> int:
        """Store the values in this type, and return their address."""
        content = values.astype(dtype).tobytes()
        if content not in self._addresses:
            self._addresses[content] = self.copy(np.frombuffer(content, np.uint8))
        return self._addresses[content]

    def copy(self, values: NDArray[Any]) -> int:
        """Store the values in a buffer of their own, and return its address."""
        buffer = self.allocate(values.nbytes)
        host_view(buffer)[:] = values.ravel().view(np.uint8)
        return address_of(buffer)

    def close(self) -> None:
        while self._buffers:
            self._pool.free(self._buffers.pop())

    def _pack_now(self, weight: Weight) -> None:
        for rows, address in packing.parts_of(weight, self._addresses[weight], self._settings):
            with self._threads.turn():
                packing.pack_part(weight, rows, address, self._settings, self._threads)
            weight.release_pages()

    def _describe(self, weight: Weight) -> structs.Matrix:
        matrix = self._settings.describe(weight)
        if weight.type.grid:
            matrix.grid = self.constant(_narrow_grid(weight.type), np.uint16)
        return matrix


@cache
def _narrow_grid(kind: WeightType) -> NDArray[np.intp]:
    """The type's grid in the form that native/kernels/grids.h describes."""
    assert kind.grid
    runs = kind.grid()
    ranks = np.searchsorted(np.unique(runs), runs)
    return np.asarray((ranks << np.arange(0, 16, 16 // runs.shape[1])).sum(axis=1))


def _ask_for_huge_pages(buffer: Buffer) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not in every kernel
        buffer.handle.madvise(mmap.MADV_HUGEPAGE, buffer.offset - buffer.offset % mmap.PAGESIZE, buffer.nbytes)
