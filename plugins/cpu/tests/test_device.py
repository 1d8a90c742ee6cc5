import contextlib
import sys
import time

import psutil
import pytest

from runtime_core import LLM
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.errors import OptionError
from runtime_core.graph import Graph, Step, ops
from runtime_core.scheduler import Scheduler, choose_device
from runtime_core.testing.tiny import random_tokens, write_tiny_model
from runtime_core_cpu.library import instruction_sets
from tests.support.shapes import embed, linear

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("cpu") / "model.gguf", types=["Q8_0"])


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.skipif(len(instruction_sets()) == 1, reason="this CPU has only the plain path")
def test_auto_takes_it_before_any_other_cpu_backend(model):
    with LLM(model) as llm:
        assert llm.device == "cpu:CPU"


def test_instructions_that_the_cpu_lacks_are_refused(model):
    lacking = next(name for name in ("neon", "avx2") if name not in instruction_sets())
    with pytest.raises(OptionError, match=r"choose from: .*plain"):
        LLM(model, device="cpu", backend_options={"instructions": lacking})


@on_linux
def test_threads_sleep_when_idle_wake_for_work_and_end_with_the_model(model):
    with LLM(model, device="cpu", threads=1) as llm:
        alone = llm.generate(random_tokens(40), **GREEDY).token_ids
    before = thread_ids()
    with LLM(model, device="cpu", threads=64, prefix_cache_tokens=0) as llm:
        threads = [psutil.Process(number) for number in thread_ids() - before]
        assert len(threads) >= 64

        def switches():
            return sum(sum(thread.num_ctx_switches()) for thread in threads)

        for _ in range(2):
            assert eventually(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))
            asleep = switches()
            assert llm.generate(random_tokens(40), **GREEDY).token_ids == alone
            assert eventually(lambda asleep=asleep: switches() >= asleep + 63)
    assert eventually(lambda: thread_ids() <= before)


@on_linux
def test_the_files_pages_are_let_go(tmp_path):
    """The file is its own, since the error of an earlier test's failed load may still hold a mapping of the other."""
    model = write_tiny_model(tmp_path / "model.gguf", types=["Q8_0"])
    with LLM(model, device="cpu") as llm:
        llm.generate(random_tokens(40), **GREEDY)
        (mapped,) = [region for region in psutil.Process().memory_maps() if region.path == str(model)]
        assert mapped.rss < model.stat().st_size / 2


@on_linux
def test_scratch_for_the_largest_step_is_not_resident_until_it_is_used():
    """A tower is loaded for its largest image."""
    graph = Graph({"y": linear("down", ops.GELU(name="active", x=linear("up", embed(64), 4096)), 64)})
    before = psutil.Process().memory_info().rss
    limits = Limits(tokens=16_384, sequences=1)
    with contextlib.closing(
        Scheduler(graph, [(1, [choose_device("cpu")])], DeviceOptions(threads=1), limits)
    ) as scheduler:
        scheduler.reset(context=64, max_blocks=2)
        scheduler.grow(2)
        scheduler.run(Step.padding(graph, 16))
        assert psutil.Process().memory_info().rss - before < scheduler.runners[0].program.nbytes / 10
