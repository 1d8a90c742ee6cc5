"""The device's backend options, and the KV layout and native structs that follow from them."""

from dataclasses import dataclass

import numpy as np

from runtime_core.backend import KVLayout, round_up
from runtime_core.graph import Node, Weight, ops
from runtime_core_cpu import structs

FLOATS_IN_A_BLOCK = 8  # the kernels read a float type in blocks too
_KV_VALUE_BYTES = {"q16": 2, "q8_0": 1, "f16": 2, "f32": 4}


@dataclass(frozen=True, kw_only=True)
class Settings:
    isa: structs.Isa
    float_activations: bool
    kv_type: str
    map_experts: bool
    packs_later: bool

    @property
    def kv_layout(self) -> KVLayout:
        return KVLayout(
            block_size=self.isa.block_tokens,
            value_bytes=_KV_VALUE_BYTES[self.kv_type],
            scale_bytes=4 if self.kv_type.startswith("q") else 0,
            type=self.kv_type,
            head_alignment=self.isa.lanes,
            frees_old_blocks=True,
        )

    def block_bytes(self, cache: ops.KVWrite | ops.LatentAttention) -> int:
        layout = self.kv_layout
        if isinstance(cache, ops.KVWrite):
            return layout.block_bytes(cache)
        # The latent and the rotated key are padded and scaled apart, which the layout's estimate leaves out.
        padded = sum(round_up(part.width, self.isa.lanes) for part in (cache.latent, cache.rotated_key))
        return layout.block_size * (padded * layout.value_bytes + 2 * layout.scale_bytes)

    def maps(self, node: Node) -> bool:
        """Whether the node is experts that stay in their file."""
        if not (self.map_experts and isinstance(node, ops.BaseExperts)):
            return False
        firsts = (weights[0] for weights in node.projections)
        return all(weight.row_order is None and self.row_step(weight) for weight in firsts)

    def rounds_input(self, weight: Weight) -> bool:
        """Whether a product with this weight rounds its input, to 8 bits or to BF16."""
        return bool(weight.type.bits and not self.float_activations) or self.takes_bf16(self.describe(weight))

    def row_step(self, weight: Weight) -> int:
        """How many stored rows apart those of a panel are, or 0 if the kernels cannot read the weight in its file.

        They need whole panels and whole blocks, and rows that are evenly spaced, as they are when reordered for RoPE.
        A subclass of `Weight` computes its rows, so they are in no file.
        """
        if type(weight) is not Weight or weight.rows % self.isa.lanes or weight.columns % FLOATS_IN_A_BLOCK:
            return 0
        if weight.row_order is None:
            return 1
        steps = np.diff(weight.row_order.reshape(-1, self.isa.lanes))
        return max(0, int(steps.min())) if steps.min() == steps.max() else 0

    def takes_bf16(self, matrix: structs.Matrix) -> bool:
        """Whether the matrix is multiplied with an input that is rounded to BF16, as in native/kernels/prepare.h."""
        is_bf16 = matrix.type == self.isa.type_named(b"BF16")
        return bool(is_bf16 and matrix.extensions & structs.BF16_DOT and not matrix.expanded)

    def describe(self, weight: Weight) -> structs.Matrix:
        """The weight's native struct, without addresses. Its `type` is -1 if no kernel can read the weight."""
        return structs.Matrix(
            type=self.isa.type_named(weight.type.name.encode()),
            rows=weight.rows,
            columns=weight.columns,
            expanded=self.float_activations,
            extensions=self.isa.extensions,
        )
