"""The decoder of the Llama family, as a graph."""

from runtime_core.formats import Checkpoint
from runtime_core.graph import ARGMAX, LOGITS, Graph, Node, ops
from runtime_core.models.config import DecoderConfig
from runtime_core.models.rope import rope_frequencies
from runtime_core.models.tensors import Tensors, split_rope_halves


def build_decoder(config: DecoderConfig, checkpoint: Checkpoint) -> Graph:
    return _Decoder(config, checkpoint).build()


class _Decoder:
    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.tensors = Tensors(checkpoint)
        self.frequencies = rope_frequencies(checkpoint, self.tensors, config.head_size)

    def build(self) -> Graph:
        table = self.tensors.take("model.embed_tokens.weight", None, self.config.width)
        hidden: list[Node] = [ops.Embed(name="model.embed_tokens", table=table)]
        for index in range(self.config.layers):
            hidden.append(self.layer(f"model.layers.{index}", hidden[-1], last=index == self.config.layers - 1))

        untied = self.checkpoint.settings.get("tie_word_embeddings", bool) is False
        head = (self.tensors.take if untied else self.tensors.find)("lm_head.weight", *table.shape) or table
        logits = ops.Linear(name="lm_head", x=self.norm("model.norm", hidden[-1]), weight=head)
        self.tensors.refuse_unused()
        return Graph({LOGITS: logits, ARGMAX: ops.Argmax(name="argmax", x=logits)}, cuts=hidden)

    def layer(self, name: str, x: Node, *, last: bool) -> Node:
        attended = self.attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x))
        if last:  # no later token needs anything more from the other rows
            x = ops.SelectRows(name=f"{name}.input_rows", x=x)
            attended = ops.SelectRows(name=f"{name}.attended_rows", x=attended)
        projected = self.linear(f"{name}.self_attn.o_proj", attended, self.config.width)
        x = ops.Add(name=f"{name}.after_attention", left=x, right=projected)
        mixed = self.feed_forward(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return ops.Add(name=name, left=x, right=mixed)

    def attention(self, name: str, x: Node) -> Node:
        head_size, kv_width = self.config.head_size, self.config.kv_heads * self.config.head_size
        queries = self.rotated(f"{name}.q_proj", x, self.config.heads * head_size)
        keys = self.rotated(f"{name}.k_proj", x, kv_width)
        values = self.linear(f"{name}.v_proj", x, kv_width)
        cache = ops.KVWrite(name=f"{name}.kv", keys=keys, values=values, head_size=head_size)
        return ops.Attention(name=name, queries=queries, cache=cache, scale=head_size**-0.5)

    def feed_forward(self, name: str, x: Node) -> Node:
        gate = ops.SiLU(name=f"{name}.act", x=self.linear(f"{name}.gate_proj", x, self.config.feed_forward_width))
        up = self.linear(f"{name}.up_proj", x, self.config.feed_forward_width)
        return self.linear(f"{name}.down_proj", ops.Multiply(name=f"{name}.gated", left=gate, right=up), x.width)

    def rotated(self, name: str, x: Node, width: int) -> Node:
        projected = self.linear(name, x, width, interleaved=self.checkpoint.interleaves_rope)
        return ops.RoPE(name=f"{name}.rope", x=projected, frequencies=self.frequencies)

    def linear(self, name: str, x: Node, width: int, *, interleaved: bool = False) -> Node:
        weight, bias = self.tensors.take(f"{name}.weight", width, x.width), self.tensors.find(f"{name}.bias", width)
        if interleaved:
            weight = split_rope_halves(weight, self.config.head_size)
            bias = bias and split_rope_halves(bias, self.config.head_size)
        return ops.Linear(name=name, x=x, weight=weight, bias=bias)

    def norm(self, name: str, x: Node) -> Node:
        gain = self.tensors.take(f"{name}.weight", x.width)
        return ops.RMSNorm(name=name, x=x, gain=gain, epsilon=self.config.epsilon)
