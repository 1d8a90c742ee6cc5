"""Makes the nodes that towers share. A node is named after its tensors in an mmproj."""

from dataclasses import replace

from runtime_core.formats.checkpoint import damaged
from runtime_core.graph import Node, Weight, ops
from runtime_core.models.layers import NodeBuilder

PATCHES, POSITIONS, TURNS, MERGED = "patches", "positions", "turns", "merged"  # the names of the graphs' inputs


class TowerBuilder(NodeBuilder):
    def stored(self, name: str) -> Weight:
        """A tensor of any shape, which the caller checks."""
        if (weight := self.tensors.peek(name)) is None:
            return self.tensors.take(name)  # raises
        return self.tensors.take(name, *weight.shape)

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        """A tensor of any number of dimensions, such as a convolution's kernel, as a matrix."""
        weight = self.stored(name)
        if weight.rows * weight.columns != rows * columns or (weight.type.bits and weight.columns != columns):
            raise damaged(name, f"its shape {list(weight.shape)} does not make {rows} rows of {columns}")
        return replace(weight, shape=(rows, columns))

    def patch_embedding(self, x: Node, width: int, kernel: Weight | None = None) -> Node:
        kernel = kernel or self.matrix("v.patch_embd.weight", width, x.width)
        return ops.Linear(name="v.patch_embd", x=x, weight=kernel, bias=self.tensors.find("v.patch_embd.bias", width))

    def with_positions(self, x: Node) -> Node:
        """Add the rows of the position table, which the host looks up."""
        return ops.Add(name="v.positioned", left=x, right=ops.Input(name=POSITIONS, columns=x.width))

    def attention(self, layer: str, queries: Node, keys: Node, values: Node, head_size: int, scale: float) -> Node:
        """Every patch sees every other, since a piece is one sequence in one step."""
        cache = ops.KVWrite(name=f"{layer}.kv", keys=keys, values=values, head_size=head_size)
        return ops.Attention(name=f"{layer}.attn", queries=queries, cache=cache, scale=scale, causal=False)

    def vit_layers(self, x: Node, count: int, heads: int, turns: Node | None = None) -> Node:
        """The pre-norm layers of a plain vision transformer."""
        size = x.width // heads
        for layer in (f"v.blk.{index}" for index in range(count)):
            normed = self.layer_norm(f"{layer}.ln1", x)
            widths = dict.fromkeys(("attn_q", "attn_k", "attn_v"), x.width)
            fused = "attn_qkv" if f"{layer}.attn_qkv.weight" in self.tensors else None
            read = zip(widths, self.read_projections(layer, normed, widths, fused=fused), strict=True)
            q, k, v = (self.product(f"{layer}.{part}", normed, weights) for part, weights in read)
            if turns:
                q, k = (ops.Rotary(name=f"{each.name}.rope", x=each, turns=turns) for each in (q, k))
            attended = self.linear(f"{layer}.attn_out", self.attention(layer, q, k, v, size, size**-0.5), x.width)
            x = ops.Add(name=f"{layer}.after_attn", left=x, right=attended)
            x = ops.Add(name=layer, left=x, right=self._mlp(layer, self.layer_norm(f"{layer}.ln2", x)))
        return x

    def _mlp(self, layer: str, x: Node) -> Node:
        up, down = f"{layer}.ffn_up", f"{layer}.ffn_down"
        if self.stored(f"{up}.weight").columns != x.width:  # older mmproj files have the two names swapped
            up, down = down, up
        hidden = self.linear(up, x, self.stored(f"{up}.weight").rows)
        return self.linear(down, ops.GELU(name=f"{layer}.act", x=hidden), x.width)
