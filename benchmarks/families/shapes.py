"""Cut-down shapes of four families, as GGUF has them: the real widths, with fewer layers, experts and tokens."""

from dataclasses import dataclass, field

import gguf

from benchmarks.shapes import Sizes

Settings = dict[str, int | float | str | list[int]]


@dataclass(frozen=True, kw_only=True)
class CutDown:
    """A tensor's name that has no suffix here gets ".weight", except for Mamba-2's two that have none in GGUF."""

    architecture: str
    file_type: str = "Q4_K_M"
    width: int
    vocab_size: int = 49_152  # SmolLM2's, whose tokenizer the files get
    tied: bool = False
    settings: Settings
    each_layer: list[Sizes]
    others: Sizes = field(default_factory=dict)

    @property
    def layers(self) -> int:
        return len(self.each_layer)

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        common = {"block_count": self.layers, "embedding_length": self.width, "context_length": 131_072}
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
        for key, value in (common | {"attention.layer_norm_rms_epsilon": 1e-5} | self.settings).items():
            adders.get(type(value), writer.add_array)(f"{self.architecture}.{key}", value)

    def tensors(self) -> Sizes:
        tables = dict.fromkeys(["token_embd"] if self.tied else ["token_embd", "output"], (self.vocab_size, self.width))
        sizes = tables | {"output_norm": (self.width,)} | self.others
        for index, layer in enumerate(self.each_layer):
            sizes |= {f"blk.{index}.{name}": size for name, size in layer.items()}
        whole = (".bias", ".scale", "ssm_a", "ssm_d")
        return {name if name.endswith(whole) else f"{name}.weight": size for name, size in sizes.items()}


def _vectors(size: int, *names: str) -> Sizes:
    return dict.fromkeys(names, (size,))


def _attention(width: int, heads: int, kv_heads: int, size: int) -> Sizes:
    keys = (kv_heads * size, width)
    return {"attn_q": (heads * size, width), "attn_k": keys, "attn_v": keys, "attn_output": (width, heads * size)}


def _mlp(width: int, hidden: int, suffix: str = "", *experts: int, gated: bool = True) -> Sizes:
    names = [f"ffn_gate{suffix}"] * gated + [f"ffn_up{suffix}"]
    return dict.fromkeys(names, (*experts, hidden, width)) | {f"ffn_down{suffix}": (*experts, width, hidden)}


def _mixture(width: int, hidden: int, experts: int, *, gated: bool = True) -> Sizes:
    return {"ffn_gate_inp": (experts, width)} | _mlp(width, hidden, "_exps", experts, gated=gated)


def _head_settings(heads: int, kv_heads: int | list[int], size: int, rotated: int | None = None) -> Settings:
    sizes = {"attention.key_length": size, "attention.value_length": size, "rope.dimension_count": rotated or size}
    return {"attention.head_count": heads, "attention.head_count_kv": kv_heads, **sizes}


def _expert_settings(experts: int, active: int, hidden: int) -> Settings:
    return {"expert_count": experts, "expert_used_count": active, "expert_feed_forward_length": hidden}


