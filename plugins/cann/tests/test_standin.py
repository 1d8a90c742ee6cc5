"""Each kind of mistake that the stand-in is there to notice, made on purpose."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from ctypes import byref, c_uint64, c_void_p

import numpy as np
import pytest

from runtime_core.errors import DeviceError
from runtime_core_cann.ascendcl.aclnn import Call, Launcher
from runtime_core_cann.ascendcl.pyacl import choose_binding
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.ascendcl.tensor import BF16, BOOL, F16, F32, INT4, INT8, INT32, INT64, Tensor
from runtime_core_cann.memory import MappingAllocator, PlainAllocator

SIZE, SLOT = 2**22, 2**20


class Bench:
    """A stream with one block of memory, in which a tensor's `memory` is its offset."""

    def __init__(self, npu, stream):
        self.npu, self.stream, self.allocator = npu, stream, PlainAllocator(stream)
        self.block = self.allocator.allocate(SIZE)
        self.workspace = self.block + 3 * SLOT
        self.launcher = Launcher(stream, lambda offset: self.block + offset, lambda nbytes: self.workspace)

    def launch(self, operator, *arguments):
        self.launcher.launch([Call(operator, arguments)])

    def silu(self, out=SLOT):
        self.launch("Silu", Tensor.dense(0, F32, 16), Tensor.dense(out, F32, 16))

    @contextmanager
    def refused(self, rule):
        with pytest.raises(DeviceError, match=re.escape(rule)):
            yield
        assert self.npu.broken_rule()


@pytest.fixture
def bench(npu):
    with closing(Stream(choose_binding()[0], 0)) as stream:
        bench = Bench(npu, stream)
        yield bench
        stream.synchronize()
        bench.allocator.free(bench.block)


def test_new_memory_is_nan_and_work_waits_for_a_synchronise(bench):
    found = np.ones(4, np.float32)
    bench.stream.call("aclrtMemsetAsync", bench.block, 16, 0, 16, bench.stream.handle)
    bench.stream.call("aclrtMemcpy", found.ctypes.data, 16, bench.block, 16, 2)
    assert np.isnan(found).all()
    bench.stream.download(bench.block, found)
    assert not found.any()


def test_a_device_address_is_not_a_host_address(bench):
    with bench.refused("the kind of copy does not fit"):
        bench.stream.call("aclrtMemcpy", bench.block, 16, bench.block + 64, 16, 1)
    assert bench.block >> 48  # beyond what a process can address


