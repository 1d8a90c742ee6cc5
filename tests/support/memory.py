"""Stand-ins for a device's memory."""

import random

from runtime_core import OutOfMemory
from runtime_core.backend import VirtualAllocator, host_allocator


class StrictMemory(VirtualAllocator):
    """Addresses without contents, under Ascend's rules: a tail after each buffer, and one granule to a mapping."""

    alignment, tail, granularity = 128, 32, 1024

    def __init__(self, capacity=2**30, addresses=2**40):
        self.capacity, self.addresses = capacity, addresses
        self.allocations, self.reservations, self.mapped = {}, {}, set()
        self.calls, self.busy, self._next = 0, False, 2**20

    @property
    def taken(self):
        return sum(self.allocations.values()) + len(self.mapped) * self.granularity

    def holds(self, buffer):
        start, stop = buffer.handle + buffer.offset, buffer.handle + buffer.offset + buffer.nbytes + self.tail
        if buffer.handle in self.allocations:
            return stop <= buffer.handle + self.allocations[buffer.handle]
        return self.mapped.issuperset(range(start - start % self.granularity, stop, self.granularity))

    def free_bytes(self):
        return self.capacity - self.taken

    def allocate(self, nbytes):
        self._take(nbytes)
        return self._address(nbytes, self.allocations)

    def free(self, handle):
        assert not self.busy, "freed under queued work"
        del self.allocations[handle]

    def reserve(self, nbytes):
        assert nbytes % self.granularity == 0 < nbytes
        if nbytes + sum(self.reservations.values()) > self.addresses:
            raise OutOfMemory("no addresses")
        return self._address(nbytes, self.reservations)

    def release(self, handle, nbytes):
        assert self.reservations.pop(handle) == nbytes
        assert not any(handle <= address < handle + nbytes for address in self.mapped)

    def map(self, handle, offset, nbytes):
        assert (nbytes, offset % nbytes) == (self.granularity, 0)
        assert offset < self.reservations[handle]
        assert handle + offset not in self.mapped
        self._take(nbytes)
        self.mapped.add(handle + offset)

    def unmap(self, handle, offset, nbytes):
        assert not self.busy, "unmapped under queued work"
        assert nbytes == self.granularity
        self.mapped.remove(handle + offset)

    def synchronize(self):
        self.busy = False

    def copy(self, source, target):
        raise NotImplementedError

    def zero(self, buffer, offset, nbytes):
        raise NotImplementedError

    def _take(self, nbytes):
        self.calls += 1
        if nbytes > self.free_bytes():
            raise OutOfMemory("the device is full")

    def _address(self, nbytes, table):
        address, self._next = self._next, self._next + nbytes + -nbytes % self.granularity
        table[address] = nbytes
        return address


def unreliable_host_memory(refuse):
    """The host's allocator, but `refuse(nbytes)` decides whether each request for memory fails."""
    allocator = host_allocator()

    def guarded(call):
        def guard(*arguments):
            if refuse(arguments[-1]):
                raise OutOfMemory("the device is full")
            return call(*arguments)

        return guard

    allocator.allocate, allocator.map = guarded(allocator.allocate), guarded(allocator.map)
    return allocator


def sometimes(share, seed=0):
    draw = random.Random(seed)
    return lambda *_: draw.random() < share
