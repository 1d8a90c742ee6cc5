"""An embedder's or a reranker's checked settings, and its graph."""

from typing import Any

import numpy as np

from runtime_core.embeddings.backbone import STATES, Backbone
from runtime_core.embeddings.bert import Bert
from runtime_core.embeddings.decoder import Decoder
from runtime_core.embeddings.heads import POOLINGS
from runtime_core.embeddings.recipe import Recipe, output_width
from runtime_core.embeddings.sequences import TokenTypes
from runtime_core.errors import OptionError
from runtime_core.formats import Checkpoint
from runtime_core.formats.checkpoint import unsupported
from runtime_core.formats.tasks import ENCODERS, task_of
from runtime_core.graph import Graph
from runtime_core.graph.quants import Floats
from runtime_core.models.families import FAMILIES
from runtime_core.models.model import weight_type


class PoolingModel:
    """The counterpart of `models.Model`. The constructor reads no weights, so a refusal comes before any download."""

    def __init__(self, checkpoint: Checkpoint, *, ctx_size: int | None = None, quantize: str | None = None) -> None:
        self.quantize = weight_type(quantize, ("bf16", "q8_0", "q4_0"))
        self.task = task_of(checkpoint)
        self._backbone = backbone = _backbone(checkpoint, ctx_size, reranks=self.task == "rerank")
        self.recipe = Recipe.read(checkpoint, backbone.usual_pooling)
        self.is_encoder = isinstance(backbone, Bert)
        self.two_way = backbone.two_way
        self.layers = backbone.layers
        self.expert_layers = backbone.expert_layers
        self.longest_context = backbone.longest_context
        self.context = min(backbone.context, self.recipe.longest_text or backbone.context)
        if ctx_size and self.is_encoder and ctx_size > backbone.context:
            cause = f"ctx_size is {ctx_size}, and the model has positions for {backbone.context} tokens"
            raise OptionError(cause, remedy="lower ctx_size (--ctx-size), or leave it out")

    def graph(self, checkpoint: Checkpoint) -> Graph:
        """Build the graph, whether or not the weights have been downloaded."""
        return self._backbone.build(checkpoint, self.recipe, self.quantize).graph

    def graph_with_weights(self, checkpoint: Checkpoint) -> Graph:
        """Download the weights if need be, and build the graph. `pool`, `width` and `token_types` then work too."""
        if not checkpoint.is_downloaded:
            self.graph(checkpoint)  # for its refusals
        checkpoint = checkpoint.with_weights()
        graph, own_stages, token_types = self._backbone.build(checkpoint, self.recipe, self.quantize)
        self.state_width = graph.outputs[STATES].width
        pooled_width = self.state_width * len(self.recipe.poolings)
        self._stages = own_stages + self.recipe.read_stages(checkpoint.path, pooled_width)
        self.width = output_width(self._stages, pooled_width)
        self.token_types = None if token_types is None else TokenTypes(token_types)
        return graph

    def pool(self, states: Floats, start: int) -> Floats:
        """Turn a text's final states, from the position `start` on, into its vector. A score is a vector of one."""
        vector = np.concatenate([POOLINGS[name](states, start) for name in self.recipe.poolings], dtype=np.float32)
        for stage in self._stages:
            vector = stage(vector)
        return vector

    def describe(self) -> dict[str, Any]:
        own = {"task": self.task, "pooling": ", ".join(self.recipe.poolings), "context": self.context}
        return self._backbone.describe() | own | {"prompts": dict(self.recipe.prompts) or None}


def _backbone(checkpoint: Checkpoint, ctx_size: int | None, *, reranks: bool) -> Backbone:
    if checkpoint.architecture in ENCODERS:
        return Bert(checkpoint, reranks=reranks)
    if checkpoint.architecture not in (*FAMILIES, "gemma-embedding"):
        known = f"{', '.join(ENCODERS)}, or a decoder such as qwen3 or gemma3_text"
        raise unsupported(checkpoint.path, f"the architecture {checkpoint.architecture!r:.60}", known)
    return Decoder(checkpoint, ctx_size, reranks=reranks)
