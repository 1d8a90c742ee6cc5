"""Answers from transformers in float32, to compare ours with."""

from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.convert import adjacent_pairs

# Plain English with some numbers and code, long enough for 384 tokens.
PASSAGE = (Path(__file__).parent / "passage.txt").read_text(encoding="utf-8")

torch.ones(1).cos()  # if several threads make the first such call together, one can be off by 1e-4


def load_reference(model):
    """From a folder, a hub id or a GGUF file, which transformers dequantises itself."""
    where = {"gguf_file": model.name} if Path(model).is_file() else {}
    return AutoModelForCausalLM.from_pretrained(model.parent if where else model, dtype=torch.float32, **where).eval()


def load_with_weights_of(folder, path):
    """Granite MoE with the weights of its GGUF file, which transformers cannot read itself."""
    reference = load_reference(folder)
    config = reference.config
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config.num_hidden_layers)

    def values_of(name):
        return gguf.dequantize(tensors[name].data, tensors[name].tensor_type)

    for name, weight in reference.named_parameters():
        if ".experts." in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            values = np.concatenate([values_of(f"blk.{name.split('.')[2]}.ffn_{x}_exps.weight") for x in parts], axis=1)
        else:
            values = values_of(names.get_name(name.replace(".router.", ".router.layer."), (".weight",)))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values[adjacent_pairs(len(values), config.hidden_size // config.num_attention_heads).argsort()]
        weight.data = torch.tensor(values)
    return reference


def reference_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def log_softmax(logits):
    return torch.log_softmax(torch.tensor(np.asarray(logits), dtype=torch.float64), dim=-1).numpy()


def mean_kl(expected, logits):
    """The mean over positions of KL(expected || logits), in nats."""
    total = 0.0
    for wanted, found in zip(expected, logits, strict=True):  # a row stays in the CPU's cache
        p, q = log_softmax(wanted), log_softmax(found)
        total += np.exp(p) @ (p - q)
    return float(total / len(expected))
