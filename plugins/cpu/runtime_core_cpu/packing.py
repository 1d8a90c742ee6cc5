"""Copies matrices into the order that the kernels read fastest, at load or while the model already runs."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Weight
from runtime_core_cpu import structs
from runtime_core_cpu.settings import FLOATS_IN_A_BLOCK, Settings
from runtime_core_cpu.threads import Threads

log = logging.getLogger(__name__)

BYTES_AT_ONCE = 2**25  # of one part. A step may wait for a part, and a converted one is in memory twice meanwhile


_bytes_left: dict["BackgroundPacker", int] = {}


def bytes_still_to_pack() -> int:
    """The memory that this process's models will take once packed, which the system still counts as free."""
    return sum(list(_bytes_left.values()))


def address_in_file(weight: Weight) -> int:
    return int(np.frombuffer(weight.storage, np.uint8, 0, weight.offset).ctypes.data)


def parts_of(weight: Weight, address: int, settings: Settings) -> Iterator[tuple[slice, int]]:
    """Yield the rows of each part, with the address that they are packed to."""
    lanes = settings.isa.lanes
    panel_bytes = settings.isa.packed_bytes(settings.describe(weight)) // -(-weight.rows // lanes)
    rows = lanes * (1 + BYTES_AT_ONCE // panel_bytes)
    for first in range(0, weight.rows, rows):
        yield slice(first, min(first + rows, weight.rows)), address + first // lanes * panel_bytes


def pack_part(weight: Weight, rows: slice, address: int, settings: Settings, threads: Threads | None) -> None:
    """Without `threads`, the caller works alone."""
    part = settings.describe(weight)
    part.panels, part.rows = address, rows.stop - rows.start
    if step := settings.row_step(weight):
        first_rows = first_rows_of(weight, settings)[rows.start // settings.isa.lanes :]
        part.stored, part.first_rows, part.mapped = address_in_file(weight), first_rows.ctypes.data, step
    else:
        padded = _padded_rows(weight, rows, settings.isa.lanes, threads.count if threads else 1)
        part.stored, part.mapped = padded.ctypes.data, 1
    settings.isa.pack(threads and threads.handle, part)


def first_rows_of(weight: Weight, settings: Settings) -> NDArray[np.int32]:
    """The stored row that each panel starts with."""
    order = np.arange(weight.rows) if weight.row_order is None else weight.row_order
    return order[:: settings.isa.lanes].astype(np.int32)


def _padded_rows(weight: Weight, rows: slice, lanes: int, threads: int) -> NDArray[np.uint8]:
    """Return the stored bytes of these rows, padded with zeros to whole panels and whole blocks."""
    if type(weight) is not Weight:  # a subclass computes its rows
        with ThreadPoolExecutor(threads) as converters:
            shares = np.array_split(np.arange(rows.start, rows.stop), min(threads, rows.stop - rows.start))
            stored = np.vstack(list(converters.map(weight.stored, shares)))
    else:
        stored = weight.stored(rows)
    padding = [(0, -len(stored) % lanes), (0, weight.type.row_bytes(-weight.columns % FLOATS_IN_A_BLOCK))]
    return np.pad(stored, padding) if np.any(padding) else stored


class BackgroundPacker:
    """Packs weights to their addresses, a part at a time between steps, and switches their matrices over.

    Until then the kernels read a weight in its file, which is slower but gives the same results to the bit.
    """

    def __init__(
        self,
        addresses: Mapping[Weight, int],
        operations: Iterable[structs.Op],
        settings: Settings,
        threads: Threads,
    ) -> None:
        self._addresses = addresses
        self._settings = settings
        self._threads = threads
        self._matrices = defaultdict(list)  # by the address of their panels
        for matrix in (matrix for op in operations for matrix in (op.matrix, op.gate) if matrix.mapped):
            self._matrices[matrix.panels].append(matrix)
        self._stopping = False
        self._error: Exception | None = None
        _bytes_left[self] = sum(weight.nbytes for weight in addresses)
        self._thread = threading.Thread(target=self._main, name="runtime-core packer", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def finish(self) -> None:
        self.wait()
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()

    def _main(self) -> None:
        try:
            self._pack()
        except Exception as error:
            self._error = error
            log.warning("packing the weights failed (%r), so the rest are read from their file, more slowly", error)
        finally:
            del _bytes_left[self]

    def _pack(self) -> None:
        threads = self._threads
        for weight, start in self._addresses.items():
            for rows, address in parts_of(weight, start, self._settings):
                with threads.turn():
                    if self._stopping:
                        return
                    pack_part(weight, rows, address, self._settings, threads if threads.is_started_up else None)
                    for matrix in self._matrices[start] if rows.stop == weight.rows else ():
                        matrix.mapped = 0
            _bytes_left[self] -= weight.nbytes
            weight.release_pages()
        for weight in self._addresses:  # reading a later weight mapped its neighbours' pages again
            weight.release_pages()