@pytest.mark.parametrize("dtype", [F16, BF16], ids=lambda dtype: dtype.name)
def test_rounding_is_to_the_nearest_even(bench, dtype):
    """Every 16-bit value and every tie between two, with their neighbours in float32."""
    step = 2**12 if dtype is F16 else 2**15
    exponents = range(100 << 23, 145 << 23, step) if dtype is F16 else range(0, (255 << 23) + 1, step)
    bits = (np.array(exponents, np.int64)[:, None] + [0, 1, 2**31 - 1]).astype(np.uint32).reshape(-1)
    values = bits.view(np.float32)
    wide, narrow = Tensor.dense(0, F32, len(values)), Tensor.dense(2 * SLOT, dtype, len(values))
    bench.stream.upload(bench.block, values)
    bench.launch("Cast", wide, dtype.code, narrow)
    bench.launch("Cast", narrow, F32.code, wide)
    bench.stream.download(bench.block, found := np.empty_like(values))
    rounded = dtype.encode(values)
    wanted = rounded.astype(np.float32) if dtype is F16 else (rounded.astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(found, wanted)


def test_bounds_alignment_and_the_tail(bench):
    with bench.refused("not aligned to 32 bytes"):
        bench.silu(out=SLOT + 16)
    with bench.refused("or the tail of one"):
        bench.silu(out=64)
    bench.silu(out=SIZE - 64)
    with bench.refused("leaves live memory"):
        bench.stream.synchronize()


def test_an_index_out_of_range(bench):
    bench.stream.upload(bench.block + SLOT, np.array([4], np.int32))
    table, index, out = Tensor.dense(0, F16, 4, 8), Tensor.dense(SLOT, INT32, 1), Tensor.dense(2 * SLOT, F16, 1, 8)
    bench.launch("IndexSelect", table, 0, index, out)
    with bench.refused("an index is out of range"):
        bench.stream.synchronize()


def test_a_workspace_that_is_freed_under_queued_work_or_a_graph(bench):
    def multiply():
        bench.launch("Mul", *(Tensor.dense(slot * SLOT, F32, 16) for slot in range(3)))

    bench.workspace = bench.allocator.allocate(SLOT)
    graph = bench.stream.capture(multiply)
    multiply()
    bench.allocator.free(bench.workspace)
    with bench.refused("leaves live memory"):
        bench.stream.synchronize()
    bench.stream.call("aclmdlRIExecuteAsync", graph, bench.stream.handle)
    with bench.refused("the graph is still running"):
        bench.stream.call("aclmdlRIDestroy", graph)
    with bench.refused("leaves live memory"):
        bench.stream.synchronize()
    bench.stream.call("aclmdlRIDestroy", graph)


def test_an_executor_serves_one_launch_with_its_whole_workspace(bench):
    functions, size, executor = bench.stream.binding.functions, c_uint64(), c_void_p()
    tensors = [bench.launcher._describe(Tensor.dense(slot * SLOT, F32, 16)) for slot in range(3)]
    assert functions["aclnnMulGetWorkspaceSize"](*tensors, byref(size), byref(executor)) == 0
    assert (bench.npu.leaks()["executors"], bench.npu.leaks()["tensors"]) == (1, 3)
    for given, rule in ((size.value - 1, "the workspace is too small"), (size.value, "the handle is not a live one")):
        assert functions["aclnnMul"](bench.workspace, given, executor, bench.stream.handle)
        assert rule in bench.npu.broken_rule()
    assert not any(map(functions["aclDestroyTensor"], tensors))


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda bench: bench.stream.synchronize(), "the stream is being captured"),
        (lambda bench: bench.allocator.allocate(64), "a capture bars this call"),
        (lambda bench: bench.stream.call("aclrtMemcpy", bench.block, 8, bench.block + 64, 8, 3), "a capture bars"),
    ],
)
def test_what_a_capture_bars(bench, mistake, rule):
    with bench.refused(rule):
        bench.stream.capture(lambda: mistake(bench))


def test_a_global_capture_bars_other_threads_and_ends_on_its_own(bench):
    stream = bench.stream
    stream.call("aclmdlRICaptureBegin", stream.handle, 0)
    with ThreadPoolExecutor(1) as other:
        with bench.refused("a capture bars this call"):
            other.submit(bench.allocator.allocate, 64).result()
        with bench.refused("ends on the thread that began it"):
            other.submit(stream.call, "aclmdlRICaptureEnd", stream.handle).result()
    stream.call("aclmdlRIDestroy", stream.call("aclmdlRICaptureEnd", stream.handle))


def test_contexts_belong_to_threads_and_memory_to_devices(bench):
    call, bench.npu["devices"] = bench.stream.binding.call, 2
    with bench.refused("this thread has no context"), ThreadPoolExecutor(1) as other:
        other.submit(call, "aclrtSynchronizeStream", bench.stream.handle).result()
    with closing(Stream(bench.stream.binding, 1)) as second:
        with bench.refused("the stream belongs to another context"):
            call("aclrtSynchronizeStream", bench.stream.handle)
        with bench.refused("the memory is another device's"):
            second.upload(bench.block, np.zeros(1))


def test_a_device_that_ran_an_operator_is_never_torn_down(bench):
    bench.silu()
    with bench.refused("aclnn still points into the context's memory"):
        for _ in range(bench.npu["device references"]):
            bench.stream.call("aclrtResetDevice", 0)


