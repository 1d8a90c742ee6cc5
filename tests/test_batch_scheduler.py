"""Batching and block tables, with integers alone."""

from hypothesis import given
from hypothesis import strategies as st

from runtime_core import OutOfMemory
from runtime_core.backend import Limits
from runtime_core.engine.batch_scheduler import BatchScheduler
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.scheduler.kv_groups import FULL, make_groups
from runtime_core.tracing.timeline import Timeline

BLOCK = 4


class Storage:
    block_size, timeline = BLOCK, Timeline()
    kv_groups = make_groups(block_size=BLOCK, window=0, step_tokens=0)

    def __init__(self, max_blocks, real_blocks=None):
        self.max_blocks, self.real_blocks, self.sizes = {FULL: max_blocks}, real_blocks or max_blocks, []

    def grow(self, blocks):
        assert blocks[FULL] <= self.max_blocks[FULL]
        if blocks[FULL] > self.real_blocks:
            raise OutOfMemory("no more")
        self.sizes.append(blocks[FULL])


class Counted:
    def __init__(self, prompt, answer, token=None):
        self.tokens, self.longest = [token or id(self)] * prompt, prompt + answer
        self.tables, self.computed, self.error = {}, 0, None

    length = property(lambda self: len(self.tokens))
    pending = ready = property(lambda self: len(self.tokens) - self.computed)
    state = None
    spans = ()

    def start(self):
        pass

    def fail(self, error):
        self.error = error


def drain(batcher, limits):
    """Runs everything to its end, checking each step, and returns the steps' token counts."""
    steps = []
    while batcher.running or batcher.waiting:
        batch = batcher.next_batch()
        steps.append([count for _, count in batch])
        assert len(steps) < 5000
        assert sum(steps[-1]) <= limits.tokens
        assert len(batch) <= limits.sequences
        held = [block for sequence in batcher.running for block in sequence.tables[FULL].blocks]
        assert len(set(held)) == len(held) == batcher.blocks.pools[FULL].stats()["used_blocks"]
        assert all(0 < block <= batcher.blocks.pools[FULL].total for block in held)
        for sequence, count in batch:
            sequence.computed += count
            assert count > 0 <= sequence.pending
            assert sequence.computed <= BLOCK * len(sequence.tables[FULL].blocks)
            if not sequence.pending:
                sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.longest:
                batcher.remove(sequence)
    assert batcher.blocks.pools[FULL].stats()["used_blocks"] == 0
    return steps


def run(requests, storage, shared=None, **limits):
    batcher = BatchScheduler(Limits(**limits), BlockManager(storage), shared)
    batcher.waiting.extend(sequences := [Counted(*request) for request in requests])
    return sequences, drain(batcher, Limits(**limits))


@given(
    requests=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=8),
    blocks=st.integers(2, 30),
    tokens=st.integers(1, 50),
    sequences=st.integers(1, 8),
    shared=st.sampled_from([None, 1, 5]),
)
def test_whatever_fits_alone_finishes_and_the_rest_fails(requests, blocks, **limits):
    for sequence in run(requests, Storage(1000, real_blocks=blocks), **limits)[0]:
        fits = sequence.longest - 1 <= BLOCK * (blocks - 1)
        assert len(sequence.tokens) == sequence.longest if fits else isinstance(sequence.error, OutOfMemory)


def test_a_long_prompt_holds_no_answer_up():
    _, steps = run([(2, 5), (25, 2)], Storage(100), tokens=8, sequences=4)
    assert steps == [[2, 6], [1, 7], [1, 7], [1, 5], [1, 1]]


def test_beside_an_answer_a_step_is_shorter():
    _, steps = run([(8, 4), (25, 1)], Storage(100), shared=3, tokens=8, sequences=4)
    assert steps == [[8], [1, 3], [1, 4], [1, 4], [8], [6]]


def test_a_short_prompt_passes_a_long_one_and_its_twin_waits_for_the_prefix_cache():
    _, steps = run([(40, 1, 7), (40, 1, 7), (3, 1)], Storage(100), tokens=8, sequences=4)
    assert steps[:3] == [[5, 3], [8], [8]]


def test_kv_doubles_up_to_its_budget():
    storage = Storage(max_blocks=301)
    run([(1, 1200)], storage, tokens=8, sequences=1)
    assert storage.sizes == [65, 129, 257, 301]
