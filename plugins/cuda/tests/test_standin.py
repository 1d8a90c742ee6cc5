"""The stand-in notices what a GPU would. Without that, the other tests would prove little."""

import numpy as np
import pytest

from plugins.cuda.tests.standin.emulator import Emulator, Fault
from runtime_core.errors import DeviceError, OutOfMemory

pytest.importorskip("cupy")
from runtime_core_cuda.vendor.gpu import Gpu

_SCALE = 4
FAULTY = """
#include <cuda_fp16.h>
struct alignas(16) Four { float at[4]; };
#define KERNEL extern "C"
KERNEL __global__ void __launch_bounds__(64) overrun(float* x) { x[threadIdx.x + 1] = 0; }
KERNEL __global__ void __launch_bounds__(64) misaligned(float* x) { *x = reinterpret_cast<Four*>(x + 1)->at[0]; }
KERNEL __global__ void __launch_bounds__(64) half_a_barrier(float*) { if (threadIdx.x < 32) __syncthreads(); }
KERNEL __global__ void __launch_bounds__(64) half_a_shuffle(float* x) {
  if (threadIdx.x % 2) *x = __shfl_xor_sync(0xffffffffu, 1.0f, 2);
}
KERNEL __global__ void __launch_bounds__(64) no_barrier(float* x) {
  __shared__ float shared[64];
  shared[threadIdx.x] = 1;
  x[threadIdx.x] = shared[63 - threadIdx.x];
}
"""


@pytest.fixture
def gpu(machine):
    gpu = Gpu(0)
    gpu.prepare()
    yield gpu
    gpu.close()
    machine.broken_rules.clear()
    machine.resources = {key: kept for key, kept in machine.resources.items() if kept.kind in ("stream", "module")}


def scale(gpu, address, factor):
    address = np.uint64(address)
    gpu.launch("elementwise", (1,), 32, _SCALE, address, address, factor, 0.0, address, 1)


def upload(gpu, value):
    values, address = np.array([value], np.float32), gpu.allocate(4)
    gpu.copy(address, values.ctypes.data, 4)
    gpu.synchronize()
    return address


def download(gpu, address):
    values = np.zeros(1, np.float32)
    gpu.copy(values.ctypes.data, address, 4)
    gpu.synchronize()
    return values[0]


def test_a_capture_runs_nothing_and_freezes_its_arguments(gpu):
    address, factors = upload(gpu, 1), [3.0]
    graph = gpu.capture(lambda: scale(gpu, address, factors[0]))
    assert download(gpu, address) == 1
    factors[0] = 5.0
    gpu.replay(graph)
    gpu.replay(graph)
    assert download(gpu, address) == 9


def test_nothing_is_done_before_a_synchronisation_and_new_memory_is_nan(gpu):
    pinned = gpu.allocate_pinned(4)
    seen = np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(np.float32) * 1).from_address(pinned))
    gpu.copy(pinned, upload(gpu, 7), 4)
    assert np.isnan(seen[0])
    gpu.synchronize()
    assert seen[0] == 7


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda gpu, address: gpu.synchronize(),
        lambda gpu, address: gpu.allocate(4),
        lambda gpu, address: gpu.free(address),
        lambda gpu, address: gpu.allocate_pinned(4),
        lambda gpu, address: download(gpu, address),
        lambda gpu, address: gpu.multiply(address, address, address, tokens=1, rows=1, columns=1, bfloat=False),
    ],
)
def test_what_cuda_refuses_during_a_capture_fails_it_and_the_stream_lives_on(forbidden, gpu, machine):
    address = upload(gpu, 2)
    with pytest.raises(DeviceError):
        gpu.capture(lambda: (scale(gpu, address, 3.0), forbidden(gpu, address)))
    assert "during a capture" in machine.broken_rules[0]
    assert download(gpu, address) == 2


def test_a_replay_over_freed_memory_fails_and_so_does_all_that_follows(gpu, machine):
    address = upload(gpu, 1)
    graph = gpu.capture(lambda: scale(gpu, address, 3.0))
    gpu.free(address)
    upload(gpu, 1)
    gpu.replay(graph)
    for _ in range(2):
        with pytest.raises(DeviceError, match="cudaErrorIllegalAddress"):
            gpu.synchronize()
    assert "an illegal address in elementwise" in machine.broken_rules[0]


def test_a_launch_with_wrong_arguments_or_too_many_threads_fails(gpu):
    address = np.uint64(upload(gpu, 1))
    for threads, factor in ((32, 3), (512, 3.0)):
        with pytest.raises(DeviceError, match="in elementwise"):
            gpu.launch("elementwise", (1,), threads, _SCALE, address, address, factor, 0.0, address, 1)


def test_memory_runs_out_by_itself_and_on_request(gpu, machine):
    with pytest.raises(OutOfMemory):
        gpu.allocate(machine.cards[0].capacity + 1)
    machine.fail("malloc", after=1)
    gpu.allocate(4)
    with pytest.raises(OutOfMemory):
        gpu.allocate(4)


def test_the_emulation_catches_faults_in_kernels(machine, tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY)
    emulator, x = Emulator(tmp_path, tmp_path), machine.space.allocate(256)
    faults = {
        "overrun": "illegal",
        "misaligned": "misaligned",
        "half_a_barrier": "diverged",
        "half_a_shuffle": "diverged",
    }
    for name, fault in faults.items():
        with pytest.raises(Fault, match=fault):
            emulator.bind(name, (1, 1, 1), 64, [np.uint64(x)])()
    emulator.bind("no_barrier", (1, 1, 1), 64, [np.uint64(x)])()
    emulator.copy((found := np.empty(64, np.float32)).ctypes.data, x, 256)
    assert set(found) == {0, 1}
