import logging

import numpy as np
import pytest

from runtime_core.backend import CapturePolicy, DeviceOptions, Executable, GraphCache, Limits, Shape
from runtime_core.errors import DeviceError, OutOfMemory
from runtime_core.graph import Step


class Recorded(Executable):
    nbytes, closed = 100, False

    def run(self, step):
        return {}

    def close(self):
        self.closed = True


def policy(max_bytes=1000, **options):
    return CapturePolicy(GraphCache(max_bytes=max_bytes), DeviceOptions(threads=1, given=options))


def test_a_shape_is_captured_once_it_recurs_and_at_once_after_that():
    captures = policy()
    assert [bool(captures.attempt(key, Recorded)) for key in "abaacb"] == [False, False, True, True, False, True]


def test_graphs_can_be_turned_off():
    captures = policy(graphs="off")
    assert not any(captures.attempt("a", Recorded) for _ in range(3))


@pytest.mark.parametrize("failure", [DeviceError, OutOfMemory])
def test_a_failed_capture_is_reported_once_and_seldom_tried_again(failure, caplog):
    captures, tries = policy(), []

    def fail():
        tries.append(None)
        raise failure("no streams are left", remedy="close something")

    assert not any(captures.attempt("a", fail) for _ in range(600))
    assert len(tries) == 3
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "(no streams are left)" in warning
    assert any(captures.attempt("a", Recorded) for _ in range(257))


def test_a_graph_that_the_cache_would_refuse_is_closed_and_not_captured_for_every_step():
    captures, made = policy(max_bytes=99), []
    assert not any(captures.attempt("a", lambda: made.append(Recorded()) or made[-1]) for _ in range(50))
    assert [graph.closed for graph in made] == [True]


def test_keys_that_never_recur_are_forgotten():
    captures = policy()
    assert not any(captures.attempt(key, Recorded) for key in [*range(5000), 0])


@pytest.mark.parametrize(
    ("sizes", "bucket"),
    [((1, 1, 0), (1, 1, 0)), ((3, 2, 3), (4, 2, 4)), ((8, 5, 1), (8, 6, 1)), ((9, 1, 9), (12, 1, 12))],
)
def test_a_bucket_is_a_power_of_two_within_the_limits(sizes, bucket):
    tokens, sequences, rows = (np.zeros(size, np.int32) for size in sizes)
    arrays = {"tokens": tokens, "positions": tokens, "past_lengths": sequences, "starts": sequences, "rows": rows}
    step = Step(**arrays, block_tables=sequences[:, None], outputs=("logits", "argmax"))
    assert Shape.of(step).bucket(Limits(tokens=12, sequences=6)) == (*bucket, ("argmax", "logits"))
