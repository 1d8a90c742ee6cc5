"""The hooks that are the same for dynamic and for static shapes."""

from runtime_core.backend import Buffer, DeviceKind, GraphCache, KVLayout, hookimpl
from runtime_core.graph import Node, ops
from runtime_core_openvino import gather_matmul
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.weights import device_bytes


class OpenVINODevice:
    """The base class of `DynamicDevice` and `StaticDevice`."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        if hardware.family == "CPU":
            hardware.core.add_extension(gather_matmul.import_extensions())

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        """The bytes of a node's weights, with every copy that a first compile holds. Embeddings stay in the file."""
        is_converted = isinstance(node, ops.BaseExperts) or (isinstance(node, ops.Linear) and node.weight.type.bits)
        # Our converted matrix stays beside OpenVINO's repacked one, unless the device has memory of its own.
        copies = 2 if is_converted and self._hardware.device.kind is not DeviceKind.DISCRETE else 1
        models = 2 if self._hardware.static else 1  # static shapes need one for prefill and one for decode
        return copies * models * device_bytes(node)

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
        del self._hardware.core  # this ends OpenVINO's threads
