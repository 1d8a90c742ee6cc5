"""Uploads a graph's weights and constants, in the forms that its lowering reads."""

import logging
from collections.abc import Iterable

import numpy as np

from runtime_core.backend import Buffer, MemoryPool, note_loaded
from runtime_core.errors import format_bytes
from runtime_core.graph import Graph
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.lowering.operations import residents
from runtime_core_cann.lowering.target import Target
from runtime_core_cann.lowering.weights import Resident
from runtime_core_cann.memory import address_of

log = logging.getLogger("runtime_core.cann")


class Residents:
    """Owns a buffer for each `Resident` of a graph."""

    def __init__(self, graph: Graph, target: Target, stream: Stream, pool: MemoryPool) -> None:
        self.buffers: dict[Resident, Buffer] = {}
        self._stream = stream
        self._pool = pool
        needs = {node: residents(node, target) for node in graph.nodes}
        _announce_conversions({each for own in needs.values() for each in own}, target)
        try:
            for node, own in needs.items():
                for resident in own:
                    if resident not in self.buffers:
                        self._upload(resident)
                for weight in node.weights:
                    weight.release_pages()
                    note_loaded(weight)
        except BaseException:
            self.close()
            raise
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers.values())

    def close(self) -> None:
        while self.buffers:
            self._pool.free(self.buffers.popitem()[1])

    def _upload(self, resident: Resident) -> None:
        self.buffers[resident] = self._pool.allocate(resident.nbytes)
        address = address_of(self.buffers[resident])
        for part in resident.parts():
            self._stream.upload(address, np.ascontiguousarray(part))
            address += part.nbytes


def _announce_conversions(everything: Iterable[Resident], target: Target) -> None:
    """Warn of quantised matrices that become 16-bit floats, apart from codebook types, of which the core warns."""
    if widened := [each for each in everything if each.widened and not each.weights[0].type.is_codebook]:
        log.warning(
            "CANN cannot multiply these %s weights as they are, so they are converted to %s and take %s "
            "in place of %s; Q8_0 and Q4_0 stay quantised, and of experts %s",
            ", ".join(sorted({each.weights[0].type.name for each in widened})),
            target.half.name,
            format_bytes(sum(each.nbytes for each in widened)),
            format_bytes(sum(weight.nbytes for each in widened for weight in each.weights)),
            "only Q4_0" if target.groups_experts else "none",
        )
