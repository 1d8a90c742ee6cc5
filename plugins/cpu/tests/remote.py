"""The kernels of serve.c, in another process, in the shape of `structs.Isa`. Their memory is a file that both map."""

import ctypes
import mmap
import struct
import subprocess

import numpy as np

from runtime_core.backend import Allocator, host_view, round_up
from runtime_core_cpu import structs

_ADDRESS, _BYTES = 0x30_0000_0000, 2**32
_DESCRIBE, _TYPE_NAMED, _PACKED_BYTES, _PREPARED_BYTES, _PACK, _RUN = range(6)


class ArrayAllocator(Allocator):
    """Each buffer is exactly one array from the C heap, which is what the address sanitizer watches."""

    alignment = 1

    def free_bytes(self):
        return 2**30

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def free(self, handle):
        pass

    def copy(self, source, target):
        host_view(target)[: source.nbytes] = host_view(source)

    def zero(self, buffer, offset, nbytes):
        host_view(buffer)[offset : offset + nbytes] = 0


class Remote(ArrayAllocator):
    def __init__(self, command, path):
        with path.open("w+b") as file:
            file.truncate(_BYTES)
            self._libc, protection = ctypes.CDLL(None), mmap.PROT_READ | mmap.PROT_WRITE
            self._libc.mmap.restype = ctypes.c_size_t
            self._span = ctypes.c_size_t(_ADDRESS), ctypes.c_size_t(_BYTES)
            assert self._libc.mmap(*self._span, protection, mmap.MAP_SHARED, file.fileno(), ctypes.c_long()) == _ADDRESS
        self._process = subprocess.Popen([*command, path, str(_ADDRESS)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._next = _ADDRESS
        description = self._call(_DESCRIBE, name := self._put(bytes(16)))
        self.extensions, self.lanes, self.block_tokens = description.to_bytes(3, "big")
        self.name = ctypes.string_at(name)

    def close(self):
        self._process.communicate()
        self._libc.munmap(*self._span)

    def allocate(self, nbytes):
        address, self._next = self._next, self._next + round_up(nbytes, 64)
        assert self._next <= _ADDRESS + _BYTES
        return (ctypes.c_uint8 * nbytes).from_address(address)

    def type_named(self, name):
        return self._call(_TYPE_NAMED, self._put(name + b"\0"))

    def packed_bytes(self, matrix):
        return self._call(_PACKED_BYTES, self._put(bytes(matrix)))

    def prepared_bytes(self, matrix, tokens):
        return self._call(_PREPARED_BYTES, self._put(bytes(matrix)), tokens)

    def pack(self, _, matrix):
        matrix = structs.Matrix.from_buffer_copy(matrix)
        if matrix.first_rows:  # then `stored` came from `copy_of`
            matrix.first_rows = self._put(ctypes.string_at(matrix.first_rows, 4 * matrix.rows // self.lanes))
        else:
            matrix.stored = self._put(ctypes.string_at(matrix.stored, self.packed_bytes(matrix)))
        self._call(_PACK, self._put(bytes(matrix)))

    def run(self, _, operations, count, step):
        caches = max([1 + op.cache.index for op in operations if op.cache.heads], default=0)
        caches += len({op.recurrent.index for op in operations if op.recurrent.slot_floats})
        self._call(_RUN, self._put(bytes(operations)), count, self._put_step(step, caches))

    def copy_of(self, weight):
        """The address of a copy of the weight, since the other process does not have the weight's file."""
        return self._put(weight.storage[weight.offset : weight.offset + weight._stored_bytes])

    def _put_step(self, step, caches):
        tokens, sequences, step = step.token_count, step.sequence_count, structs.Step.from_buffer_copy(step)
        words = {"tokens": tokens, "positions": tokens, "starts": sequences + 1, "past_lengths": sequences}
        words |= {"rows": step.row_count, "caches": 2 * caches}
        words |= dict.fromkeys(("block_tables", "window_tables"), sequences * step.table_width)
        words |= dict.fromkeys(("sources", "targets", "replayed", "tentative") if step.sources else (), sequences)
        for name, length in words.items():
            setattr(step, name, self._put(ctypes.string_at(getattr(step, name), 4 * length)))
        if step.selected:
            step.selected = ctypes.cast(self._put_step(step.selected[0], caches), ctypes.POINTER(structs.Step))
        return self._put(bytes(step))

    def _put(self, content):
        place = self.allocate(len(content))
        ctypes.memmove(place, content, len(content))
        return ctypes.addressof(place)

    def _call(self, *request):
        self._process.stdin.write(struct.pack("4q", *request, *[0] * (4 - len(request))))
        self._process.stdin.flush()
        return struct.unpack("q", self._process.stdout.read(8))[0]
