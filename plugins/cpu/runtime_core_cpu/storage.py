"""A program's memory: packed weights, small constants and scratch."""

import contextlib
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Buffer, KVLayout, MemoryPool, host_view
from runtime_core.graph import WEIGHT_TYPES, Converted, Weight, WeightType
from runtime_core_cpu import structs
from runtime_core_cpu.library import Threads

_BYTES_AT_ONCE = 2**25  # of the file, which are in memory twice while they are packed

# Ours alone: Q8_0 with a scale for every 16 weights.
Q8_16 = WeightType("Q8_16", 32, 36, bits=8, group_size=16, zero=128)
_NARROWEST_FIRST = [*(WEIGHT_TYPES[name] for name in ("Q4_0", "Q4_1", "Q5_0", "Q8_0")), Q8_16]


@dataclass(frozen=True, kw_only=True)
class Settings:
    isa: structs.Isa
    float_activations: bool
    float_kv: bool

    @property
    def kv_layout(self) -> KVLayout:
        return KVLayout(
            block_size=self.isa.block_tokens,
            value_bytes=4 if self.float_kv else 2,
            head_alignment=self.isa.lanes,
            frees_old_blocks=True,
        )

    def native_type(self, kind: WeightType) -> WeightType:
        """For a type without a kernel, the narrowest that holds its codes. One that none holds stays as it is."""
        if not kind.bits or self.isa.type_named(kind.name.encode()) >= 0:
            return kind
        alike = [x for x in _NARROWEST_FIRST if (x.group_size, x.has_offsets) == (kind.group_size, kind.has_offsets)]
        return next((other for other in alike if other.bits >= kind.bits), kind)

    def describe(self, weight: Weight) -> structs.Matrix:
        kind = self.isa.type_named(self.native_type(weight.type).name.encode())
        return structs.Matrix(type=kind, rows=weight.rows, columns=weight.columns, expanded=self.float_activations)


def address_of(buffer: Buffer) -> int:
    return int(host_view(buffer).ctypes.data)


class Storage:
    """What is asked for twice, such as tied embeddings, is there once."""

    def __init__(self, settings: Settings, pool: MemoryPool, threads: Threads) -> None:
        self._settings, self._pool, self._threads = settings, pool, threads
        self._buffers: list[Buffer] = []
        self._addresses: dict[Weight | bytes, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(self._pool.allocate(nbytes))
        return self._buffers[-1]

    def pack(self, weights: list[Weight]) -> None:
        """End to end in one buffer, in the order of use, so that huge pages can hold them and reading never pauses."""
        sizes = {weight: self._settings.isa.packed_bytes(self._settings.describe(weight)) for weight in weights}
        buffer = self.allocate(sum(size + -size % 64 for size in sizes.values()))
        _ask_for_huge_pages(buffer)
        address = address_of(buffer)
        for weight, size in sizes.items():
            self._addresses[weight] = address
            self._pack(weight, address)
            address += size + -size % 64

    def matrix(self, weight: Weight, bias: Weight | None = None) -> structs.Matrix:
        matrix = self._settings.describe(weight)
        matrix.panels, matrix.bias = self._addresses[weight], bias and self.constant(bias.to_float())
        return matrix

    def constant(self, values: NDArray[Any]) -> int:
        content = values.astype(np.float32).tobytes()
        if content not in self._addresses:
            buffer = self.allocate(len(content))
            host_view(buffer)[:] = np.frombuffer(content, np.uint8)
            self._addresses[content] = address_of(buffer)
        return self._addresses[content]

    def close(self) -> None:
        while self._buffers:
            self._pool.free(self._buffers.pop())

    def _pack(self, weight: Weight, address: int) -> None:
        isa, kind = self._settings.isa, self._settings.native_type(weight.type)
        weight = weight if kind is weight.type else Converted.of(weight, kind)
        most = isa.lanes * (1 + _BYTES_AT_ONCE // (isa.lanes * kind.row_bytes(weight.columns)))
        for first in range(0, weight.rows, most):
            part = self._settings.describe(weight)
            part.panels, part.rows = address, min(most, weight.rows - first)
            stored, order = self._read(weight, first, first + part.rows)
            isa.pack(self._threads.handle, part, stored.ctypes.data, None if order is None else order.ctypes.data)
            address += isa.packed_bytes(part)
            weight.release_pages()

    def _read(self, weight: Weight, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Those rows; or all that are stored, and which of them those are."""
        if isinstance(weight, Converted):
            with ThreadPoolExecutor(self._threads.count) as converters:
                shares = np.array_split(np.arange(start, stop), self._threads.count)
                return np.vstack(list(converters.map(weight.stored, shares))), None
        if weight.row_order is None:
            return weight.stored(slice(start, stop)), None
        return replace(weight, row_order=None).stored(), np.ascontiguousarray(weight.row_order[start:stop], np.int64)


def _ask_for_huge_pages(buffer: Buffer) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        buffer.handle.madvise(mmap.MADV_HUGEPAGE, buffer.offset - buffer.offset % mmap.PAGESIZE, buffer.nbytes)
