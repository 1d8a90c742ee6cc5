"""The sizes of Qwen's dense, sparse and hybrid models, and the settings and tensors that a GGUF file has for them."""

from dataclasses import dataclass
from typing import Protocol

import gguf

Sizes = dict[str, tuple[int, ...]]

VECTOR_VALUES = {"ssm_a": -1, "ssm_dt": -4}  # a recurrent state then lasts tens of tokens; other vectors are gains
_DELTA_SIZE, _TAPS, _ATTENTION_INTERVAL = 128, 4, 4


def kind_of(tensor: str) -> str:
    """A tensor's name without its layer and its suffix, such as attn_q."""
    return tensor.split(".", 2 if tensor.startswith("blk.") else 0)[-1].removesuffix(".weight").removesuffix(".bias")


class Described(Protocol):
    """What is needed to write a model of random weights."""

    architecture: str
    layers: int
    width: int
    vocab_size: int
    tied: bool

    def add_settings(self, writer: gguf.GGUFWriter) -> None: ...

    def tensors(self) -> Sizes: ...


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int = 128
    hidden_width: int  # of the MLP, or of one expert
    vocab_size: int = 151_936
    tied: bool = False  # whether the embedding is also the head
    experts: int = 0
    active_experts: int = 0
    delta_key_heads: int = 0  # with these, three layers in four are Gated DeltaNet
    delta_value_heads: int = 0
    mtp_layers: int = 0

    @property
    def architecture(self) -> str:
        return "qwen35" if self.delta_key_heads else "qwen3moe" if self.experts else "qwen3"

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        hybrid = bool(self.delta_key_heads)
        writer.add_block_count(self.layers + self.mtp_layers)
        writer.add_context_length(262_144 if hybrid else 32_768)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.hidden_width * (self.active_experts or 1))
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(1e7 if hybrid else 1e6)
        if self.mtp_layers:
            writer.add_nextn_predict_layers(self.mtp_layers)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.active_experts)
            writer.add_expert_feed_forward_length(self.hidden_width)
        if hybrid:
            writer.add_rope_dimension_count(self.head_size // 4)
            writer.add_rope_dimension_sections([11, 11, 10, 0])
            writer.add_full_attention_interval(_ATTENTION_INTERVAL)
            writer.add_ssm_conv_kernel(_TAPS)
            writer.add_ssm_state_size(_DELTA_SIZE)
            writer.add_ssm_group_count(self.delta_key_heads)
            writer.add_ssm_time_step_rank(self.delta_value_heads)
            writer.add_ssm_inner_size(self.delta_value_heads * _DELTA_SIZE)

    def tensors(self) -> Sizes:
        table = (self.vocab_size, self.width)
        sizes = {"token_embd.weight": table, "output_norm.weight": (self.width,)}
        if not self.tied:
            sizes["output.weight"] = table
        for layer in range(self.layers + self.mtp_layers):
            sizes |= {f"blk.{layer}.{name}": size for name, size in self._layer(layer).items()}
        return sizes

    def _layer(self, layer: int) -> Sizes:
        width = self.width
        weights = dict.fromkeys(("attn_norm", "post_attention_norm" if self.delta_key_heads else "ffn_norm"), (width,))
        others = {}
        if layer >= self.layers:
            weights |= dict.fromkeys(("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"), (width,))
            weights["nextn.eh_proj"] = (width, 2 * width)
        if self.delta_key_heads and layer < self.layers and (layer + 1) % _ATTENTION_INTERVAL:
            weights |= self._delta_net()
            others = dict.fromkeys(("ssm_a", "ssm_dt.bias"), (self.delta_value_heads,))
        else:
            weights |= self._attention()
        return {f"{name}.weight": size for name, size in (weights | self._mlp()).items()} | others

    def _attention(self) -> Sizes:
        queries = self.heads * self.head_size
        gates = queries if self.delta_key_heads else 0
        return {
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,)),
            "attn_q": (queries + gates, self.width),
            **dict.fromkeys(("attn_k", "attn_v"), (self.kv_heads * self.head_size, self.width)),
            "attn_output": (self.width, queries),
        }

    def _delta_net(self) -> Sizes:
        values = self.delta_value_heads * _DELTA_SIZE
        channels = 2 * self.delta_key_heads * _DELTA_SIZE + values
        return {
            "attn_qkv": (channels, self.width),
            "attn_gate": (values, self.width),
            **dict.fromkeys(("ssm_alpha", "ssm_beta"), (self.delta_value_heads, self.width)),
            "ssm_conv1d": (channels, _TAPS),
            "ssm_norm": (_DELTA_SIZE,),
            "ssm_out": (self.width, values),
        }

    def _mlp(self) -> Sizes:
        up = (self.hidden_width, self.width)
        matrices = {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}
        if not self.experts:
            return matrices
        stacked = {f"{name}_exps": (self.experts, *size) for name, size in matrices.items()}
        return {"ffn_gate_inp": (self.experts, self.width), **stacked}


# Qwen3's, but for the last, which is Qwen3.5's.
SHAPES = {
    "1.7B": Shape(layers=28, width=2048, heads=16, kv_heads=8, hidden_width=6144, tied=True),
    "8B": Shape(layers=36, width=4096, heads=32, kv_heads=8, hidden_width=12_288),
    "30B-A3B": Shape(layers=48, width=2048, heads=32, kv_heads=4, hidden_width=768, experts=128, active_experts=8),
    "27B": Shape(
        layers=64,
        width=5120,
        heads=24,
        kv_heads=4,
        head_size=256,
        hidden_width=17_408,
        vocab_size=248_320,
        delta_key_heads=16,
        delta_value_heads=48,
    ),
}
