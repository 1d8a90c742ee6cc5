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

_BYTES_AT_ONCE = 2**25  # a weight is packed in parts of about this size, since a part is in memory twice meanwhile

# This type exists only in this backend. It is Q8_0 with a scale for every 16 weights.
Q8_16 = WeightType("Q8_16", 32, 36, bits=8, group_size=16, zero=128)
_NARROWEST_FIRST = [*(WEIGHT_TYPES[name] for name in ("Q4_0", "Q4_1", "Q5_0", "Q8_0")), Q8_16]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The device's backend options, and the weight types and KV layout that follow from them."""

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
        """The type in which weights of type `kind` are kept in memory.

        A type without a kernel becomes the narrowest type that holds its codes. If none does, `kind` is returned.
        """
        if not kind.bits or self.isa.type_named(kind.name.encode()) >= 0:
            return kind
        alike = [x for x in _NARROWEST_FIRST if (x.group_size, x.has_offsets) == (kind.group_size, kind.has_offsets)]
        return next((other for other in alike if other.bits >= kind.bits), kind)

    def describe(self, weight: Weight) -> structs.Matrix:
        """The weight's native struct, without addresses. Its `type` is -1 if no kernel can read the weight."""
        kind = self.isa.type_named(self.native_type(weight.type).name.encode())
        return structs.Matrix(type=kind, rows=weight.rows, columns=weight.columns, expanded=self.float_activations)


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
            address += size + -size % 64

    def matrix(self, weight: Weight, bias: Weight | None = None) -> structs.Matrix:
        """The native struct of a weight that `pack` has packed."""
        matrix = self._settings.describe(weight)
        matrix.panels = self._addresses[weight]
        matrix.bias = bias and self.constant(bias.to_float())
        return matrix

    def constant(self, values: NDArray[Any]) -> int:
        """Store the values as float32, and return their address."""
        content = values.astype(np.float32).tobytes()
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
            stored, order = self._read_rows(weight, first, first + part.rows)
            isa.pack(self._threads.handle, part, stored.ctypes.data, None if order is None else order.ctypes.data)
            address += isa.packed_bytes(part)
            weight.release_pages()

    def _read_rows(self, weight: Weight, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Return stored bytes for the rows from `start` to `stop`, and an index into them or None.

        With None, the bytes are just those rows. For a weight with a `row_order`, they are the whole stored matrix, and
        the index picks the rows out of it, which saves a copy.
        """
        if isinstance(weight, Converted):
            with ThreadPoolExecutor(self._threads.count) as converters:
                shares = np.array_split(np.arange(start, stop), self._threads.count)
                return np.vstack(list(converters.map(weight.stored, shares))), None
        if weight.row_order is None:
            return weight.stored(slice(start, stop)), None
        return replace(weight, row_order=None).stored(), np.ascontiguousarray(weight.row_order[start:stop], np.int64)


def _ask_for_huge_pages(buffer: Buffer) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not in every kernel
        buffer.handle.madvise(mmap.MADV_HUGEPAGE, buffer.offset - buffer.offset % mmap.PAGESIZE, buffer.nbytes)
