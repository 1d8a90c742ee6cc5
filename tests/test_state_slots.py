"""Slots of recurrent state, with integers alone. A slot holds the tokens that its state would have seen."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime_core.backend import Limits
from runtime_core.engine.batch_scheduler import BatchScheduler
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.engine.sequence import Sequence
from runtime_core.engine.steps import build_step
from runtime_core.scheduler.kv_groups import FULL, RECURRENT, make_groups
from runtime_core.scheduler.validation import validate_step
from runtime_core.tracing.timeline import Timeline

END = 1


class Answer(Sequence):
    """Appends the tokens of `answer`."""

    def __init__(self, prompt, answer):
        super().__init__(list(prompt), first_wanted=len(prompt) - 1, output="logits")
        self.whole, self.cached = [*prompt, *answer], None

    preamble = property(lambda self: self.tokens.index(END) if END in self.tokens else 0)

    def start(self):
        self.cached = self.computed if self.cached is None else self.cached

    fit = consume = cancel = fail = None


class Machine:
    """Plays the engine, the KV storage and the device."""

    timeline = Timeline()

    def __init__(self, *, block_size=16, slots=100, blocks=10_000, step_tokens=512, cached_tokens=50_000, per_slot=1):
        self.block_size, self.max_blocks = block_size, {FULL: blocks, RECURRENT: slots}
        self.blocks = {FULL: 0, RECURRENT: 0}
        self.limits = Limits(tokens=step_tokens, sequences=4, tentative=4)
        self.kv_groups = make_groups(block_size=block_size, window=0, step_tokens=0, blocks_per_slot=per_slot)
        self.manager = BlockManager(self, dict.fromkeys(self.kv_groups, cached_tokens))
        self.batches = BatchScheduler(self.limits, self.manager)
        self.slots, self.random = {0: ([], [])}, random.Random(0)

    def grow(self, blocks):
        self.blocks |= blocks

    def run(self, *sequences, mishaps=0.0, drafts=False):
        self.batches.waiting.extend(sequences)
        while self.batches.running or self.batches.waiting:
            self._step(mishaps, drafts)
            if self.batches.running and self.random.random() < mishaps / 8:
                self.batches.remove(self.random.choice(self.batches.running))
        stats = self.manager.stats()
        assert stats["used_slots"] == stats["used_blocks"] == 0
        return [sequence.cached for sequence in sequences]

    def _step(self, mishaps, drafts):
        batch = self.batches.next_batch()
        if drafts and all(sequence.pending == 1 for sequence, _ in batch) and 5 * len(batch) <= self.limits.tokens:
            batch = [(sequence, 1 + self._draft(sequence)) for sequence, _ in batch]
        step, _ = build_step(batch)
        sizes = {"vocab_size": 10**6, "context": 10**6, "blocks": self.blocks, "block_size": self.block_size}
        validate_step(step, self.limits, **sizes)
        for (sequence, count), source, target, replayed, tentative in zip(batch, *step.recurrence, strict=True):
            settled, kept = self.slots[source]
            assert settled + kept[:replayed] == sequence.tokens[: sequence.computed]
            seen = (sequence.tokens + sequence.draft)[: sequence.computed + count]
            self.slots[target] = seen[: len(seen) - tentative], seen[len(seen) - tentative :]
        for sequence, count in batch:
            self._consume(sequence, count, thrown_away=self.random.random() < mishaps)

    def _draft(self, sequence):
        right = sequence.whole[len(sequence.tokens) : -1][: self.random.randrange(5)]
        sequence.draft = [token + (self.random.random() < 0.2) for token in right]
        if not self.manager.reserve(sequence):
            sequence.draft = []
        return len(sequence.draft)

    def _consume(self, sequence, count, *, thrown_away):
        past, draft, sequence.draft = sequence.computed, sequence.draft, []
        settled = sequence.settled(past + count)
        answers = not thrown_away and settled == len(sequence.tokens)
        for guess in [*draft, None] if answers else ():
            sequence.tokens.append(sequence.whole[len(sequence.tokens)])
            sequence.first_wanted += 1
            if guess != sequence.tokens[-1]:
                break
        sequence.computed = past if thrown_away else min(past + count, len(sequence.tokens) - 1)
        self.manager.advance(sequence, past, settled)
        if answers:
            self.manager.publish(sequence, sequence.computed)
        if sequence.tokens == sequence.whole:
            self.batches.remove(sequence)


def text(length, seed):
    return random.Random(seed).choices(range(2, 1000), k=length)


@given(
    requests=st.lists(st.tuples(st.integers(0, 330), st.integers(1, 60), st.integers(1, 70)), min_size=1, max_size=9),
    slots=st.integers(5, 14),
    blocks=st.integers(31, 90),
    step_tokens=st.sampled_from([7, 48, 512]),
    cached_tokens=st.sampled_from([0, 100, 5000]),
)
def test_every_step_starts_from_its_own_tokens_whatever_befalls_it(requests, **settings):
    """Prompts branch off one text, under preemption, eviction, drafts, reruns and cancellations."""
    machine, shared = Machine(**settings), [*text(150, 0), END, *text(180, 1)]
    for _ in range(2):
        answers = [Answer(shared[:same] + text(own, same), text(count, own)) for same, own, count in requests]
        machine.run(*answers, mishaps=0.1, drafts=True)
        machine.run(*(Answer(each.whole, [5]) for each in answers))


@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize("slots", [5, 100])
@pytest.mark.parametrize("keeps_thinking", [False, True])
def test_a_turn_computes_its_new_text_and_at_most_128_tokens_more(keeps_thinking, slots, block_size):
    machine, history, known = Machine(block_size=block_size, slots=slots), [*text(20, 0), END], 0
    for turn in range(20):
        history += text(5 + 13 * (turn % 7), turn)
        opening, thinking, reply = [7, 8], text(200, -turn), text(3 + 40 * (turn % 3), 100 + turn)
        [cached] = machine.run(Answer(history + opening, thinking + reply), drafts=True)
        assert known - 128 <= cached <= known
        known = len(history) + keeps_thinking * len(opening + thinking + reply)
        history += keeps_thinking * (opening + thinking) + reply


def test_agents_share_the_state_of_a_system_prompt_even_after_a_long_chat():
    machine, system = Machine(per_slot=10_000), [*text(500, 0), END]
    history = system + text(60, 1)
    for turn in range(20):
        machine.run(Answer(history, answer := text(50, turn)), Answer(text(90, -turn - 1), [5]))
        history += answer + text(60, 50 + turn)
    assert machine.manager.stats()["cached_slots"] == 16
    assert machine.run(*(Answer(system + text(9, agent), [5]) for agent in range(3))) == [496] * 3


@pytest.mark.parametrize("chats", [1, 5])
def test_chats_that_take_turns_each_keep_three_states(chats):
    machine, histories = Machine(per_slot=10_000), [text(30, chat) for chat in range(chats)]
    for turn in range(8):
        for history in histories:
            known = len(history)
            history += text(100, 10 + turn)
            [cached] = machine.run(Answer([*history, 7, 8], text(80, turn + 50)))
            assert cached >= known - 40 - 32
            history += text(40, turn)
    assert machine.manager.stats()["cached_slots"] == 3 * chats


def test_agents_that_arrive_together_wait_for_the_first_ones_system_prompt():
    system = [*text(300, 0), END]
    assert Machine().run(*(Answer(system + text(60, agent), [5]) for agent in range(1, 5))) == [0, 288, 288, 288]


def test_a_step_that_is_thrown_away_costs_only_itself_but_an_earlier_token_costs_a_restart():
    machine, sequence = Machine(step_tokens=48), Answer(text(300, 0), [5])
    machine.batches.waiting.append(sequence)
    for mishaps in (0, 1, 0):
        machine._step(mishaps, drafts=False)
    assert sequence.computed == 96
    sequence.computed -= 1  # as when a draft model is asked for the same guess again
    machine._step(0, drafts=False)
    assert sequence.computed == 48


def test_a_state_is_saved_where_two_prompts_forked():
    machine, shared = Machine(), text(300, 0)
    assert [machine.run(Answer(shared + text(90, seed), [5]))[0] for seed in range(1, 4)] == [0, 0, 288]


def test_a_state_is_evicted_with_its_kv():
    machine = Machine(cached_tokens=320)
    for seed in range(3):
        machine.run(Answer(text(300, seed), [5]))
        assert machine.manager.stats()["cached_slots"] == 1
