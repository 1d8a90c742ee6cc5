"""Builds the graph of the one decoder that serves every family: embedding, layers, final norm and head."""

from runtime_core.formats import Checkpoint
from runtime_core.graph import ARGMAX, LOGITS, WEIGHT_TYPES, Graph, Node, Weight, WeightType, ops
from runtime_core.models.config import DecoderConfig
from runtime_core.models.layers.builder import NodeBuilder, quantised
from runtime_core.models.layers.per_layer_inputs import add_per_layer_input, per_layer_inputs
from runtime_core.models.tensors import Tensors

FINAL_STATES = "final_states"


def build_decoder(
    config: DecoderConfig, checkpoint: Checkpoint, quantize: WeightType | None = None, *, final_states: bool = False
) -> Graph:
    """The graph has the outputs LOGITS and ARGMAX, and may be cut before each layer, its experts and the head.

    With `final_states` it also has the output FINAL_STATES: every token's row after the final norm.
    """
    tensors = Tensors(checkpoint)
    build = NodeBuilder(tensors, config.family, epsilon=config.epsilon, quantize=quantize)
    table_type = table_type_for(quantize)
    table = quantised(tensors.take("model.embed_tokens.weight", None, config.width), table_type)
    x = build_layers(config, build, table, selects_rows=not final_states)

    untied = checkpoint.settings.get("tie_word_embeddings", bool) is False
    head = (tensors.take if untied else tensors.find)("lm_head.weight", *table.shape)
    weight = quantised(head, table_type) if head else table
    states = {}
    if final_states:
        states[FINAL_STATES] = x
        x = ops.SelectRows(name="model.norm.rows", x=x)
    # Scaling the head's input gives the same logits as scaling its output, which is far wider.
    x = build.scale("model.norm.scaled", x, config.logit_factor)
    logits: Node = ops.Linear(name="lm_head", x=x, weight=weight)
    if config.softcap:
        logits = ops.Softcap(name="lm_head.cap", x=logits, cap=config.softcap)
    for index in range(len(config.layers), len(config.layers) + config.mtp_layers):
        tensors.ignore_module(f"model.layers.{index}")
    tensors.ignore_module("mtp")  # where Qwen's and Nemotron's safetensors keep that head
    tensors.refuse_unused()
    return Graph({LOGITS: logits, ARGMAX: ops.Argmax(name="argmax", x=logits), **states}, cuts=build.cuts)


def build_layers(config: DecoderConfig, build: NodeBuilder, table: Weight, *, selects_rows: bool = True) -> Node:
    """Build everything from the embedding to the final norm, and note the cuts in `build`."""
    x: Node = ops.Embed(name="model.embed_tokens", table=table)
    x = build.scale("model.embed_scale", x, config.embedding_factor)
    build.cuts.append(x)
    count = len(config.layers)
    inputs = []
    if config.per_layer_width:
        inputs = per_layer_inputs(build, x, layers=count, width=config.per_layer_width, vocab_size=table.rows)
    for index, layer in enumerate(config.layers):
        name = f"model.layers.{index}"
        x = layer.apply(build, name, x, last=index == count - 1 and selects_rows)
        if inputs:
            x = add_per_layer_input(build, name, x, inputs[index])
        if config.family.layer_scalars and (scalar := build.tensors.find(f"{name}.layer_scalar", 1)):
            x = build.scale(f"{name}.scaled", x, scalar.to_float().item())
        build.cuts.append(x)
    return build.norm("model.norm", x)


def table_type_for(quantize: WeightType | None) -> WeightType | None:
    """The type of the embedding and the head, where four bits would cost the most accuracy."""
    return WEIGHT_TYPES["Q8_0"] if quantize and quantize.bits else quantize
