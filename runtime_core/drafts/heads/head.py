"""What EAGLE-3 and DFlash share: the target's states as inputs, and its embedding and head where they have none."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from runtime_core.drafts.heads.files import head_names, head_settings
from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.formats import Checkpoint, PluginCheckpoint
from runtime_core.formats.checkpoint import Settings, damaged, unsupported
from runtime_core.graph import LOGITS, Graph, Node, Weight, WeightType, ops
from runtime_core.models.config import DecoderConfig
from runtime_core.models.families import Family
from runtime_core.models.layers.builder import LinearWeights, NodeBuilder
from runtime_core.models.tensors import Tensors

_MOST_PADDING = 128  # tokens by which two sizes of one vocabulary may differ


@dataclass(frozen=True, kw_only=True)
class Target:
    states: Sequence[Node]  # every token's row as it enters each layer
    vocab_size: int
    table_and_head: Callable[[], tuple[Weight, Weight]]

    @classmethod
    def of(cls, checkpoint: Checkpoint, graph: Graph) -> "Target":
        """Describe the target whose graph this is."""

        def table_and_head() -> tuple[Weight, Weight]:
            if not isinstance(checkpoint, PluginCheckpoint):
                return graph.find(ops.Embed)[0].table, graph.find(ops.Linear)[-1].weight
            if (table := checkpoint.tensors.get("model.embed_tokens.weight")) is None:
                raise UnsupportedError(
                    f"{checkpoint.path} cannot lend a draft its embedding", remedy="use its safetensors"
                )
            return table, checkpoint.tensors.get("lm_head.weight", table)

        states = checkpoint.info.states if isinstance(checkpoint, PluginCheckpoint) else graph.cuts[:-1]
        if not states:
            raise UnsupportedError(
                f"{checkpoint.path} does not show a draft its hidden states", remedy="export it again"
            )
        return cls(states=states, vocab_size=graph.outputs[LOGITS].width, table_and_head=table_and_head)


def head_config(checkpoint: Checkpoint) -> DecoderConfig:
    settings = head_settings(checkpoint)
    _refuse_extensions(checkpoint, settings)
    family = Family(
        qk_norm="head" if any("q_norm" in name for name in checkpoint.tensors) else None,
        windowed=lambda settings, layer: False,
        interleaved_rope=(checkpoint.format, checkpoint.architecture) == ("gguf", "eagle3"),
    )
    return DecoderConfig.of(settings.with_values({"is_causal": None}), family)


def _refuse_extensions(checkpoint: Checkpoint, settings: Settings) -> None:
    extensions = {
        "DSpark": any("markov_" in name for name in checkpoint.tensors),
        "scaled attention values": settings.get("attention_value_scale", float) not in (None, 1),
        "use_swa": settings.get("use_swa", bool),
        "RoPE on adjacent pairs": settings.get("rope_is_neox_style", bool) is False,
        "a pickled mask embedding": (checkpoint.path / "mask_embedding.pt").is_file(),
    }
    for what in filter(extensions.get, extensions):
        raise unsupported(checkpoint.path, what, "plain EAGLE-3, DFlash or DFlash2")


class Head(ABC):
    """Making one checks it against the target, and builds its graph."""

    def __init__(self, checkpoint: Checkpoint, target: Target, quantize: WeightType | None = None) -> None:
        self._path, self._target = checkpoint.path, target
        self._settings, self._config = head_settings(checkpoint), head_config(checkpoint)
        self._tensors = Tensors(checkpoint, head_names(checkpoint))
        self._build = NodeBuilder(self._tensors, self._config.family, epsilon=self._config.epsilon, quantize=quantize)
        self._tensors.ignore("t2d", "verifier_norm.weight", "verifier_lm_head.weight")  # for training

        layers = self._settings.list_of("target_states", int) or self._usual_layers(len(target.states))
        self._check_fit(layers)
        # The outputs that the target gains, and this graph's inputs of the same names.
        self.states = {f"state.{index}": target.states[layer] for index, layer in enumerate(layers)}
        self._features = [ops.Input(name=name, columns=node.width) for name, node in self.states.items()]
        self.table = self._tensors.find("model.embed_tokens.weight", None, self._config.width) or self._borrow()[0]
        self._head = self._tensors.find("lm_head.weight", None, self._config.width) or self._borrow()[1]
        self.token_ids = np.arange(min(self._head.rows, target.vocab_size))  # the target's token for each logit
        if "model.d2t" in self._tensors or self._head.rows < target.vocab_size - _MOST_PADDING:
            stored = self._tensors.integers("model.d2t", self._head.rows)
            self.token_ids = stored if checkpoint.format == "gguf" else stored + np.arange(len(stored))
        if self.token_ids.min() < 0 or self.token_ids.max() >= target.vocab_size:
            raise self._misfit(f"its d2t names tokens outside the target's {target.vocab_size}")
        self.graph = Graph(self._outputs())
        self._tensors.refuse_unused()

    @abstractmethod
    def _usual_layers(self, target_layers: int) -> list[int]: ...

    @abstractmethod
    def _outputs(self) -> dict[str, Node]: ...

    def _fuse(self, joined: Node) -> Node:
        """Without a bias, so that rows with no states stay zero."""
        weight = self._tensors.take("model.fc.weight", self._config.width, joined.width)
        return self._build.product("model.fc", joined, LinearWeights(weight))

    def _logits(self, normed: Node) -> Node:
        return self._build.product("lm_head", normed, LinearWeights(self._head))

    def _borrow(self) -> tuple[Weight, Weight]:
        if (width := self._target.states[0].width) != self._config.width:
            raise self._misfit(f"it borrows an embedding or a head of width {self._config.width}, and not {width}")
        return self._target.table_and_head()

    def _check_fit(self, layers: list[int]) -> None:
        target, count, width = self._target, len(self._target.states), self._target.states[0].width
        if (stated := self._settings.get("num_target_layers", int) or count) != count:
            raise self._misfit(f"it was made for {stated} layers, and the target has {count}")
        if not 0 <= min(layers) <= max(layers) < count:
            raise self._misfit(f"it reads the inputs of the layers {layers!r:.80}, and the target has {count} layers")
        if (fc := self._tensors.peek("model.fc.weight")) is None:
            raise damaged(self._path, "it lacks the tensor fc.weight, which every such draft has")
        if fc.columns != len(layers) * width:
            raise self._misfit(f"it was made for a width of {fc.columns / len(layers):g}, and the target has {width}")
        vocab_size = self._settings.get("vocab_size", int) or target.vocab_size
        if abs(vocab_size - target.vocab_size) > _MOST_PADDING:
            raise self._misfit(f"its vocabulary has {vocab_size} tokens, and the target's {target.vocab_size}")

    def _misfit(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._path} does not fit the model: {reason}", remedy="use a draft that was trained for this one"
        )


def join(nodes: Sequence[Node]) -> Node:
    joined = nodes[0]
    for node in nodes[1:]:
        joined = ops.Concat(name=f"{node.name}.joined", left=joined, right=node)
    return joined
