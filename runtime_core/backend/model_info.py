"""The description of a model whose format only a plugin can read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime_core.graph import Node, Weight, ops


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The answer of the `read_model` hook."""

    format: str
    # The whole model as one node, with its files as the weights. The node's class is a subclass of `Opaque` that only
    # this plugin supports. None for a draft head.
    logits: ops.Opaque | None
    parameters: int = 0
    tensor_types: Mapping[str, int] = field(default_factory=dict)  # the number of tensors of each type
    settings: Mapping[str, Any] = field(default_factory=dict)  # stated in the model's files; they overrule config.json
    states: Sequence[Node] = ()  # the hidden states at the input of each layer, which draft heads read
    # Returns tensors by their names in transformers. For a draft head, all of them. For a model, the embedding table
    # and the output matrix, which a draft head may borrow.
    read_tensors: Callable[[], Mapping[str, Weight]] = dict
