"""The native operations of each kind of node."""

from collections.abc import Callable
from typing import Any

from runtime_core.graph import Node
from runtime_core_cpu.lowering import attention, experts, recurrent, rows
from runtime_core_cpu.lowering.builder import Builder

LOWERINGS: dict[type[Node], Callable[[Builder, Any], None]] = {
    **rows.LOWERINGS,
    **attention.LOWERINGS,
    **experts.LOWERINGS,
    **recurrent.LOWERINGS,
}
