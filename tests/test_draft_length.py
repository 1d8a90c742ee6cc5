"""The draft's length follows acceptance and costs. Time here is a simulation's, so nothing is timed."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from runtime_core.drafts.drafters import Drafter
from runtime_core.drafts.drafters.base import DraftToken
from runtime_core.drafts.estimates import DENSE_VERIFY_COST, expected_verify_cost
from runtime_core.drafts.speculator import Speculator
from runtime_core.engine import Generation, Options
from runtime_core.graph import Graph, ops
from runtime_core.testing.experts import experts
from runtime_core.text import TextStream


class Simulation(Drafter):
    """The right token is always 1. A step of one token takes a second."""

    def __init__(self, monkeypatch, *, guessing=0.08, per_token=0.15, sequences=1, run_length=1, **speculator):
        self.run_length = run_length
        self.now, self._guessing, self._per_token, self._random = 0, guessing, per_token, random.Random(0)
        monkeypatch.setattr("runtime_core.drafts.speculator.time", SimpleNamespace(perf_counter=lambda: self.now))
        self._speculator, self._sequences = Speculator(self, **speculator), [self._sequence() for _ in range(sequences)]

    def guess(self, sequences):
        self.now += 0 if self.run_length > 1 and sequences[0].draft else self._guessing
        sequences = [each for each in sequences if self.run_length == 1 or len(each.draft) < self.run_length]
        return {each: DraftToken(1 if self._random.random() < self._accuracy else 2, 0.9) for each in sequences}

    def keep_only(self, running):
        pass

    def speed_up(self, accuracy, steps=400):
        self._accuracy, started, before = accuracy, self.now, self._mean_length()
        for _ in range(steps):
            batch = [(each, 1) for each in self._sequences]
            batch = self._speculator.extend(batch, SimpleNamespace(reserve=lambda *_: True), 512)
            for sequence, count in batch:
                sequence.computed += count
                sequence.consume(np.ones(count, np.int32))
            seconds = self._seconds(sum(count for _, count in batch)) * self._random.uniform(0.85, 1.15)
            self.now += seconds
            self._speculator.learn(seconds)
        return (self._mean_length() - before) * self._seconds(len(batch)) / (self.now - started)

    def next_request(self):
        self._sequences = [self._sequence()]
        return self

    def _mean_length(self):
        return np.mean([len(each.tokens) for each in self._sequences])

    def _seconds(self, tokens):
        return 1 + self._per_token * (tokens - 1)

    def _sequence(self):
        text = TextStream(lambda token: b"", ())
        sequence = Generation([1], Options(), text=text, end_tokens=frozenset(), vocab_size=3, cancel=print)
        sequence.fit(10**6)
        return sequence


@pytest.mark.parametrize("accuracy", [0.5, 0.7, 0.9, 1.0])
def test_it_comes_near_the_best_fixed_length(accuracy, monkeypatch):
    best = max(sum(accuracy**i for i in range(k + 1)) / (1 + 0.23 * k) for k in range(16))
    assert Simulation(monkeypatch).speed_up(accuracy) > 0.9 * best


@pytest.mark.parametrize("accuracy", [0.6, 0.9])
def test_a_block_of_guesses_is_paid_for_once(accuracy, monkeypatch):
    best = max(sum(accuracy**i for i in range(k + 1)) / (1.4 + 0.15 * k) for k in range(8))
    assert Simulation(monkeypatch, guessing=0.4, run_length=7).speed_up(accuracy) > 0.9 * best


@pytest.mark.parametrize("drafter", [{}, {"guessing": 0.3, "run_length": 7}], ids=["chain", "block"])
def test_it_stops_on_hard_text_and_comes_back(drafter, monkeypatch):
    simulation = Simulation(monkeypatch, **drafter)
    for accuracy, least in ((0.9, 1.9), (0, 0.95), (0.9, 1.9)):
        assert simulation.speed_up(accuracy) > least


def test_a_short_request_starts_from_what_the_earlier_ones_learnt(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.speed_up(0)
    assert np.mean([simulation.next_request().speed_up(0, steps=50) for _ in range(8)]) > 0.95
    assert simulation.next_request().speed_up(0.9, steps=50) > 1.5


@pytest.mark.parametrize("costs", [{"guessing": 1.0}, {"per_token": 1.0}, {"per_token": 0.5, "sequences": 32}], ids=str)
def test_a_good_draft_that_cannot_pay_costs_little(costs, monkeypatch):
    assert Simulation(monkeypatch, **costs).speed_up(0.8) > 0.95


class WithExperts(Simulation):
    """Experts are 70% of a step, and each token chooses 8 of 128. Only those that no other token chose cost more."""

    def _seconds(self, tokens):
        return 0.3 + 0.05 * (tokens - 1) + 0.7 * 16 * (1 - (15 / 16) ** tokens)


@pytest.mark.parametrize("accuracy", [0.3, 0.7, 0.9, 1.0])
def test_it_learns_that_verifying_costs_more_with_experts(accuracy, monkeypatch):
    simulation = WithExperts(monkeypatch, guessing=0)
    best = max(sum(accuracy**i for i in range(k + 1)) / simulation._seconds(k + 1) for k in range(16))
    assert simulation.speed_up(accuracy) > 0.9 * best


def test_the_first_answer_of_a_model_with_experts_does_not_pay_for_the_lesson(monkeypatch):
    node = experts(count=16, active=1, width=32, hidden_width=4096)  # the experts are nearly all that it reads
    cost = expected_verify_cost(Graph({"y": ops.SiLU(name="out", x=node)}, cuts=[node.x]))
    assert cost == pytest.approx(15 / 16, abs=0.05)
    assert WithExperts(monkeypatch, verify_cost=DENSE_VERIFY_COST).speed_up(0.5, steps=60) < 0.9
    assert WithExperts(monkeypatch, verify_cost=0.7 * cost).speed_up(0.5, steps=60) > 0.9
