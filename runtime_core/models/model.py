"""Turns a checkpoint into a graph: with our decoder, or around the one node that a plugin made of it."""

import logging
from collections import Counter
from typing import Any

from runtime_core.errors import OptionError, UnsupportedError
from runtime_core.formats import Checkpoint, PluginCheckpoint
from runtime_core.graph import ARGMAX, LOGITS, WEIGHT_TYPES, Converted, Graph, Weight, WeightType, ops
from runtime_core.models.config import DecoderConfig
from runtime_core.models.decoder import build_decoder

log = logging.getLogger(__name__)


class Model:
    """A model's checked settings. The constructor reads no weights, so a refusal comes before any download."""

    def __init__(self, checkpoint: Checkpoint, *, ctx_size: int | None = None, quantize: str | None = None) -> None:
        self.quantize = weight_type(quantize)
        if isinstance(checkpoint, PluginCheckpoint):
            if quantize:
                raise OptionError(
                    f"{checkpoint.path} runs as it was exported", remedy="leave out quantize (--quantize)"
                )
            settings = checkpoint.settings
            self.config = None
            self.layers = 1
            self.expert_layers = []
            self.longest_context = None
            self.context = settings.positive(
                "max_position_embeddings", int, settings.positive("n_positions", int, 2048)
            )
        else:
            self.config = config = DecoderConfig.read(checkpoint, ctx_size)
            self.layers = len(config.layers)
            self.expert_layers = config.expert_layers
            self.longest_context = config.longest_context
            self.context = config.longest_context or config.context

    def graph(self, checkpoint: Checkpoint, *, final_states: bool = False) -> Graph:
        """Build the graph from the same checkpoint, whether or not its weights have been downloaded."""
        if self.config is None:
            assert isinstance(checkpoint, PluginCheckpoint)
            if (logits := checkpoint.info.logits) is None:
                raise only_a_draft(checkpoint)
            return Graph({LOGITS: logits, ARGMAX: ops.Argmax(name="argmax", x=logits)})
        graph = build_decoder(self.config, checkpoint, self.quantize, final_states=final_states)
        if self.quantize and (left := [weight for weight in _matrices(graph) if not isinstance(weight, Converted)]):
            types = ", ".join(sorted({weight.type.name for weight in left}))
            log.warning(
                "%d matrices stay in %s: quantize takes only floats, in rows of a multiple of 32", len(left), types
            )
        return graph

    def graph_with_weights(self, checkpoint: Checkpoint, *, final_states: bool = False) -> Graph:
        """Download the weights if need be, after checking what their headers show, and build the graph."""
        if self.config and checkpoint.has_only_headers:
            build_decoder(self.config, checkpoint)  # for its refusals
        return self.graph(checkpoint.with_weights(), final_states=final_states)

    def describe(self) -> dict[str, Any]:
        return self.config.describe() if self.config else {"context": self.context}


def describe_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """Count the checkpoint's parameters, tensor types and bytes, for `inspect`."""
    if isinstance(checkpoint, PluginCheckpoint):
        info = checkpoint.info
        parameters = info.parameters
        types = Counter(info.tensor_types)
        weights = list(info.logits.weights if info.logits else checkpoint.tensors.values())
    else:
        weights = list(checkpoint.tensors.values())
        parameters = sum(weight.rows * weight.columns for weight in weights)
        types = Counter(weight.type.name for weight in weights)
    nbytes = sum(weight.nbytes for weight in weights)
    return {"parameters": parameters, "tensor_types": dict(types.most_common()), "weight_bytes": nbytes}


def describe_active_weights(graph: Graph) -> dict[str, int]:
    """Count a model's parameters and stored bytes without the experts that a token does not choose."""
    parameters = sum(weight.rows * weight.columns for weight in graph.weights)
    nbytes = sum(weight.origin.nbytes for weight in graph.weights)
    for node in graph.find(ops.BaseExperts):
        for weight, *_ in node.projections:
            parameters -= (len(node.up) - node.active) * weight.rows * weight.columns
            nbytes -= (len(node.up) - node.active) * weight.origin.nbytes
    return {"active_parameters": parameters, "active_weight_bytes": nbytes} if graph.expert_stages else {}


def only_a_draft(checkpoint: Checkpoint) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.path} is a draft, and cannot answer alone", remedy="give it with draft (--draft)"
    )


def _matrices(graph: Graph) -> list[Weight]:
    """The matrices that `quantize` is meant for, which are all but the routers'."""
    routers = {node.logits for node in graph.nodes if isinstance(node, ops.SoftmaxRouter | ops.SigmoidRouter)}
    routers |= {node.routing.x for node in graph.find(ops.BaseExperts) if isinstance(node.routing, ops.Sigmoid)}
    experts = [weight for node in graph.find(ops.BaseExperts) for each in node.projections for weight in each]
    return [node.weight for node in graph.find(ops.Linear) if node not in routers] + experts


def weight_type(quantize: str | None, choices: tuple[str, ...] = ("q8_0", "q4_0")) -> WeightType | None:
    if quantize is not None and str(quantize).lower() not in choices:
        raise OptionError(f"quantize is {quantize!r:.60}", remedy=f"choose from: {', '.join(choices)}")
    return WEIGHT_TYPES[quantize.upper()] if quantize else None
