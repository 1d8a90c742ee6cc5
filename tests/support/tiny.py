"""Tiny random Llama models, built and saved by transformers."""

import json

import gguf
import numpy as np
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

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
}
# Where each block keeps its float16 scales.
_SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def save_tiny(folder, *, seed=0, dtype=torch.float32, save_options=None, **config):
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**_SHAPE | config))
    with torch.no_grad():  # transformers' own start is so small and even that a wrong RoPE or norm would not show
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.2 if weight.ndim == 1 else 1.5 * weight.shape[1] ** -0.5)
    model.to(dtype).save_pretrained(folder, **save_options or {})
    _tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, count).tolist()


def encode_any(values, type_name):
    """`gguf` cannot make K-quants, so those are random blocks, scaled to the size of `values`."""
    stored_type = gguf.GGMLQuantizationType[type_name]
    if type_name not in _SCALE_OFFSETS:
        return gguf.quantize(values, stored_type), stored_type
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    random = np.random.default_rng(values.view(np.uint32)[0, :4])
    blocks = random.integers(0, 256, (values.size // block_size, block_bytes), np.uint8)
    scales = [blocks[:, offset : offset + 2].view(np.float16) for offset in _SCALE_OFFSETS[type_name]]
    scales[0][:] = random.uniform(0.5, 1, scales[0].shape)
    if type_name in ("Q2_K", "Q4_K", "Q5_K"):  # minima that centre the codes, as a real quantiser's do
        scales[1][:] = scales[0] * (2 ** int(type_name[1]) - 1) / 2
    factor = values.std() / gguf.dequantize(blocks, stored_type).std()
    for scale in scales:
        scale *= factor
    return blocks.reshape(len(values), -1), stored_type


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
