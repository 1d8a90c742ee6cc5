"""Reads a safetensors file as views of its mapped bytes. The `safetensors` library would copy each tensor."""

import math
import mmap
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime_core.formats.checkpoint import damaged
from runtime_core.formats.files import check_layout, map_file, parse_json
from runtime_core.graph import WEIGHT_TYPES, Weight, WeightType
from runtime_core.graph.rearranged import JoinedMXFP4

_MAX_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, Weight]:
    data = map_file(path)
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), _MAX_HEADER):
        raise damaged(path, f"its header claims {start:,} bytes, in a file of {len(data):,}")
    tensors = {}
    for name, entry in parse_json(path, data[8:start]).items():
        if name != "__metadata__":
            tensors[name] = _tensor(path, name, entry, data, start)
    check_layout(path, data, tensors.values(), start=start)
    return tensors


def element_type(dtype: str, shape: list[int], nbytes: int) -> WeightType:
    """Return a tensor's `WeightType`. An unsupported one still gets a name and a size, for `inspect` and errors."""
    if dtype in ("F32", "F16", "BF16"):
        return WEIGHT_TYPES[dtype]
    return WeightType(dtype, 1, nbytes // max(1, math.prod(shape)))


def with_mxfp4_joined(path: Path, tensors: dict[str, Weight]) -> dict[str, Weight]:
    """Replace each pair of tensors NAME_blocks and NAME_scales, as gpt-oss has them, by one MXFP4 tensor NAME."""
    joined = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_proj_blocks")]:
        codes, scales = joined.pop(f"{name}_blocks"), joined.pop(f"{name}_scales", None)
        if scales is None:
            raise damaged(path, f"it lacks the tensor {name:.80}_scales")
        are_bytes = all((each.type.name, each.type.block_bytes) == ("U8", 1) for each in (codes, scales))
        if not are_bytes or codes.shape != (*scales.shape, 16):
            raise damaged(path, f"{codes.name:.80} should have 16 bytes for each byte of {scales.name:.80}")
        joined[name] = JoinedMXFP4.of(name, replace(codes, shape=(*scales.shape[:-1], 16 * scales.columns)), scales)
    return joined


def _tensor(path: Path, name: str, entry: Any, data: mmap.mmap, start: int) -> Weight:
    """Check one entry of the header, and view its tensor. The entry's offsets count from `start`."""
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]}:
            nbytes = end - begin
            if all(type(size) is int and size >= 0 for size in (*shape, begin, nbytes)):
                kind = element_type(dtype, shape, nbytes)
                weight = Weight(name=name, type=kind, shape=(*shape,) or (1,), storage=data, offset=start + begin)
                if weight.nbytes == nbytes:
                    return weight
    raise damaged(path, f"the entry of tensor {name!r:.80} has a wrong shape, type or offsets")
