"""What the graphs of draft heads have in common, and above all those of EAGLE-3 and DFlash.

All take the target's hidden states as inputs. A head that has no embedding table or output matrix of its own borrows
the target's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.drafts.heads.files import head_names, head_settings
from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.formats import Checkpoint, PluginCheckpoint
from runtime_core.formats.checkpoint import Settings, damaged, unsupported
from runtime_core.graph import LOGITS, Graph, Node, Weight, WeightType, ops
from runtime_core.models.config import DecoderConfig
from runtime_core.models.family import Family
from runtime_core.models.layers.builder import LinearWeights, NodeBuilder
from runtime_core.models.tensors import Tensors

_MOST_PADDING = 128  # tokens by which two sizes of one vocabulary may differ


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a draft head needs of the model that it drafts for."""

    states: Sequence[Node]  # the hidden states at the input of each layer
    vocab_size: int
    table_and_head: Callable[[], tuple[Weight, Weight]]  # returns the embedding table and the output matrix

    @classmethod
    def of(cls, checkpoint: Checkpoint, graph: Graph) -> "Target":
        """Describe the target model that has this checkpoint and graph."""

        def table_and_head() -> tuple[Weight, Weight]:
            if not isinstance(checkpoint, PluginCheckpoint):
                return graph.find(ops.Embed)[0].table, graph.find(ops.Linear)[-1].weight
            if (table := checkpoint.tensors.get("model.embed_tokens.weight")) is None:
                raise UnsupportedError(
                    f"{checkpoint.path} cannot lend a draft its embedding", remedy="use its safetensors"
                )
            return table, checkpoint.tensors.get("lm_head.weight", table)

        states = checkpoint.info.states if isinstance(checkpoint, PluginCheckpoint) else graph.layer_inputs
        if not states:
            raise UnsupportedError(
                f"{checkpoint.path} does not show a draft its hidden states", remedy="export it again"
            )
        return cls(states=states, vocab_size=graph.outputs[LOGITS].width, table_and_head=table_and_head)


def head_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Read the settings of a head's decoder layers. Raises if the head uses a feature that is not supported."""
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
    for what, is_used in extensions.items():
        if is_used:
            raise unsupported(checkpoint.path, what, "plain EAGLE-3, DFlash or DFlash2")


class HeadGraph:
    """A draft head's graph. A subclass's constructor builds it, or raises `ModelError` if it does not fit."""

    graph: Graph
    states: dict[str, Node]  # outputs that the target's graph must have, which are this graph's inputs of those names
    table: Weight  # of embeddings
    token_ids: NDArray[np.integer[Any]]  # the target's token for each of the head's logits


class Head(HeadGraph, ABC):
    """A head that was trained apart from its target, has files of its own, and reads several layers' states."""

    def __init__(self, checkpoint: Checkpoint, target: Target, quantize: WeightType | None = None) -> None:
        self._path = checkpoint.path
        self._target = target
        self._settings = head_settings(checkpoint)
        self._config = head_config(checkpoint)
        self._tensors = Tensors(checkpoint, head_names(checkpoint))
        self._build = NodeBuilder(self._tensors, self._config.family, epsilon=self._config.epsilon, quantize=quantize)
        self._tensors.ignore("t2d", "verifier_norm.weight", "verifier_lm_head.weight")  # used only in training

        layers = self._settings.list_of("target_states", int) or self._default_target_layers(len(target.states))
        self._check_fit(layers)
        self.states = {f"state.{index}": target.states[layer] for index, layer in enumerate(layers)}
        self._state_inputs = [ops.Input(name=name, columns=node.width) for name, node in self.states.items()]
        self.table = self._tensors.find("model.embed_tokens.weight", None, self._config.width) or self._borrow()[0]
        self._lm_head = self._tensors.find("lm_head.weight", None, self._config.width) or self._borrow()[1]
        self.token_ids = self._read_token_ids(checkpoint)
        self.graph = Graph(self._build_outputs())
        self._tensors.refuse_unused()

    @abstractmethod
    def _default_target_layers(self, target_layers: int) -> list[int]:
        """The target's layers whose inputs the head reads, if its files do not name them."""

    @abstractmethod
    def _build_outputs(self) -> dict[str, Node]:
        """Build the head's nodes, and return its outputs by name."""

    def _read_token_ids(self, checkpoint: Checkpoint) -> NDArray[np.integer[Any]]:
        """The target's token for each logit. A head with a smaller vocabulary maps it through the tensor `d2t`."""
        logits = self._lm_head.rows
        vocab_size = self._target.vocab_size
        token_ids: NDArray[np.integer[Any]] = np.arange(min(logits, vocab_size))
        if "model.d2t" in self._tensors or logits < vocab_size - _MOST_PADDING:
            # GGUF stores the tokens themselves. Other formats store each token's distance from its logit's index.
            stored = self._tensors.integers("model.d2t", logits)
            token_ids = stored if checkpoint.format == "gguf" else stored + np.arange(len(stored))
        if token_ids.min() < 0 or token_ids.max() >= vocab_size:
            raise self._mismatch(f"its d2t names tokens outside the target's {vocab_size}")
        return token_ids

    def _fuse(self, joined: Node) -> Node:
        """Project the joined states to the head's width. There is no bias, so that rows with no states stay zero."""
        weight = self._tensors.take("model.fc.weight", self._config.width, joined.width)
        return self._build.product("model.fc", joined, LinearWeights(weight))

    def _logits(self, normed: Node) -> Node:
        return self._build.product("lm_head", normed, LinearWeights(self._lm_head))

    def _borrow(self) -> tuple[Weight, Weight]:
        """Return the target's embedding table and output matrix."""
        if (width := self._target.states[0].width) != self._config.width:
            raise self._mismatch(f"it borrows an embedding or a head of width {self._config.width}, and not {width}")
        return self._target.table_and_head()

    def _check_fit(self, layers: list[int]) -> None:
        """Raise unless the head was made for a model with the target's layers, width and vocabulary."""
        target = self._target
        count = len(target.states)
        width = target.states[0].width
        if (stated := self._settings.get("num_target_layers", int) or count) != count:
            raise self._mismatch(f"it was made for {stated} layers, and the target has {count}")
        if not 0 <= min(layers) <= max(layers) < count:
            raise self._mismatch(f"it reads the inputs of the layers {layers!r:.80}, and the target has {count} layers")
        if (fc := self._tensors.peek("model.fc.weight")) is None:
            raise damaged(self._path, "it lacks the tensor fc.weight, which every such draft has")
        if fc.columns != len(layers) * width:
            raise self._mismatch(f"it was made for a width of {fc.columns / len(layers):g}, and the target has {width}")
        vocab_size = self._settings.get("vocab_size", int) or target.vocab_size
        if abs(vocab_size - target.vocab_size) > _MOST_PADDING:
            raise self._mismatch(f"its vocabulary has {vocab_size} tokens, and the target's {target.vocab_size}")

    def _mismatch(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._path} does not fit the model: {reason}", remedy="use a draft that was trained for this one"
        )


def join(nodes: Sequence[Node]) -> Node:
    """Concatenate the nodes' columns."""
    joined = nodes[0]
    for node in nodes[1:]:
        joined = ops.Concat(name=f"{node.name}.joined", left=joined, right=node)
    return joined
