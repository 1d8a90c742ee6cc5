"""The allocators that give the core's memory pools their Ascend memory."""

import logging

from runtime_core.backend import Allocator, Buffer, VirtualAllocator
from runtime_core_cann.ascendcl.prototypes import VIRTUAL_MEMORY, Constant, MemLocation, PhysicalMemProp
from runtime_core_cann.ascendcl.status import NotSupported
from runtime_core_cann.ascendcl.stream import Stream

log = logging.getLogger("runtime_core.cann")

# The start alignment and the spare bytes at the end of a buffer that is carved from a larger one. Ascend demands
# 64-byte alignment, but an A2 reaches full bandwidth only at 512.
ALIGNMENT = 512
TAIL = 32
_HUGE_PAGES = 1  # up to CANN 8.5, a reservation must name the kind of page that is mapped into it


def address_of(buffer: Buffer) -> int:
    return int(buffer.handle + buffer.offset)


class PlainAllocator(Allocator):
    """Allocates with aclrtMalloc, and queues copies and zeroing on the device's stream."""

    alignment = ALIGNMENT
    tail = TAIL

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def free_bytes(self) -> int:
        free, _ = self._stream.call("aclrtGetMemInfo", Constant.ACL_HBM_MEM)
        return int(free)

    def allocate(self, nbytes: int) -> int:
        return int(self._stream.call("aclrtMalloc", nbytes, Constant.ACL_MEM_MALLOC_HUGE_FIRST))

    def free(self, handle: int) -> None:
        self._stream.call("aclrtFree", handle)

    def copy(self, source: Buffer, target: Buffer) -> None:
        places = address_of(target), target.nbytes, address_of(source), source.nbytes
        self._stream.call("aclrtMemcpyAsync", *places, Constant.ACL_MEMCPY_DEVICE_TO_DEVICE, self._stream.handle)

    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        self._stream.zero(address_of(buffer) + offset, nbytes)

    def synchronize(self) -> None:
        self._stream.synchronize()


class MappingAllocator(PlainAllocator, VirtualAllocator):
    """Adds virtual memory, with which a buffer grows without changing its address."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._properties = PhysicalMemProp(
            handleType=Constant.ACL_MEM_HANDLE_TYPE_NONE,
            allocationType=Constant.ACL_MEM_ALLOCATION_TYPE_PINNED,
            memAttr=Constant.ACL_HBM_MEM_HUGE,
            location=MemLocation(id=stream.device, type=Constant.ACL_MEM_LOCATION_TYPE_DEVICE),
        )
        option = Constant.ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self.granularity = stream.call("aclrtMemGetAllocationGranularity", self._properties, option)
        self._physical: dict[int, int] = {}  # physical memory handles, by the address that each is mapped at

    def reserve(self, nbytes: int) -> int:
        return int(self._stream.call("aclrtReserveMemAddress", nbytes, 0, 0, _HUGE_PAGES))

    def release(self, handle: int, nbytes: int) -> None:
        self._stream.call("aclrtReleaseMemAddress", handle)

    def map(self, handle: int, offset: int, nbytes: int) -> None:
        physical = self._stream.call("aclrtMallocPhysical", nbytes, self._properties, 0)
        try:
            self._stream.call("aclrtMapMem", handle + offset, nbytes, 0, physical, 0)
        except BaseException:
            self._stream.call("aclrtFreePhysical", physical)
            raise
        self._physical[handle + offset] = physical

    def unmap(self, handle: int, offset: int, nbytes: int) -> None:
        self._stream.call("aclrtUnmapMem", handle + offset)
        self._stream.call("aclrtFreePhysical", self._physical.pop(handle + offset))


def best_allocator(stream: Stream) -> Allocator:
    """A `MappingAllocator` if the toolkit and the device have virtual memory, and otherwise a `PlainAllocator`."""
    try:
        stream.binding.require(VIRTUAL_MEMORY)
        return MappingAllocator(stream)
    except NotSupported as error:
        log.info("cann:%d has no pool vmm: %s", stream.device, error.cause)
        return PlainAllocator(stream)
