"""A program's memory: packed weights, small constants and scratch."""

import contextlib
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime_core.backend import Buffer, MemoryPool, host_view, note_loaded
from runtime_core.graph import Converted, Weight
from runtime_core_cpu import structs
from runtime_core_cpu.library import Threads
from runtime_core_cpu.settings import FLOATS_IN_A_BLOCK, Settings

_BYTES_AT_ONCE = 2**25  # a weight is packed in parts of about this size, since a part is in memory twice meanwhile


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

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(self._pool.allocate(nbytes))
        return self._buffers[-1]

    def pack(self, weights: list[Weight]) -> None:
        """Pack the weights end to end in one buffer, in the order of use.

        Huge pages can then hold them, and a step reads through memory without a jump.
        """
        sizes = {weight: self._settings.isa.packed_bytes(self._settings.describe(weight)) for weight in weights}
        buffer = self.allocate(sum(size + -size % 64 for size in sizes.values()))
        _ask_for_huge_pages(buffer)
        address = address_of(buffer)
        for weight, size in sizes.items():
            self._addresses[weight] = address
            self._pack_weight(weight, address)
            note_loaded(weight)
            address += size + -size % 64

    def matrix(self, weight: Weight, bias: Weight | None = None) -> structs.Matrix:
        """The native struct of a weight that `pack` has packed."""
        matrix = self._settings.describe(weight)
        matrix.panels = self._addresses[weight]
        matrix.bias = bias and self.constant(bias.to_float())
        return matrix

    def experts(self, weights: Sequence[Weight]) -> structs.Matrix:
        """The native struct of one projection of every expert. Those that `pack` was not given are left mapped."""
        matrix = self._settings.describe(weights[0])
        matrix.mapped = weights[0] not in self._addresses
        addresses = [_address_in_file(weight) if matrix.mapped else self._addresses[weight] for weight in weights]
        matrix.experts = self.constant(np.array(addresses), np.uintp)
        return matrix

    def constant(self, values: NDArray[Any], dtype: DTypeLike = np.float32) -> int:
        """Store the values in this type, and return their address."""
        content = values.astype(dtype).tobytes()
        if content not in self._addresses:
            buffer = self.allocate(len(content))
            host_view(buffer)[:] = np.frombuffer(content, np.uint8)
            self._addresses[content] = address_of(buffer)
        return self._addresses[content]

    def close(self) -> None:
        while self._buffers:
            self._pool.free(self._buffers.pop())

    def _pack_weight(self, weight: Weight, address: int) -> None:
        isa = self._settings.isa
        kind = self._settings.native_type(weight.type)
        weight = weight if kind is weight.type else Converted.of(weight, kind)
        rows_at_once = isa.lanes * (1 + _BYTES_AT_ONCE // (isa.lanes * kind.row_bytes(weight.columns)))
        for first in range(0, weight.rows, rows_at_once):
            part = self._settings.describe(weight)
            part.panels = address
            part.rows = min(rows_at_once, weight.rows - first)
            stored = self._read_rows(weight, first, first + part.rows)
            isa.pack(self._threads.handle, part, stored.ctypes.data)
            address += isa.packed_bytes(part)
            weight.release_pages()

    def _read_rows(self, weight: Weight, start: int, stop: int) -> NDArray[np.uint8]:
        """Return the stored bytes of these rows, padded with zeros to whole panels and whole blocks."""
        if isinstance(weight, Converted):
            with ThreadPoolExecutor(self._threads.count) as converters:
                shares = np.array_split(np.arange(start, stop), min(self._threads.count, stop - start))
                stored = np.vstack(list(converters.map(weight.stored, shares)))
        else:
            stored = weight.stored(slice(start, stop))
        rows = -len(stored) % self._settings.isa.lanes
        nbytes = weight.type.row_bytes(-weight.columns % FLOATS_IN_A_BLOCK)
        return np.pad(stored, [(0, rows), (0, nbytes)]) if rows or nbytes else stored


def _address_in_file(weight: Weight) -> int:
    return int(weight.stored().ctypes.data)


def _ask_for_huge_pages(buffer: Buffer) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not in every kernel
        buffer.handle.madvise(mmap.MADV_HUGEPAGE, buffer.offset - buffer.offset % mmap.PAGESIZE, buffer.nbytes)
