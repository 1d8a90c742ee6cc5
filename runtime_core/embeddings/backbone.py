"""What the two kinds of backbone, an encoder and a decoder, have in common."""

from typing import Any, NamedTuple, Protocol

from runtime_core.embeddings.heads import Stage
from runtime_core.embeddings.recipe import Recipe
from runtime_core.formats import Checkpoint
from runtime_core.graph import Graph, WeightType
from runtime_core.graph.quants import Floats

STATES = "states"  # the graph's output: the final state of each selected token
TOKEN_TYPES = "token_types"  # its input, if the two texts of a pair have embeddings of their own


class Built(NamedTuple):
    graph: Graph
    stages: list[Stage]  # those after the pooling whose weights are among the model's own
    token_types: Floats | None = None  # each type's row for the input TOKEN_TYPES


class Backbone(Protocol):
    layers: int
    expert_layers: list[int]
    context: int  # the length that it was trained for
    longest_context: int | None
    two_way: bool  # whether a token also sees later ones, so that a text must be whole in one step
    usual_pooling: str  # if the model's files name none

    def build(self, checkpoint: Checkpoint, recipe: Recipe, quantize: WeightType | None) -> Built: ...

    def describe(self) -> dict[str, Any]:
        """The sizes that `inspect` reports."""
