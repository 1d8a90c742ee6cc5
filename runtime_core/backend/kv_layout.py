"""How a device stores KV, which placement needs to know before anything is loaded."""

from dataclasses import dataclass

from runtime_core.backend.memory.strategy import round_up
from runtime_core.graph import Node, ops


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    """The answer of the `kv_layout` hook. A program can take its `block_size` and `block_bytes` from it too."""

    block_size: int  # tokens in a block
    value_bytes: int  # of one number in a key or a value
    head_alignment: int = 1  # each head is padded to a multiple of this many numbers
    frees_old_blocks: bool = False  # whether its programs list their sliding-window buffers in `Program.windowed`
    scale_bytes: int = 0  # beside each head of a key or a value, in a quantised cache
    type: str | None = None  # its name as a `kv_type`, unless that is "f16" for two bytes or "f32" for four

    def __post_init__(self) -> None:
        for name in ("block_size", "value_bytes", "head_alignment"):
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                raise TypeError(f"KVLayout.{name} is {value!r:.60}, which is not a positive int")

    @property
    def kv_type(self) -> str:
        return self.type or f"f{8 * self.value_bytes}"

    def token_bytes(self, node: Node) -> int:
        """The bytes of one token's keys and values in this node's cache, or 0 if it has none."""
        if isinstance(node, ops.KVWrite):
            return 2 * node.heads * self._head_bytes(node.head_size)
        if isinstance(node, ops.LatentAttention):
            return self._head_bytes(node.cached_width)
        return 2 * node.kv_width * self.value_bytes if isinstance(node, ops.Opaque) else 0

    def block_bytes(self, node: Node) -> int:
        """The bytes of one block's keys and values in this node's cache."""
        return self.block_size * self.token_bytes(node)

    def _head_bytes(self, size: int) -> int:
        return round_up(size, self.head_alignment) * self.value_bytes + self.scale_bytes
