"""Reads a safetensors file as views of its mapped bytes. The `safetensors` library would copy each tensor."""

import math
import mmap
from pathlib import Path
from typing import Any

from runtime_core.formats.checkpoint import damaged
from runtime_core.formats.files import check_layout, map_file, parse_json
from runtime_core.graph import WEIGHT_TYPES, Weight, WeightType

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
