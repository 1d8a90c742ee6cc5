"""Tiny random models, built and saved by transformers."""

import copy
import json

import gguf
import numpy as np
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from runtime_core.testing.tiny import random_weight
from tests.support.reference import PASSAGE

VOCAB_SIZE = 384
BOS, END = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": None,
}


def save_tiny(folder, *, model_type="llama", seed=0, dtype=torch.float32, save_options=None, **config):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(_SHAPE | config)))
    with torch.no_grad():  # transformers' own start is so small and even that a wrong RoPE or norm would not show
        for name, weight in model.named_parameters():
            weight.normal_(*_mean_and_spread(model_type, name, weight))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.3)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, **save_options or {})
    _tokenizer().save_pretrained(folder)
    return folder


def _mean_and_spread(model_type, name, weight):
    if name.endswith("dt_bias"):
        return -4, 0.2  # or a state fades at once
    if name.endswith("sinks"):
        return 2, 1.5
    if model_type == "gpt_oss" and name.endswith("gate_up_proj_bias"):
        return 0, 3.5  # so that some values are clamped
    if model_type == "gpt_oss" and name.endswith("down_proj"):
        return 0, 0.02
    if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
        return 0.3, 0.06  # its scores have no other scale
    if weight.ndim > 1:
        return 0, 1.5 * weight.shape[-1] ** -0.5
    adds_one = model_type.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
    return int(name.endswith("scale") or ("norm" in name and not adds_one)), 0.2


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, count).tolist()


def encode_any(values, type_name):
    """Random values of the same shape and size, since `gguf` cannot make K-quants."""
    weight = random_weight(values.tobytes()[:16].hex(), *values.shape, type_name=type_name, spread=values.std())
    return weight.stored(), gguf.GGMLQuantizationType[type_name]


def _tokenizer():
    pipeline = tokenizers.Tokenizer(models.BPE())
    digits, to_bytes = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.Sequence([digits, to_bytes]), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|start|>", "<|stop|>", "<|turn|>"],
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    pipeline.train_from_iterator([PASSAGE], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=pipeline, bos_token="<|start|>", eos_token="<|stop|>", chat_template=TEMPLATE
    )
