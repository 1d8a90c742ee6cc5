"""Random weights of every type, and tiny Llama models made of them."""

import os
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np

from runtime_core.graph import WEIGHT_TYPES, Weight

VOCAB_SIZE = 320
CONTEXT = 1024
_HEADS = 4
_KV_HEADS = 2
_LAYERS = 2
# `gguf` cannot quantise to these types, so their blocks are random bytes with chosen scales. Each entry has the byte
# offset of a block's float16 scale, and of its float16 minimum if it has one.
_SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
_SCALE_OFFSETS |= {name: (0,) for name in WEIGHT_TYPES if name.startswith("IQ")} | {"IQ1_M": (), "NVFP4": ()}


def random_weight(name: str, *shape: int, type_name: str = "F16", mean: float = 0, spread: float = 1) -> Weight:
    """Make a weight of random values. The same arguments always give the same values."""
    storage = _random_bytes(name, shape, type_name, mean, spread)
    return Weight(name=name, type=WEIGHT_TYPES[type_name], shape=shape, storage=storage)


def write_tiny_model(
    path: str | os.PathLike[str],
    *,
    types: Sequence[str] = ("F16",),
    seed: int = 0,
    rope_base: float = 10_000,
    width: int = 256,
) -> Path:
    """Write a Llama model of two layers as a GGUF file. Its matrices take the `types` in turn."""
    writer = gguf.GGUFWriter(Path(path), "llama")
    writer.add_block_count(_LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(rope_base)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*(chr(33 + index) for index in range(VOCAB_SIZE - 1)), "ab"])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCAB_SIZE)
    writer.add_token_merges(["a b"])

    kv_width = width // _HEADS * _KV_HEADS
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (kv_width, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (2 * width, width)),
        "ffn_down": (width, 2 * width),
    }
    shapes = {"token_embd": (VOCAB_SIZE, width), "output_norm": (width,), "output": (VOCAB_SIZE, width)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(_LAYERS) for name, shape in layer.items()}
    type_names = cycle(types)
    for name, shape in shapes.items():
        if len(shape) == 1:
            gain = random_weight(f"{name} {seed}", *shape, mean=1, spread=0.2)
            writer.add_tensor(f"{name}.weight", gain.to_float()[0])
        else:  # the spread makes attention sharp, so that a wrong position or KV block changes the logits
            weight = random_weight(f"{name} {seed}", *shape, type_name=next(type_names), spread=1.3 * shape[1] ** -0.5)
            writer.add_tensor(f"{name}.weight", weight.stored(), raw_dtype=gguf.GGMLQuantizationType[weight.type.name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return list(map(int, np.random.default_rng([seed, count]).integers(0, VOCAB_SIZE, count)))


@lru_cache(maxsize=64)  # most checks draw the same model
def _random_bytes(name: str, shape: tuple[int, ...], type_name: str, mean: float, spread: float) -> bytes:
    random = np.random.default_rng(list(name.encode()))
    if type_name in _SCALE_OFFSETS:
        return _random_blocks(random, type_name, int(np.prod(shape)), spread).tobytes()
    values = random.normal(mean, spread, shape).astype(np.float32)
    return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).tobytes()


def _random_blocks(random: np.random.Generator, type_name: str, count: int, spread: float) -> np.ndarray:
    """Make blocks of random bytes for `count` weights, with scales that give the weights this `spread`."""
    kind = WEIGHT_TYPES[type_name]
    blocks = random.integers(0, 256, (count // kind.block_size, kind.block_bytes), np.uint8)
    relative_scales = random.uniform(0.5, 1, (len(blocks), 1))

    def write_scales(factor: float) -> None:
        scales = (factor * relative_scales).astype(np.float16)
        if type_name == "NVFP4":  # four bits of exponent and three of mantissa
            blocks[:, :4] = np.clip(8 * np.log2(factor * relative_scales) + 56 + np.arange(4), 1, 126)
        elif type_name == "IQ1_M":  # the scale lies in the top four bits of four words
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (scales.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
        # Minima centre the codes, as a real quantiser's do.
        for offset, times in zip(_SCALE_OFFSETS[type_name], (1, (2**kind.bits - 1) / 2), strict=False):
            blocks[:, offset : offset + 2].view(np.float16)[:] = scales * times

    write_scales(1)
    write_scales(spread / gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]).std())
    return blocks
