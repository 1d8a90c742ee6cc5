"""The graph of a model's own multi-token prediction (MTP) head.

Row i pairs the model's final state at position i with token i + 1, and predicts token i + 2.
"""

from dataclasses import replace

import numpy as np

from runtime_core.drafts.heads.eagle3 import CARRIED
from runtime_core.drafts.heads.head import HeadGraph, join
from runtime_core.errors import ModelError
from runtime_core.formats import Checkpoint
from runtime_core.formats.checkpoint import damaged
from runtime_core.graph import LOGITS, Graph, WeightType, ops
from runtime_core.models.config import DecoderConfig
from runtime_core.models.decoder import FINAL_STATES
from runtime_core.models.family import PRE_NORMS
from runtime_core.models.layers import Layer, NodeBuilder
from runtime_core.models.tensors import Tensors

# Other files keep the head as one more layer. These are the names of its parts in Qwen's safetensors.
_IN_QWEN = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "shared_head.norm": "mtp.norm",
}
# Nemotron's have two layers, since each holds just one of attention and experts.
_IN_NEMOTRON = {"post_attention_layernorm": "mtp.layers.1.norm", "shared_head.norm": "mtp.layers.1.final_layernorm"}


class MTP(HeadGraph):
    """The first layer of the head in `checkpoint`, which drafts every token of a chain. `target` has FINAL_STATES.

    As in EAGLE-3, a row takes either the target's state or the `CARRIED` one, and the other input is zero.
    """

    def __init__(self, checkpoint: Checkpoint, target: Graph, quantize: WeightType | None = None) -> None:
        config = DecoderConfig.read(checkpoint)
        self.states = {FINAL_STATES: target.outputs[FINAL_STATES]}
        if (width := self.states[FINAL_STATES].width) != config.width:
            raise ModelError(
                f"{checkpoint.path} does not fit the model: it was made for a width of {config.width}, and not {width}",
                remedy="use the MTP head that was trained with this one",
            )
        feed_forwards = [layer.feed_forward for layer in config.layers if layer.feed_forward]
        if not (config.attention_mixers and feed_forwards):
            raise damaged(checkpoint.path, "it has an MTP head, and no layer with attention or none with an MLP")
        name = f"model.layers.{len(config.layers)}"
        tensors = Tensors(checkpoint, lambda module: checkpoint.stored_name(_as_stored(checkpoint, name, module)))
        build = NodeBuilder(tensors, replace(config.family, norms=PRE_NORMS), epsilon=config.epsilon, quantize=quantize)

        table, lm_head = target.find(ops.Embed)[0].table, target.find(ops.Linear)[-1].weight
        self.table = build.quantised(tensors.find(f"{name}.embed_tokens.weight", *table.shape) or table)
        lm_head = build.quantised(tensors.find(f"{name}.shared_head.head.weight", *lm_head.shape) or lm_head)
        self.token_ids = np.arange(lm_head.rows)

        state, carried = (ops.Input(name=each, columns=width) for each in (FINAL_STATES, CARRIED))
        embedded = build.norm(f"{name}.enorm", ops.Embed(name="model.embed_tokens", table=self.table))
        normed = build.norm(f"{name}.hnorm", ops.Add(name="state", left=state, right=carried))
        x = build.linear(f"{name}.eh_proj", join([embedded, normed]), width)
        layer = Layer(mixer=config.attention_mixers[-1], feed_forward=feed_forwards[-1])
        x = build.norm(f"{name}.shared_head.norm", layer.apply(build, name, x, last=True))
        self.graph = Graph({LOGITS: ops.Linear(name="lm_head", x=x, weight=lm_head), CARRIED: x})


def _as_stored(checkpoint: Checkpoint, layer: str, name: str) -> str:
    """Translate a tensor's name from that of a further layer to Qwen's or Nemotron's, if the file has those."""
    if not name.startswith(f"{layer}."):
        return name
    module, dot, suffix = name.removeprefix(f"{layer}.").rpartition(".")
    if checkpoint.stored_name("mtp.fc.weight") in checkpoint.tensors:
        return _IN_QWEN.get(module, f"mtp.layers.0.{module}") + dot + suffix
    if checkpoint.stored_name("mtp.layers.0.eh_proj.weight") in checkpoint.tensors:
        return _IN_NEMOTRON.get(module, f"mtp.layers.{int(module.startswith('mlp'))}.{module}") + dot + suffix
    return name
