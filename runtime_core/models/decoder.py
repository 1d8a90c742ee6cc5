"""Builds the graph of the one decoder that serves every family: embedding, layers, final norm and head."""

from runtime_core.formats import Checkpoint
from runtime_core.graph import ARGMAX, LOGITS, WEIGHT_TYPES, Graph, Node, WeightType, ops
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
    table_type = quantize and WEIGHT_TYPES["Q8_0"]  # four bits cost the most accuracy in the embedding and the head
    table = quantised(tensors.take("model.embed_tokens.weight", None, config.width), table_type)
    x: Node = ops.Embed(name="model.embed_tokens", table=table)
    x = build.scale("model.embed_scale", x, config.embedding_factor)
    build.cuts.append(x)
    count = len(config.layers)
    inputs = []
    if config.per_layer_width:
        inputs = per_layer_inputs(build, x, layers=count, width=config.per_layer_width, vocab_size=table.rows)
    for index, layer in enumerate(config.layers):
        name = f"model.layers.{index}"
        x = layer.apply(build, name, x, last=index == count - 1 and not final_states)
        if inputs:
            x = add_per_layer_input(build, name, x, inputs[index])
        if config.family.layer_scalars and (scalar := tensors.find(f"{name}.layer_scalar", 1)):
            x = build.scale(f"{name}.scaled", x, scalar.to_float().item())
        build.cuts.append(x)

    untied = checkpoint.settings.get("tie_word_embeddings", bool) is False
    head = (tensors.take if untied else tensors.find)("lm_head.weight", *table.shape)
    weight = quantised(head, table_type) if head else table
    x = build.norm("model.norm", x)
    states = {}
    if final_states:
        states[FINAL_STATES] = x
        x = ops.SelectRows(name="model.norm.rows", x=x)
    # Scaling the head's input gives the same logits as scaling its output, which is far wider.
    x = build.scale("model.norm.scaled", x, config.logit_factor)
    logits: Node = ops.Linear(name="lm_head", x=x, weight=weight)
    if config.softcap:
        logits = ops.Softcap(name="lm_head.cap", x=logits, cap=config.softcap)
    for index in range(count, count + config.mtp_layers):
        tensors.ignore_module(f"model.layers.{index}")
    tensors.ignore_module("mtp")  # where Qwen's and Nemotron's safetensors keep that head
    tensors.refuse_unused()
    return Graph({LOGITS: logits, ARGMAX: ops.Argmax(name="argmax", x=logits), **states}, cuts=build.cuts)
