"""BERT and XLM-RoBERTa: encoders with learned positions, and a norm after each residual."""

import re
from collections.abc import Callable
from typing import Any

from runtime_core.embeddings.backbone import STATES, TOKEN_TYPES, Built
from runtime_core.embeddings.heads import Dense, Stage, check_one_score
from runtime_core.embeddings.recipe import Recipe
from runtime_core.errors import UnsupportedError
from runtime_core.formats import Checkpoint
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Graph, Node, WeightType, ops
from runtime_core.graph.quants import Floats
from runtime_core.models.config import MOST_LAYERS
from runtime_core.models.decoder import table_type_for
from runtime_core.models.family import Family
from runtime_core.models.layers.builder import NodeBuilder, quantised
from runtime_core.models.tensors import Tensors

_ACTIVATIONS: dict[str, Callable[..., Node]] = {
    "gelu": ops.ErfGELU,
    "gelu_new": ops.GELU,
    "gelu_pytorch_tanh": ops.GELU,
    "relu": ops.ReLU,
}
_GGUF_NAMES = {  # in the order of their replacement
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "encoder.layer": "blk",
    **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}
_TYPES = "embeddings.token_type_embeddings.weight"
# The heads for pre-training, and buffers that older versions of transformers saved.
_UNUSED = re.compile(r"(cls\.(predictions|seq_relationship)|lm_head|pooler)\.|embeddings\.(position|token_type)_ids")


