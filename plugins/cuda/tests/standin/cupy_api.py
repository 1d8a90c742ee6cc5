"""Stand-ins for the parts of CuPy that the plugin calls, under their real names and parameters."""

import ctypes
import weakref

import numpy as np
from cupy.cuda import cublas, runtime

from plugins.cuda.tests.standin.machine import CAPTURE_INVALIDATED, Queue, require

GRAPH_NODE_BYTES = 48 * 2**10
CUDA_R_16BF = 14  # in library_types.h


class Runtime:
    def __init__(self, machine):
        self._machine = machine

    def setDevice(self, device):
        require(0 <= device < len(self._machine.cards), "no such device")
        self._machine.thread.card = device

    def getDevice(self):
        return self._machine.thread.card

    def memGetInfo(self):
        return self._machine.free_bytes(), self._machine.cards[self._machine.thread.card].capacity

    def malloc(self, size):
        self._machine.outside_capture("an allocation")
        return self._machine.create("allocation", size, place=lambda: self._machine.space.allocate(size))

    def free(self, ptr):
        self._machine.outside_capture("a free")
        self._machine.space.free(ptr, self._machine.destroy("allocation", ptr).nbytes)

    def hostAlloc(self, size, flags):
        self._machine.outside_capture("an allocation")
        return self._machine.create("pinned block", value=size, place=lambda: self._machine.space.allocate(size))

    def freeHost(self, ptr):
        self._machine.outside_capture("a free")
        self._machine.space.free(ptr, self._machine.destroy("pinned block", ptr).value)

    def memcpyAsync(self, dst, src, size, kind, stream):
        machine = self._machine
        require(kind == runtime.memcpyDefault, "only the default kind is modelled")
        if src not in machine.space or dst not in machine.space:
            machine.outside_capture("a copy of pageable memory")
        machine.enqueue(stream, lambda: machine.emulator.copy(dst, src, size))

    def memsetAsync(self, ptr, value, size, stream):
        filling = np.full(size, value, np.uint8)
        self._machine.enqueue(stream, lambda: self._machine.emulator.copy(ptr, filling.ctypes.data, size))

    def streamSynchronize(self, stream):
        self._machine.outside_capture("a synchronisation")
        self._machine.drain(self._machine.find("stream", stream).value)

    def streamBeginCapture(self, stream, mode):
        self._machine.outside_capture("a capture")
        require(mode == runtime.streamCaptureModeThreadLocal, "another mode would hinder other threads, or check less")
        queue = self._machine.thread.capturing = self._machine.find("stream", stream).value
        queue.recording = []

    def streamEndCapture(self, stream):
        queue = self._machine.find("stream", stream).value
        require(queue is self._machine.thread.capturing, "this thread is not capturing the stream")
        nodes, spoilt = queue.recording, queue.spoilt
        queue.recording, queue.spoilt, self._machine.thread.capturing = None, False, None
        require(not spoilt, "", CAPTURE_INVALIDATED)
        return self._machine.create("recording", value=nodes)

    def graphInstantiate(self, graph):
        nodes = self._machine.find("recording", graph).value
        return self._machine.create("graph", GRAPH_NODE_BYTES * len(nodes), nodes)

    def graphDestroy(self, graph):
        self._machine.destroy("recording", graph)

    def graphLaunch(self, graphExec, stream):
        self._machine.outside_capture("a graph's launch")
        for node in self._machine.find("graph", graphExec).value:
            self._machine.enqueue(stream, node)

    def graphExecDestroy(self, graphExec):
        self._machine.destroy("graph", graphExec)


class Cublas:
    def __init__(self, machine):
        self._machine = machine

    def create(self):
        return self._machine.create("cuBLAS handle")

    def destroy(self, handle):
        self._machine.destroy("cuBLAS handle", handle)

    def gemmEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb,
        beta, C, Ctype, ldc, computeType, algo,
    ):  # fmt: skip
        """Column-major, as cuBLAS defines it."""
        machine, stream = self._machine, getattr(self._machine.thread, "stream", None)
        machine.find("cuBLAS handle", handle)
        machine.outside_capture("cuBLAS, which CuPy refuses")
        require(stream, "cuBLAS on the default stream, which is not in order with ours")
        require(Atype == Btype in (runtime.CUDA_R_16F, CUDA_R_16BF), "only 16-bit operands are modelled")
        require((Ctype, computeType) == (runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F), "a result not in float32")
        factor, kept = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
        require(kept == 0, "only a beta of zero is modelled")

        def read(address, operation, rows, columns, leading):
            rows, columns = (rows, columns) if operation == cublas.CUBLAS_OP_N else (columns, rows)
            assert leading >= rows
            stored = np.empty((columns, leading), np.float16)
            machine.emulator.copy(stored.ctypes.data, address, 2 * (leading * (columns - 1) + rows))
            matrix = stored[:, :rows].astype(np.float32)
            if Atype == CUDA_R_16BF:
                matrix = (stored[:, :rows].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            return matrix.T if operation == cublas.CUBLAS_OP_N else matrix

        def multiply():
            assert ldc >= m
            with np.errstate(all="ignore"):
                product = (factor * read(A, transa, m, k, lda) @ read(B, transb, k, n, ldb)).T.copy()
            for index, column in enumerate(product.reshape(1, -1) if ldc == m else product):
                machine.emulator.copy(C + 4 * index * ldc, column.ctypes.data, column.nbytes)

        machine.enqueue(stream, multiply)


class Stream:
    def __init__(self, machine, null=False, non_blocking=False):
        require(non_blocking and not null, "a stream that waits for the default one")
        self._machine, self.ptr = machine, machine.create("stream", value=Queue(machine.thread.card))
        weakref.finalize(self, machine.resources.pop, self.ptr)

    def __enter__(self):
        self._machine.find("stream", self.ptr)
        self._machine.thread.stream = self.ptr

    def __exit__(self, *_):
        self._machine.thread.stream = None


class Module:
    def __init__(self, machine):
        self._machine = machine

    def load(self, cubin):
        major, minor = self._machine.cards[self._machine.thread.card].capability
        require(cubin == f"sm_{major}{minor}".encode(), "a binary for another architecture")
        self.handle = self._machine.create("module")
        weakref.finalize(self, self._machine.resources.pop, self.handle)

    def get_function(self, name):
        require(name in self._machine.emulator.most_threads, f"there is no kernel {name}")
        return Function(self._machine, self, name)


class Function:
    def __init__(self, machine, module, name):
        self._machine, self._module, self._name = machine, module, name
        self.ptr = id(self)
        machine.functions[self.ptr] = self

    @property
    def parameters(self):
        return self._machine.emulator.parameters(self._name)

    def launch(self, grid, block, args, shared_mem=0, stream=None):
        self.enqueue(grid, block, args, shared_mem, stream.ptr, is_dependent=False)

    def enqueue(self, grid, block, args, shared_bytes, stream, *, is_dependent):
        machine, name, grid, (threads,) = self._machine, self._name, (*grid, 1, 1)[:3], block
        machine.find("module", self._module.handle)
        require(min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, f"{name} on a grid of {grid}")
        require(
            threads % 32 == 0 and 0 < threads <= machine.emulator.most_threads[name], f"{threads} threads in {name}"
        )
        given = [argument.dtype.str[1:] for argument in args]
        require(given == self.parameters, f"{name} does not take {given}")
        require(shared_bytes <= 48 * 2**10, "more shared memory than a kernel gets without asking")
        machine.kernels[name] += 1
        machine.enqueue(
            stream,
            machine.emulator.bind(name, grid, threads, args, shared_bytes=shared_bytes, is_dependent=is_dependent),
        )
