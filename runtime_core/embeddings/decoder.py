"""A decoder of any family as a backbone, as in Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma."""

import copy
import logging
from dataclasses import replace
from typing import Any

from runtime_core.embeddings.backbone import STATES, Built
from runtime_core.embeddings.heads import Dense, Stage, check_one_score, logit_difference
from runtime_core.embeddings.recipe import Recipe
from runtime_core.formats import Checkpoint
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Graph, WeightType
from runtime_core.models import DecoderConfig
from runtime_core.models.decoder import build_layers, table_type_for
from runtime_core.models.layers import AttentionMixer, Layer
from runtime_core.models.layers.builder import NodeBuilder, quantised
from runtime_core.models.tensors import Tensors

log = logging.getLogger(__name__)

_TABLE, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_DENSE_IN_GGUF = ("dense_2", "dense_3")


class Decoder:
    def __init__(self, checkpoint: Checkpoint, ctx_size: int | None, *, reranks: bool) -> None:
        self._reranks = reranks
        self.two_way = checkpoint.architecture == "gemma-embedding" or (
            checkpoint.architecture == "gemma3_text"
            and bool(checkpoint.settings.get("use_bidirectional_attention", bool))
        )
        self._config = _two_way_gemma(checkpoint) if self.two_way else DecoderConfig.read(checkpoint, ctx_size)
        self.layers = len(self._config.layers)
        self.expert_layers = self._config.expert_layers
        self.longest_context = self._config.longest_context
        self.context = self.longest_context or self._config.context
        self.usual_pooling = "mean" if self.two_way and not reranks else "lasttoken"

    def build(self, checkpoint: Checkpoint, recipe: Recipe, quantize: WeightType | None) -> Built:
        config = self._config
        is_bare = "embed_tokens.weight" in checkpoint.tensors  # as transformers saves a model that has no head
        tensors = Tensors(checkpoint, (lambda name: name.removeprefix("model.")) if is_bare else None)
        build = NodeBuilder(tensors, config.family, epsilon=config.epsilon, quantize=quantize)
        table = quantised(tensors.take(_TABLE, None, config.width), table_type_for(quantize))
        graph = Graph({STATES: build_layers(config, build, table)}, cuts=build.cuts)
        stages: list[Stage] = [self._score(checkpoint, tensors, recipe)] if self._reranks else []
        width = config.width
        for name in _DENSE_IN_GGUF:
            if f"{name}.weight" in tensors:
                stages.append(dense := Dense.read(tensors, name, width))
                width = len(dense.weight)
        if checkpoint.architecture == "gemma-embedding" and not stages:
            remedy = "convert it with --sentence-transformers-dense-modules"
            log.warning("%s lacks EmbeddingGemma's dense layers, so its vectors differ; %s", checkpoint.path, remedy)
        tensors.ignore(_OUTPUT)
        tensors.refuse_unused()
        return Built(graph, stages)

    def describe(self) -> dict[str, Any]:
        return self._config.describe()

    def _score(self, checkpoint: Checkpoint, tensors: Tensors, recipe: Recipe) -> Dense:
        config = self._config
        if recipe.score_tokens:
            if config.softcap or config.logit_factor != 1:
                raise unsupported(checkpoint.path, "a score from capped or scaled logits", "plain logits")
            matrix = _OUTPUT if _OUTPUT in tensors else _TABLE
            return logit_difference(checkpoint, tensors, matrix, config.width, recipe.score_tokens)
        labels = checkpoint.settings.values.get(f"{checkpoint.architecture}.classifier.output_labels")
        classifier = Dense.read(tensors, "cls.output" if checkpoint.format == "gguf" else "score", config.width)
        if labels == ["yes", "no"] and len(classifier.weight) == 2:
            return Dense(classifier.weight[:1] - classifier.weight[1:])
        return check_one_score(checkpoint, classifier)


def _two_way_gemma(checkpoint: Checkpoint) -> DecoderConfig:
    """EmbeddingGemma is Gemma 3 with attention both ways. Its stated window is the sum of the two sides."""
    causal = copy.copy(checkpoint)
    causal.architecture = "gemma3"
    causal.settings = checkpoint.settings.with_values({"use_bidirectional_attention": False, "is_causal": True})
    config = DecoderConfig.read(causal)

    def two_way(layer: Layer) -> Layer:
        assert isinstance(layer.mixer, AttentionMixer)
        window = layer.mixer.window and layer.mixer.window // 2 + 1
        return replace(layer, mixer=replace(layer.mixer, causal=False, window=window))

    return replace(config, layers=tuple(map(two_way, config.layers)))