def test_the_rules_of_virtual_memory(bench):
    allocator = MappingAllocator(bench.stream)
    granule = allocator.granularity
    with bench.refused("not for huge pages"):
        bench.stream.call("aclrtReserveMemAddress", granule, 0, 0, 0)
    allocator.map(start := allocator.reserve(2 * granule), 0, granule)
    for offset, size, rule in (
        (granule, 64, "not whole granules"),
        (2 * granule, granule, "not reserved granules"),
        (0, granule, "mapped already"),
    ):
        with bench.refused(rule):
            allocator.map(start, offset, size)
    with bench.refused("still mapped"):
        allocator.release(start, 2 * granule)
    allocator.unmap(start, 0, granule)
    allocator.release(start, 2 * granule)


@pytest.mark.parametrize(
    ("dtype", "k", "n", "rule"),
    [(F16, 64, 65_536, "above 65535"), (F16, 32, 8, "group size"), (F32, 64, 8, "not of one 16-bit type")],
)
def test_the_limits_of_a_quantised_product(bench, dtype, k, n, rule):
    x, out = Tensor.dense(0, dtype, 1, k), Tensor.dense(0, dtype, 1, n)
    weight = Tensor.dense(0, INT8, k, n), Tensor.dense(0, dtype, k // 32, n)
    with bench.refused(rule):
        bench.launch("WeightQuantBatchMatmulV2", x, *weight, None, None, None, None, 32, out)


@pytest.mark.parametrize(
    ("chip", "dtype", "size", "block", "length", "rule"),
    [
        (910, F32, 16, 128, 128, "one 16-bit type"),
        (910, F16, 40, 128, 128, "the head size"),
        (910, F16, 16, 16, 16, "the block size"),
        (910, F16, 16, 128, 256, "fewer blocks than the lengths add up to"),
        (950, F16, 16, 128, 128, "the 950 does not have V2"),
    ],
)
def test_the_limits_of_attention(bench, chip, dtype, size, block, length, rule):
    bench.npu["chip"], most = chip, 2**31 - 1
    x, cache = Tensor.dense(0, dtype, 1, 2, 1, size), [Tensor.dense(0, dtype, 1, block, size)]
    mask, tables = Tensor.dense(0, BOOL, 1, 1, 2, length), Tensor.dense(0, INT32, 1, length // block)
    inputs = x, cache, cache, None, mask, None, (length,), *[None] * 7, tables, *[None] * 9
    settings = 1, 1.0, most, most, b"BSND", 1, 0, 0, block, 0, False, 0, 0
    with bench.refused(rule):
        bench.launch("FusedInferAttentionScoreV2", *inputs, *settings, x, None)


@pytest.mark.parametrize(
    ("chip", "codes", "has_offsets", "rule"),
    [(910, INT8, True, "only 4-bit"), (950, INT4, True, "not on the 950"), (910, INT4, False, "scales and offsets")],
)
def test_the_limits_of_a_grouped_product(bench, chip, codes, has_offsets, rule):
    bench.npu["chip"] = chip
    x, stack, scales = (
        [Tensor.dense(0, F16, 1, 64)],
        [Tensor.dense(0, codes, 2, 64, 64)],
        [Tensor.dense(0, F16, 2, 2, 64)],
    )
    inputs = x, stack, None, None, None, scales, scales if has_offsets else None, None, Tensor.dense(0, INT64, 2)
    with bench.refused(rule):
        bench.launch("GroupedMatmulV5", *inputs, None, None, None, 3, 0, 0, 0, None, x, None, None)


def test_a_tensor_may_claim_more_than_is_live_but_its_indexes_may_not(bench):
    table, index = Tensor.dense(2 * SLOT, F16, 2**20, 8), Tensor.dense(SLOT, INT32, 1)
    for row, outcome in ((7, nullcontext()), (2**19, bench.refused("leaves live memory"))):
        bench.stream.upload(bench.block + SLOT, np.array([row], np.int32))
        bench.launch("IndexSelect", table, 0, index, Tensor.dense(0, F16, 1, 8))
        with outcome:
            bench.stream.synchronize()
