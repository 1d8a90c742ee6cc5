"""Stand-ins for the driver's functions in cuda-bindings, under their real names and parameters."""

import ctypes

import numpy as np
from cuda.bindings import driver

from plugins.cuda.tests.standin.machine import require

GRANULE = 2**16  # smaller than a GPU's, so that a tiny model's KV spans several
_NO_DEVICE, _UNAVAILABLE, _NOT_SUPPORTED = 100, 46, 801


class Driver:
    def __init__(self, machine):
        self._machine, self._pushed = machine, []

    def cuInit(self, Flags):
        require(self._machine.cards, "", _NO_DEVICE)

    def cuDriverGetVersion(self):
        return self._machine.driver_version

    def cuDeviceGetCount(self):
        return len(self._machine.cards)

    def cuDeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, dev):
        return b"Stand-in\0".ljust(length, b"?")

    def cuDeviceGetAttribute(self, attrib, dev):
        card = self._machine.cards[int(dev)]
        return {
            "COMPUTE_CAPABILITY_MAJOR": card.capability[0],
            "COMPUTE_CAPABILITY_MINOR": card.capability[1],
            "MULTIPROCESSOR_COUNT": card.processors,
            "VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED": card.virtual_memory,  # the older name of one attribute
            "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": card.virtual_memory,
            "INTEGRATED": False,
            "MEMORY_CLOCK_RATE": 1000,
            "GLOBAL_MEMORY_BUS_WIDTH": 64,
        }[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, dev):
        require(not self._machine.cards[int(dev)].busy, "", _UNAVAILABLE)
        self._machine.cards[int(dev)].contexts += 1
        return driver.CUcontext(1 + int(dev))

    def cuDevicePrimaryCtxRelease(self, dev):
        self._machine.cards[int(dev)].contexts -= 1

    def cuCtxPushCurrent(self, ctx):
        self._pushed.append(ctx)

    def cuCtxPopCurrent(self):
        return self._pushed.pop()

    def cuMemGetInfo(self):
        card = int(self._pushed[-1]) - 1
        return self._machine.free_bytes(card), self._machine.cards[card].capacity

    def cuMemGetAllocationGranularity(self, prop, option):
        require(self._machine.cards[prop.location.id].virtual_memory, "no virtual memory", _NOT_SUPPORTED)
        return GRANULE

    def cuMemAddressReserve(self, size, alignment, addr, flags):
        require(size % GRANULE == 0 and not addr and not flags, "a reservation of part of a granule")
        addresses = range(start := self._machine.space.reserve(size, GRANULE), start + size)
        self._machine.create("reservation", place=lambda: addresses)
        return driver.CUdeviceptr(start)

    def cuMemAddressFree(self, ptr, size):
        self._machine.destroy("reservation", range(ptr, ptr + size))
        require(not any(ptr <= start < ptr + size for start in self._machine.handles("mapping")), "it is still mapped")

    def cuMemCreate(self, size, prop, flags):
        self._machine.outside_capture("an allocation")
        require(size % GRANULE == 0 and not flags, "memory of part of a granule")
        require(prop.type == driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, "memory that is not pinned")
        self._check_location(prop.location)
        return driver.CUmemGenericAllocationHandle(self._machine.create("physical block", size))

    def cuMemRelease(self, handle):
        self._machine.destroy("physical block", int(handle))

    def cuMemMap(self, ptr, size, offset, handle, flags):
        machine, memory = self._machine, self._machine.find("physical block", int(handle))
        require((size, offset, flags, ptr % GRANULE) == (memory.nbytes, 0, 0, 0), "mapping part of a block")
        require(any(ptr in run and ptr + size <= run.stop for run in machine.handles("reservation")), "not reserved")
        require(ptr not in machine.resources, "it is mapped already")
        memory.nbytes = 0  # the mapping holds it from now on
        machine.create("mapping", size, place=lambda: ptr)

    def cuMemSetAccess(self, ptr, size, desc, count):
        require(self._machine.find("mapping", ptr).nbytes == size and count == len(desc) == 1, "not the whole mapping")
        require(desc[0].flags == driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "it cannot be written")
        self._check_location(desc[0].location)
        self._machine.space.open(ptr, size)

    def cuMemUnmap(self, ptr, size):
        require(self._machine.destroy("mapping", ptr).nbytes == size, "unmapping part of a mapping")
        self._machine.space.shut(ptr, size)

    def cuLaunchKernelEx(self, config, f, kernelParams, extra):
        machine, function, [attribute] = self._machine, self._machine.functions[f], config.attrs
        require(attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION"), "only dependent launch is modelled")
        require(attribute.value.programmaticStreamSerializationAllowed and config.numAttrs == 1, "it is turned off")
        require(machine.cards[machine.thread.card].capability >= (9, 0), "dependent launch before sm_90")
        require(machine.driver_version >= 12030 or not machine.thread.capturing, "such a graph before CUDA 12.3")
        require((config.blockDimY, config.blockDimZ, extra) == (1, 1, 0), "not modelled")
        kinds = list(map(np.dtype, function.parameters))
        places = (ctypes.c_void_p * len(kinds)).from_address(kernelParams)
        given = [
            np.frombuffer(ctypes.string_at(at, kind.itemsize), kind) for at, kind in zip(places, kinds, strict=True)
        ]
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        function.enqueue(
            grid, (config.blockDimX,), given, config.sharedMemBytes, int(config.hStream), is_dependent=True
        )

    def _check_location(self, location):
        wanted = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._machine.thread.card
        require((location.type, location.id) == wanted, "memory for another device")
