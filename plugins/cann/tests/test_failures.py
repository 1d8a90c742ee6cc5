"""A failure ends in a right answer or a clear error. The fixture `npu` sees to it that nothing leaks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from plugins.cann.tests.small_graphs import POOLS, attention, compared, decode
from plugins.cann.tests.standin.control import DEVICE_FAULT, OUT_OF_MEMORY
from runtime_core import LLM
from runtime_core.errors import DeviceError, OutOfMemory

CALLS = [
    *("aclInit", "aclrtSetDevice", "aclrtGetCurrentContext", "aclrtCreateStream", "aclrtGetMemInfo", "aclrtMemcpy"),
    *("aclrtMemGetAllocationGranularity", "aclrtReserveMemAddress", "aclrtMallocPhysical", "aclrtMapMem"),
    *("aclrtMemsetAsync", "aclnnIndexSelectGetWorkspaceSize", "aclmdlRIExecuteAsync"),
]


@pytest.mark.parametrize("binding", ["pyacl", "ctypes"])
@pytest.mark.parametrize("call", CALLS)
def test_an_error_has_the_call_its_code_and_the_drivers_message(npu, pyacl, call, binding):
    npu.fail(call, 507899)
    expected = rf"{call} failed with code 507899 \(an injected failure\); \w"
    with pytest.raises(DeviceError, match=expected), compared(attention(), binding=binding) as pair:
        decode(pair, 3)


@pytest.mark.parametrize("call", ["aclCreateTensor", "aclCreateTensorList"])
def test_a_descriptor_that_cannot_be_made(npu, call):
    npu.fail(call, 100000, after=1)
    with pytest.raises(DeviceError, match=f"{call} returned NULL"), compared(attention()) as pair:
        decode(pair, 1)


def test_a_fault_fails_its_request_and_not_the_next(npu, model, check_answer):
    with LLM(model, device="cann") as llm:
        npu.fail("aclrtSynchronizeStream", DEVICE_FAULT, after=10, times=1)
        with pytest.raises(DeviceError, match="aclrtSynchronizeStream failed with code 507015"):
            check_answer(llm)
        check_answer(llm)


@pytest.mark.parametrize("pool", POOLS)
def test_each_allocation_may_be_the_one_that_fails(npu, pool):
    call, npu["least workspace"] = "aclrtMallocPhysical" if pool == "vmm" else "aclrtMalloc", 300_000

    def run():
        with compared(attention(), pool=pool) as pair:
            pair.advance([62])
            decode(pair, 4)

    before, outcomes = npu[call], set()
    run()
    for after in range(npu[call] - before):
        npu.fail(call, OUT_OF_MEMORY, after=after, times=2)  # the pool itself tries twice
        try:
            run()
            outcomes.add("a right answer")
        except OutOfMemory as error:
            outcomes.add("a clear error" if f"{call} failed with code 207001" in str(error) else str(error))
        assert npu.leaks() == {}
    assert outcomes == {"a right answer", "a clear error"}


@pytest.mark.parametrize("cached", [False, True])
def test_an_executor_whose_workspace_does_not_fit_is_destroyed(npu, cached):
    npu["least workspace"], npu["executors are cached"] = npu["memory"], cached
    with pytest.raises(OutOfMemory), compared(attention(), pool="buffer") as pair:
        decode(pair, 1)
    assert npu.leaks() == {}


def test_a_full_device_refuses_a_long_prompt_and_then_takes_a_short_one(npu, model, check_answer):
    with LLM(model, device="cann") as llm:
        npu["memory"] = llm.stats()["pool"]["reserved_bytes"] + 2**21
        with pytest.raises(OutOfMemory):
            llm.generate([5] * 500, max_tokens=1)
        check_answer(llm)


def test_one_thread_drives_two_devices(npu, model, check_answer):
    npu["devices"] = 2
    with LLM(model, device="cann:0=1,cann:1") as llm:
        check_answer(llm, range(20), count=8)
        assert [bool(device["graph_cache"]["hits"]) for device in llm.stats()["devices"].values()] == [True, True]


def test_models_in_other_threads_capture_and_copy_side_by_side(npu, model, check_answer):
    def run(length):
        with LLM(model, device="cann") as llm:
            check_answer(llm, range(length), count=8)
            return llm.stats()["graph_cache"]["compiles"]

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(run, (3, 4, 5)))
