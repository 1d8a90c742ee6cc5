"""The device's backend options, and the weight types and KV layout that follow from them."""

from dataclasses import dataclass

from runtime_core.backend import KVLayout
from runtime_core.graph import WEIGHT_TYPES, Node, Weight, WeightType, ops
from runtime_core_cpu import structs

FLOATS_IN_A_BLOCK = 8  # the kernels read a float type in blocks too

# This type exists only in this backend. It is Q8_0 with a scale for every 16 weights.
Q8_16 = WeightType("Q8_16", 32, 36, bits=8, group_size=16, zero=128)
_NARROWEST_FIRST = [*(WEIGHT_TYPES[name] for name in ("Q4_0", "Q4_1", "Q5_0", "Q8_0")), Q8_16]


@dataclass(frozen=True, kw_only=True)
class Settings:
    isa: structs.Isa
    float_activations: bool
    float_kv: bool
    map_experts: bool

    @property
    def kv_layout(self) -> KVLayout:
        return KVLayout(
            block_size=self.isa.block_tokens,
            value_bytes=4 if self.float_kv else 2,
            head_alignment=self.isa.lanes,
            frees_old_blocks=True,
        )

    def native_type(self, kind: WeightType) -> WeightType:
        """The type in which weights of type `kind` are kept in memory.

        A type without a kernel becomes the narrowest type that holds its codes. If none does, `kind` is returned.
        """
        if not kind.bits or self.isa.type_named(kind.name.encode()) >= 0:
            return kind
        alike = [x for x in _NARROWEST_FIRST if (x.group_size, x.has_offsets) == (kind.group_size, kind.has_offsets)]
        return next((other for other in alike if other.bits >= kind.bits), kind)

    def maps(self, node: Node) -> bool:
        """Whether the node is `Experts` that stay in their file. They must be whole panels of a type with a kernel."""
        if not (self.map_experts and isinstance(node, ops.Experts)):
            return False
        return all(
            weight.origin is weight
            and weight.row_order is None
            and self.native_type(weight.type) is weight.type
            and not (weight.rows % self.isa.lanes or weight.columns % FLOATS_IN_A_BLOCK)
            for weight in (node.gate[0], node.up[0], node.down[0])
        )

    def describe(self, weight: Weight) -> structs.Matrix:
        """The weight's native struct, without addresses. Its `type` is -1 if no kernel can read the weight."""
        kind = self.isa.type_named(self.native_type(weight.type).name.encode())
        return structs.Matrix(type=kind, rows=weight.rows, columns=weight.columns, expanded=self.float_activations)
