"""The hooks that both routes share."""

from runtime_core.backend import Buffer, DeviceKind, GraphCache, KVLayout, hookimpl
from runtime_core.graph import Node, ops
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.weights import device_bytes


class OpenVINODevice:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        """Embeddings stay in the file. A first compile has our copy of a matrix beside OpenVINO's."""
        stays_in_the_file = not isinstance(node, ops.Linear) or not node.weight.type.bits
        beside = not stays_in_the_file and self._hardware.device.kind is not DeviceKind.DISCRETE
        return (1 + beside) * (1 + self._hardware.static) * device_bytes(node)

    @hookimpl
    def kv_layout(self) -> KVLayout:
        return KVLayout(
            block_size=self._hardware.block_size,
            value_bytes=4 if self._hardware.kv_type == "f32" else 2,
            frees_old_blocks=not self._hardware.static,
        )

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def graph_cache(self) -> GraphCache:
        return GraphCache(share=0)  # a model cannot run without its compiled forms, so the program accounts for them

    @hookimpl
    def close_device(self) -> None:
        del self._hardware.core  # its threads end with it
