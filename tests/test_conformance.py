"""The suite passes sound backends, and catches each of these broken ones."""

from dataclasses import replace

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core.backend import REUSE, Reuse, Verdict, hookimpl, host_view
from runtime_core.graph import ops
from runtime_core.reference.operations import OPERATIONS
from runtime_core.scheduler import Scheduler
from runtime_core.testing import CHECKS, Subject, run_checks, write_tiny_model
from runtime_core.testing.tiny import random_tokens
from tests.support.capturing import Captured, Capturing
from tests.support.conformance import NATIVE_OPERATIONS, OPTIONAL_OPERATIONS, assert_passes
from tests.support.reference import load_reference, reference_logits
from tests.support.sweeps import sweep


@pytest.mark.parametrize("check", sweep(CHECKS, usually=[c for c in CHECKS if "weights:" not in c.name]), ids=str)
def test_a_sound_backend_that_pads_and_captures(check, install_plugin):
    install_plugin("capturing", **Capturing.plugin())
    assert_passes(check, "capturing", native=OPERATIONS, tolerance=1e-4)


def test_the_suites_own_model_is_a_real_llama(tmp_path):
    path, tokens = write_tiny_model(tmp_path / "tiny.gguf", types=["Q4_K", "F16", "Q8_0"]), random_tokens(40)
    with LLM(path, device="numpy") as llm:
        np.testing.assert_allclose(llm.logits(tokens), reference_logits(load_reference(path), tokens), atol=1e-3)


def test_every_operation_is_in_the_graph_of_an_operations_check(monkeypatch):
    class Seen(Exception):
        pass

    def record(self, graph, *arguments):
        checked.update(map(type, graph.nodes))
        raise Seen

    checked = set()
    monkeypatch.setattr(Scheduler, "__init__", record)
    for check in CHECKS:
        if check.name.startswith("operation"):
            with pytest.raises(Seen):
                check(Subject("numpy"))
    declared = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, ops.Node)}
    assert (
        checked
        == set(OPERATIONS)
        == declared - {ops.Node, ops.Opaque, ops.Recurrent, ops.BaseAttention, ops.BaseExperts}
    )


def test_an_operation_that_plugins_need_not_run_natively_has_a_decomposition():
    decomposable = {kind for kind in OPERATIONS if kind.decompose is not ops.Node.decompose}
    assert set(OPERATIONS) - {*NATIVE_OPERATIONS, *OPTIONAL_OPERATIONS} <= decomposable


def edits(kind, change):
    """A backend that loads each node of a kind wrongly."""

    class Editing(Capturing):
        @hookimpl
        def load_graph(self, graph, limits):
            copies = {}
            for node in graph.nodes:
                inputs = {name: copies[x] for name, x in vars(node).items() if isinstance(x, ops.Node)}
                copies[node] = replace(node, **inputs | (change(node) if isinstance(node, kind) else {}))
            return super().load_graph(type(graph)({name: copies[node] for name, node in graph.outputs.items()}), limits)

    return Editing


def shifted_q5(node):
    kind = node.weight.type
    return {"weight": replace(node.weight, type=replace(kind, zero=15))} if kind.name == "Q5_0" else {}


class PadsIntoALiveBlock(Capturing):
    def padding_block(self, step):
        return step.block_tables[0, 0]


class AddressAsId(Capturing):
    @hookimpl
    def buffer_id(self, buffer):
        return host_view(buffer).ctypes.data


class AlwaysReuses(Capturing):
    @hookimpl
    def check_reuse(self):
        return REUSE


class IgnoresRebind(Capturing):
    class executable(Captured):
        def unbind(self):
            return True

    @hookimpl
    def check_reuse(self, executable, state):
        return REUSE if executable.state is state else Reuse(verdict=Verdict.REBIND)


class CopiesHalf(Capturing):
    @hookimpl
    def memory_pool(self):
        pool = super().memory_pool()
        copy = pool.allocator.copy
        pool.allocator.copy = lambda source, target: copy(replace(source, nbytes=source.nbytes // 2), target)
        return pool


class FreezesPositions(Capturing):
    class executable(Captured):
        def run(self, step):
            first = vars(self).setdefault("positions", {}).setdefault(len(step.tokens), step.positions)
            return super().run(replace(step, positions=first))


class HasShortPositions(Capturing):
    class executable(Captured):
        def run(self, step):
            return super().run(replace(step, positions=step.positions.astype(np.float16).astype(np.int32)))


class MasksByMultiplying(Capturing):
    class executable(Captured):
        def run(self, step):
            stored = sum(host_view(buffer).view(np.float32).sum() for buffer in self.state.values())
            return {name: rows + 0 * stored for name, rows in super().run(step).items()}


class KeysByPosition(Capturing):
    @hookimpl
    def graph_key(self, step):
        return self.bucket(step), int(step.positions[0])


class ClosesSharedWeights(Capturing):
    class executable(Captured):
        def close(self):
            if self.cacheable:
                for values in self._program._expanded.values():
                    values[:] = 0


class SharesAProgram(Capturing):
    programs = {}  # noqa: RUF012

    @hookimpl
    def load_graph(self, graph, limits):
        program = self.programs.setdefault(len(graph.nodes), super().load_graph(graph, limits))
        program.close = lambda: None
        return program


class LeaksScratch(Capturing):
    @hookimpl
    def memory_pool(self):
        self.pool = super().memory_pool()
        return self.pool

    @hookimpl
    def compile_graph(self, program, step, state):
        self.pool.allocate(100)
        return super().compile_graph(program, step, state)


class SupportsNothing(Capturing):
    @hookimpl
    def supports(self, node):
        return False


BROKEN = {
    "ignores the window": (edits(ops.Attention, lambda _: {"window": None}), ": Attention with a window"),
    "is one off in the window": (edits(ops.Attention, lambda _: {"window": 11}), ": Attention with a window"),
    "has its own epsilon": (edits(ops.RMSNorm, lambda _: {"epsilon": 1e-6}), "RMSNorm"),
    "drops the bias": (edits(ops.Linear, lambda _: {"bias": None}), "with a bias"),
    "ignores the row order": (edits(ops.Linear, lambda n: {"weight": replace(n.weight, row_order=None)}), "reordered"),
    "misreads a type": (edits(ops.Linear, shifted_q5), "Linear in Q5_0"),
    "pads into a live block": (PadsIntoALiveBlock, "padding"),
    "takes an address for an id": (AddressAsId, "ids are never"),
    "always reuses": (AlwaysReuses, "notices new ones"),
    "ignores a rebind": (IgnoresRebind, "a rebind takes up"),
    "copies half of KV": (CopiesHalf, "with the pool buffer"),
    "freezes positions": (FreezesPositions, "a batch of unequal"),
    "has 16-bit positions": (HasShortPositions, "large positions"),
    "masks by multiplying": (MasksByMultiplying, "blocks that held NaN"),
    "keys by position": (KeysByPosition, "keys"),
    "closes shared weights": (ClosesSharedWeights, "eviction"),
    "shares a program by node count": (SharesAProgram, "lookalikes"),
    "leaks as it runs": (LeaksScratch, "a repeated workload"),
    "leaks at close": (LeaksScratch, "closing gives"),
    "supports nothing": (SupportsNothing, "a whole prompt"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_backend_is_caught(fault, install_plugin):
    device, check = BROKEN[fault]
    install_plugin("broken", **device.plugin())
    for outcome in run_checks(Subject("broken"), check):  # it raises if no check has such a name
        assert outcome.status == "failed"
        assert "Error" not in outcome.reason  # not by a slip in this file