class Bert:
    two_way = True

    def __init__(self, checkpoint: Checkpoint, *, reranks: bool) -> None:
        settings = checkpoint.settings
        if (kind := settings.get("position_embedding_type", str)) not in (None, "absolute"):
            raise unsupported(settings.path, f"positions of the type {kind!r:.60}", "absolute positions")
        if settings.get("is_decoder", bool):
            raise unsupported(settings.path, "BERT as a decoder", "BERT as an encoder")
        if (activation := settings.get("hidden_act", str) or "gelu") not in _ACTIVATIONS:
            raise unsupported(settings.path, f"the activation {activation!r:.60}", ", ".join(_ACTIVATIONS))
        self._activation = _ACTIVATIONS[activation]
        self._reranks = reranks
        self._width = settings.positive("hidden_size", int)
        self._hidden_width = settings.positive("intermediate_size", int)
        self._heads = settings.positive("num_attention_heads", int)
        if self._width % self._heads:
            raise settings.wrong("num_attention_heads", f"a divisor of the width, {self._width}")
        self._epsilon = settings.positive("layer_norm_eps", float, 1e-12)
        self.layers = settings.positive("num_hidden_layers", int)
        if self.layers > MOST_LAYERS:
            raise settings.wrong("num_hidden_layers", f"at most {MOST_LAYERS}")
        # RoBERTa's positions begin after its padding token's id. A GGUF file's table has already lost those rows.
        padding = settings.with_defaults({"pad_token_id": 1}).count("pad_token_id")
        self._first_position = 0 if checkpoint.architecture == "bert" else padding + 1
        self.context = settings.positive("max_position_embeddings", int, 512) - self._first_position
        if self.context < 1:
            raise settings.wrong("max_position_embeddings", f"above {self._first_position}")
        self.longest_context: int | None = self.context
        self.expert_layers: list[int] = []
        self.usual_pooling = "cls" if reranks else "mean"

    def build(self, checkpoint: Checkpoint, recipe: Recipe, quantize: WeightType | None) -> Built:
        tensors = _tensors(checkpoint)
        build = NodeBuilder(tensors, Family(), epsilon=self._epsilon, quantize=quantize)
        x, token_types = self._embedding(build, quantize)
        build.cuts.append(x)
        for index in range(self.layers):
            x = self._layer(build, f"encoder.layer.{index}", x)
            build.cuts.append(x)
        stages = self._classifier(checkpoint, tensors) if self._reranks else []
        tensors.refuse_unused()
        return Built(Graph({STATES: ops.SelectRows(name=STATES, x=x)}, cuts=build.cuts), stages, token_types)

    def describe(self) -> dict[str, Any]:
        heads = {"heads": self._heads, "kv_heads": self._heads, "head_size": self._width // self._heads}
        return {"layers": self.layers, "width": self._width, **heads, "epsilon": self._epsilon}

    def _embedding(self, build: NodeBuilder, quantize: WeightType | None) -> tuple[Node, Floats | None]:
        """The host looks up the rows of the two small tables. Only a pair has tokens of a second type."""
        take, width = build.tensors.take, self._width
        table = quantised(take("embeddings.word_embeddings.weight", None, width), table_type_for(quantize))
        by_position = take("embeddings.position_embeddings.weight", self._first_position + self.context, width)
        stored = build.tensors.peek(_TYPES)
        types = build.tensors.vector(_TYPES, (stored.rows if stored else 1) * width).to_float().reshape(-1, width)
        rows = by_position.to_float()[self._first_position :] + types[0]
        positions = ops.Input(name="positions", columns=width, from_positions=rows.__getitem__)
        x: Node = ops.Embed(name="embeddings.word_embeddings", table=table)
        x = ops.Add(name="embeddings.positioned", left=x, right=positions)
        if is_typed := self._reranks and len(types) > 1:
            x = ops.Add(name="embeddings.typed", left=x, right=ops.Input(name=TOKEN_TYPES, columns=width))
        return build.layer_norm("embeddings.LayerNorm", x), types - types[0] if is_typed else None

    def _layer(self, build: NodeBuilder, name: str, x: Node) -> Node:
        size = self._width // self._heads
        q, k, v = (build.linear(f"{name}.attention.self.{part}", x, x.width) for part in ("query", "key", "value"))
        cache = ops.KVWrite(name=f"{name}.kv", keys=k, values=v, head_size=size)
        attended = ops.Attention(name=f"{name}.attention", queries=q, cache=cache, scale=size**-0.5, causal=False)
        x = _add_and_norm(build, f"{name}.attention.output", x, attended)
        hidden = build.linear(f"{name}.intermediate.dense", x, self._hidden_width)
        return _add_and_norm(build, f"{name}.output", x, self._activation(name=f"{name}.activation", x=hidden))

    def _classifier(self, checkpoint: Checkpoint, tensors: Tensors) -> list[Stage]:
        if "classifier.dense.weight" in tensors:
            hidden, last = "classifier.dense", "classifier.out_proj"
        elif checkpoint.format == "gguf":
            raise UnsupportedError(
                f"{checkpoint.path} lacks its pooler, which llama.cpp's converter drops, so its scores would be wrong",
                remedy="use the model's safetensors",
            )
        else:
            hidden, last = "pooler.dense", "classifier"
        first = Dense.read(tensors, hidden, self._width, tanh=True)
        return [first, check_one_score(checkpoint, Dense.read(tensors, last, len(first.weight)))]


def _add_and_norm(build: NodeBuilder, name: str, x: Node, branch: Node) -> Node:
    added = ops.Add(name=name, left=x, right=build.linear(f"{name}.dense", branch, x.width))
    return build.layer_norm(f"{name}.LayerNorm", added)


def _tensors(checkpoint: Checkpoint) -> Tensors:
    """The tensors, by their names in transformers' `BertModel`."""
    if checkpoint.format == "gguf":
        return Tensors(checkpoint, _name_in_gguf)
    stored = {_plain_name(name): name for name in checkpoint.tensors}
    tensors = Tensors(checkpoint, lambda name: stored.get(name, name))
    tensors.ignore(*filter(_UNUSED.match, stored))
    return tensors


def _name_in_gguf(name: str) -> str:
    for usual, own in _GGUF_NAMES.items():
        name = name.replace(usual, own)
    return name


def _plain_name(stored: str) -> str:
    """A model with a head has a prefix, and the first checkpoints have other names for a norm's weights."""
    return re.sub(r"^(bert|roberta)\.", "", stored).replace(".gamma", ".weight").replace(".beta", ".bias")
