"""Writes a model of random weights as fast as the disk takes them, by repeating small pools of valid blocks.

What the layers add to a token's row is small beside its embedding. So activations stay far inside float16's range, and
the token decides its experts, which are then chosen evenly. A separate head in the embedding's type is the embedding
moved down a row, so such a model counts: its next token is the last one plus 1, until the rows repeat.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import gguf
import numpy as np

from benchmarks.shapes import VECTOR_VALUES, Described, kind_of
from runtime_core.graph import WEIGHT_TYPES
from runtime_core.testing.tiny import random_weight

FILE_TYPES = ("F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M")
_POOL_BLOCKS = 32_771  # a prime, so that this many rows differ, whatever their length
_WRITE_BYTES = 2**22
_INTO_THE_RESIDUAL = ("attn_output", "ssm_out", "ffn_down")
_FOR_SHORTER_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # where a row is not whole blocks of 256


def write_random_model(
    path: Path,
    shape: Described,
    file_type: str,
    add_vocabulary: Callable[[gguf.GGUFWriter], object] | None = None,
    *,
    parts: int = 1,
) -> Path:
    """Write a GGUF file in one of `FILE_TYPES`, in MXFP4_MOE, or with all matrices in one type.

    By default its tokens are made up. Writes to one file take turns, so it is quicker in about so many `parts`.
    Returns the path of the first.
    """
    sizes, types = shape.tensors(), tensor_types(shape, file_type)
    nbytes = {name: _nbytes(size, types[name]) for name, size in sizes.items()}
    part_bytes = max(sum(nbytes.values()) // parts, *nbytes.values()) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, shape.architecture, split_max_size=part_bytes)
    shape.add_settings(writer)
    if add_vocabulary:
        add_vocabulary(writer)
    else:
        _make_up_vocabulary(writer, shape.vocab_size)
    for name, size in sizes.items():
        stored = gguf.GGMLQuantizationType[types[name]]
        writer.add_tensor_info(name, size, np.dtype(np.float32), nbytes[name], raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    pieces = {name: _pieces(name, size, types[name], shape) for name, size in sizes.items()}

    def write_part(part: Path, names: Iterable[str]) -> None:
        with part.open("ab") as file:
            for name in names:
                file.write(bytes(-file.tell() % writer.data_alignment))
                file.writelines(pieces[name])
            file.write(bytes(-file.tell() % writer.data_alignment))

    paths = writer.format_shard_names(path)
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(write_part, paths, writer.tensors))
    return paths[0]


def file_bytes(shape: Described, file_type: str) -> int:
    types = tensor_types(shape, file_type)
    return sum(_nbytes(size, types[name]) for name, size in shape.tensors().items())


def tensor_types(shape: Described, file_type: str) -> dict[str, str]:
    """Each tensor's type, as llama.cpp's quantiser chooses it."""
    types = {}
    for name, size in shape.tensors().items():
        kind = kind_of(name)
        if _is_constant(name, size) or kind in ("ffn_gate_inp", "ssm_conv1d"):
            types[name] = "F32"
        elif file_type == "MXFP4_MOE":
            types[name] = "MXFP4" if kind.endswith("_exps") else "Q8_0"
        elif file_type in ("Q4_0", "Q4_K_M") and kind == ("token_embd" if shape.tied else "output"):
            types[name] = "Q6_K"
        elif file_type == "Q4_K_M":
            has_more = kind.startswith(("attn_v", "attn_qkv", "ffn_down")) and _gets_more_bits(name, shape.layers)
            types[name] = "Q6_K" if has_more else "Q4_K"
        else:
            types[name] = file_type
        if size[-1] % WEIGHT_TYPES[types[name]].block_size:
            types[name] = _FOR_SHORTER_BLOCKS[types[name]]
    return types


def _is_constant(name: str, size: tuple[int, ...]) -> bool:
    """Whether it is a vector, or has one for each expert, head or group."""
    return len(size) == 1 or name.endswith(".bias") or kind_of(name) in ("ssm_a", "ssm_d", "ssm_norm")


def _gets_more_bits(name: str, layers: int) -> bool:
    """The first and last eighth of the layers do, and every third one between them."""
    layer = int(name.split(".")[1])
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _nbytes(size: tuple[int, ...], type_name: str) -> int:
    return math.prod(size[:-1]) * WEIGHT_TYPES[type_name].row_bytes(size[-1])


def _vector_value(name: str, shape: Described) -> float:
    """The last norm's gain makes up for a head that is as large as the embedding."""
    if kind_of(name) == "output_norm":
        return shape.width**-0.5
    return VECTOR_VALUES.get(kind_of(name), 0 if name.endswith(".bias") else 1)


def _spread(name: str, shape: Described) -> float:
    kind = kind_of(name)
    if kind in ("token_embd", "output", "ssm_conv1d"):
        return 1
    return shape.width**-0.5 * (0.2 * shape.layers**-0.5 if kind.startswith(_INTO_THE_RESIDUAL) else 1)


def _pieces(name: str, size: tuple[int, ...], type_name: str, shape: Described) -> list[memoryview]:
    """A tensor's bytes. A matrix's are views of a pool, which it goes round from a block of its own."""
    if _is_constant(name, size):
        return [np.full(math.prod(size), _vector_value(name, shape), np.float32).data]
    stored = WEIGHT_TYPES[type_name]
    first_blocks = {"token_embd": 0, "output": -size[-1] // stored.block_size}
    start = first_blocks.get(kind_of(name), zlib.crc32(name.encode())) % _POOL_BLOCKS * stored.block_bytes
    stop = start + _nbytes(size, type_name)
    pool = _pool(type_name, _spread(name, shape))
    return [pool[max(0, start - lap) : stop - lap] for lap in range(0, stop, len(pool))]


@lru_cache(maxsize=8)
def _pool(type_name: str, spread: float) -> memoryview:
    """Each spread has values of its own, since a row that repeated an embedding would make an outlier."""
    columns = WEIGHT_TYPES[type_name].block_size
    blocks = random_weight(str(spread), _POOL_BLOCKS, columns, type_name=type_name, spread=spread).stored().copy()
    if type_name == "Q4_K":  # a minimum that equals its scale centres a group; others would favour some experts
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return memoryview(blocks.tobytes() * math.ceil(_WRITE_BYTES / blocks.nbytes))


def _make_up_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([str(index) for index in range(size)])
    writer.add_token_types([gguf.TokenType.NORMAL] * size)
    writer.add_token_merges(["1 0"])
