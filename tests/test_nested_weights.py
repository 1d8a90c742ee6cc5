"""Every weight that a node holds is counted and hashed, however it is nested."""

from collections import deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from runtime_core import OutOfMemory
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.graph import Graph, Node, graph_digest, ops
from runtime_core.scheduler import Scheduler, choose_device
from runtime_core.testing.tiny import random_weight
from tests.support.probe import Probe

X = ops.Embed(name="x", table=random_weight("x", 4, 32))
A, B = (random_weight(name, 1024, 256) for name in "ab")
Pair = namedtuple("Pair", "gate up")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Holder(Node):
    x: Node
    held: object


@dataclass(frozen=True, slots=True)
class Expert:
    weights: object


class Plain:
    def __init__(self, weights):
        self.weights, self.itself = weights, self


class Slotted:
    __slots__ = "weights"

    def __init__(self, weights):
        self.weights = weights


def deep(a, b):
    chain = [b]
    for _ in range(3000):
        chain = [chain]
    return a, chain


NESTINGS = {
    "tuple": lambda a, b: (a, b),
    "named tuple": Pair,
    "dict of lists": lambda a, b: {"gate": [a], "up": [None, b]},
    "dataclasses": lambda a, b: (Expert(a), Expert(Expert(b))),
    "any object": lambda a, b: Plain([a, b]),
    "a slot and a deque": lambda a, b: Slotted(deque([a, b])),
    "beyond the recursion limit": deep,
}


def graph_of(held):
    return Graph({"y": Holder(name="y", x=X, held=held)})


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_they_are_found_in_order_and_their_bytes_are_hashed(nest):
    assert graph_of(nest(A, B)).weights == [X.table, A, B]
    other_bytes = type(B)(name=B.name, type=B.type, shape=B.shape, storage=B.storage[:-1] + b"\1")
    digests = [graph_digest(graph_of(nest(*weights))) for weights in ((A, B), (A, B), (B, A), (A, other_bytes))]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.mark.parametrize("holder", [Expert, Plain, Slotted])
def test_what_lies_beside_them_is_hashed_in_full(holder):
    changed = np.zeros(5000)
    changed[2500] = 1  # which `repr` would leave out
    assert graph_digest(graph_of(holder((A, np.zeros(5000))))) != graph_digest(graph_of(holder((A, changed))))


def test_they_count_against_a_devices_memory(install_plugin):
    install_plugin("small", **Probe().plugin(free_bytes=A.nbytes + 1000))
    candidates = [(1, [choose_device("small")])]
    with pytest.raises(OutOfMemory, match=r"the weights need up to 1\.0 MiB"):
        Scheduler(graph_of([Expert(A), Expert(B)]), candidates, DeviceOptions(threads=1), Limits(tokens=1, sequences=1))
