"""Finds out how a device runs a graph: natively, decomposed, or not at all."""

import contextlib
from typing import Literal
from unittest import SkipTest

from runtime_core.graph import Graph
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.testing.subject import Subject, expect
from runtime_core.tracing.timeline import Timeline

Support = Literal["native", "decomposed", "refused"]


class Refused(SkipTest):
    """The device says that it cannot run a check's graph. pytest and unittest both take this as a skip."""


def require_support(subject: Subject, graph: Graph) -> Support:
    """Return how the device runs the graph, or raise `Refused`. Fails if an operation in `subject.native` is not."""
    with contextlib.closing(OpenedDevice(subject.placement, subject.options(), Timeline())) as device:
        lacking = [node for node in graph.nodes if not device.supports(node)]
        refusal = device.refusal(lacking)
    for node in lacking:
        expect(type(node) not in subject.native, f"{subject.name} is meant to run {node} natively, and does not")
    if refusal:
        raise Refused(refusal)
    return "decomposed" if lacking else "native"