def _gemma4_layer(width: int, heads: int, kv_heads: int, hidden: int, *, windowed: bool) -> Sizes:
    size = 256 if windowed else 512
    norms = _vectors(width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    norms |= _vectors(size, "attn_q_norm", "attn_k_norm") | _vectors(1, "layer_output_scale")
    return norms | _attention(width, heads, kv_heads, size) | _mlp(width, hidden)


def _gemma4_settings(windowed: list[bool], window: int, *, shared: int = 0, per_layer: int = 0) -> Settings:
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return dict.fromkeys(sizes, 256) | {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


def _gemma4_e2b(*, layers: int, shared: int) -> CutDown:
    width, per_layer = 1536, 256
    windowed = [index % 5 < 4 for index in range(layers)]
    hidden = [6144] * (layers - shared) + [12_288] * shared
    own_input = {"inp_gate": (per_layer, width), "proj": (width, per_layer), "post_norm": (width,)}
    return CutDown(
        architecture="gemma4",
        width=width,
        tied=True,
        settings=_head_settings(8, 1, 512)
        | _gemma4_settings(windowed, 512, shared=shared, per_layer=per_layer)
        | {"feed_forward_length": hidden},
        each_layer=[_gemma4_layer(width, 8, 1, hidden[i], windowed=windowed[i]) | own_input for i in range(layers)],
        others={
            **_vectors(256, "rope_freqs", "per_layer_proj_norm"),
            "per_layer_token_embd": (CutDown.vocab_size, layers * per_layer),
            "per_layer_model_proj": (layers * per_layer, width),
        },
    )


def _gemma4_a4b(*, experts: int) -> CutDown:
    width, hidden, expert_hidden = 2816, 2112, 704
    mixture = _mixture(width, expert_hidden, experts) | _vectors(experts, "ffn_down_exps.scale")
    mixture |= _vectors(width, "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    near, full = (_gemma4_layer(width, 16, kv, hidden, windowed=kv == 8) | mixture for kv in (8, 2))
    del full["attn_v"]  # its keys are its values
    return CutDown(
        architecture="gemma4",
        width=width,
        tied=True,
        settings=_head_settings(16, [8] * 5 + [2], 512)
        | _gemma4_settings([True] * 5 + [False], 1024)
        | _expert_settings(experts, 8, expert_hidden)
        | {"feed_forward_length": hidden},
        each_layer=[near] * 5 + [full],
        others=_vectors(256, "rope_freqs"),
    )


def _gpt_oss(*, layers: int, experts: int) -> CutDown:
    width = 2880
    matrices = _attention(width, 64, 8, 64) | _mixture(width, width, experts)
    biases = {f"{name}.bias": size[:-1] for name, size in matrices.items()}
    vectors = _vectors(width, "attn_norm", "post_attention_norm") | _vectors(64, "attn_sinks")
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    return CutDown(
        architecture="gpt-oss",
        file_type="MXFP4_MOE",
        width=width,
        settings=_head_settings(64, 8, 64)
        | _expert_settings(experts, 4, width)
        | {"feed_forward_length": width, "attention.sliding_window": 128, "rope.freq_base": 1.5e5, **yarn},
        each_layer=[matrices | biases | vectors] * layers,
    )


def _glm_flash(*, layers: int, experts: int) -> CutDown:
    width, heads, query_rank, rank, plain, rotated, hidden, expert_hidden = 2048, 20, 768, 512, 192, 64, 10_240, 1536
    size = plain + rotated  # of a query, and of a value
    attention = _vectors(width, "attn_norm", "ffn_norm") | {
        "attn_q_a": (query_rank, width),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": (heads * size, query_rank),
        "attn_kv_a_mqa": (rank + rotated, width),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (heads, rank, plain),
        "attn_v_b": (heads, size, rank),
        "attn_output": (width, heads * size),
    }
    mixture = _mixture(width, expert_hidden, experts) | _mlp(width, expert_hidden, "_shexp")
    mixture |= _vectors(experts, "exp_probs_b.bias")
    return CutDown(
        architecture="deepseek2",
        width=width,
        settings=_head_settings(heads, 1, rank + rotated, rotated)
        | _expert_settings(experts, 4, expert_hidden)
        | {"attention.value_length": rank, "attention.kv_lora_rank": rank, "attention.q_lora_rank": query_rank}
        | {"attention.key_length_mla": size, "attention.value_length_mla": size, "rope.freq_base": 1e6}
        | {"feed_forward_length": hidden, "leading_dense_block_count": 1, "expert_shared_count": 1}
        | {"expert_weights_scale": 1.8, "expert_weights_norm": True, "expert_gating_func": 2},
        each_layer=[attention | _mlp(width, hidden)] + [attention | mixture] * (layers - 1),
    )


def _nemotron_nano(*, pattern: str, experts: int) -> CutDown:
    """In the pattern, M is Mamba-2, E is experts, and * is attention."""
    width, heads, inner, groups, state, taps, hidden = 2688, 64, 4096, 8, 128, 4, 1856
    channels = inner + 2 * groups * state
    kinds = {
        "M": {"ssm_in": (inner + channels + heads, width), "ssm_out": (width, inner)}
        | {"ssm_conv1d": (channels, taps), "ssm_conv1d.bias": (channels,), "ssm_norm": (groups, inner // groups)}
        | {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_dt.bias": (heads,)},
        "E": _mixture(width, hidden, experts, gated=False)
        | _mlp(width, 2 * hidden, "_shexp", gated=False)
        | _vectors(experts, "exp_probs_b.bias"),
        "*": _attention(width, 32, 2, 128),
    }
    return CutDown(
        architecture="nemotron_h_moe",
        width=width,
        settings=_head_settings(32, [2 * (kind == "*") for kind in pattern], 128)
        | _expert_settings(experts, 6, hidden)
        | {"feed_forward_length": [hidden * (kind == "E") for kind in pattern]}
        | {"expert_shared_count": 1, "expert_shared_feed_forward_length": 2 * hidden}
        | {"expert_weights_scale": 2.5, "expert_weights_norm": True, "attention.layer_norm_epsilon": 1e-5}
        | {"ssm.conv_kernel": taps, "ssm.state_size": state, "ssm.group_count": groups}
        | {"ssm.time_step_rank": heads, "ssm.inner_size": inner},
        each_layer=[kinds[kind] | _vectors(width, "attn_norm") for kind in pattern],
    )


SHAPES = {
    "Gemma-4-E2B": _gemma4_e2b(layers=20, shared=10),
    "Gemma-4-26B-A4B": _gemma4_a4b(experts=32),
    "gpt-oss-20b": _gpt_oss(layers=4, experts=12),
    "GLM-4.7-Flash": _glm_flash(layers=6, experts=24),
    "Nemotron-3-Nano": _nemotron_nano(pattern="MEMEM*E", experts=24),
}
