"""The GGUF container: a bounds-checked reader of its header.

The `gguf` package's reader takes seconds over a vocabulary that this one reads in milliseconds.
"""

import mmap
import struct
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.formats.checkpoint import Settings, damaged
from runtime_core.formats.files import check_layout, map_file
from runtime_core.graph import WEIGHT_TYPES, Weight, WeightType

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {
    0: "F32",
    1: "F16",
    30: "BF16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    **dict(enumerate(["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"], start=10)),
    **dict(enumerate(["IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"], start=16)),
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
}
_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3 (FP8)"}  # which the `gguf` package does not know
# Far above any real model, and low enough that a damaged count is refused before it costs time or memory.
_MAX_ENTRIES = 2**16
_MAX_ARRAY = 2**22
_MAX_STRING = 2**26
MAX_HEADER = 2**27

GGUF = tuple[dict[str, Any], dict[str, Weight]]  # the metadata and the tensors of one file


class HeaderCutOff(ModelError):
    """The header is longer than the bytes that were given. A caller that has more of the file may try again."""


def read_gguf(path: Path) -> GGUF:
    data = map_file(path)
    return parse_gguf(path, data, data)


def parse_gguf(path: Path, header: mmap.mmap | bytes, data: mmap.mmap) -> GGUF:
    """Parse `header`, which is the start of the file. The tensors become views of `data`, which is all of it."""
    reader = _HeaderReader(path, header)
    if header[:4] != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file", remedy="give a GGUF file, a model's folder or a hub id")
    _, version = reader.unpack("II")
    if version not in (2, 3):
        raise UnsupportedError(
            f"{path} has GGUF version {version}", remedy="convert it to little-endian version 2 or 3"
        )
    tensor_count = reader.count("tensors", _MAX_ENTRIES)
    metadata = {reader.string(): reader.value() for _ in range(reader.count("keys", _MAX_ENTRIES))}
    entries = [reader.tensor_entry() for _ in range(tensor_count)]

    alignment = Settings(path, metadata).positive("general.alignment", int, 32)
    start = reader.position + -reader.position % alignment
    tensors = {}
    for name, shape, weight_type, offset in entries:
        if name in tensors or offset % alignment or 0 in shape or shape[-1] % weight_type.block_size:
            raise damaged(path, f"tensor {name!r:.80} is repeated, misaligned, or cannot have the shape {list(shape)}")
        tensors[name] = Weight(name=name, type=weight_type, shape=shape, storage=data, offset=start + offset)
    check_layout(path, data, tensors.values(), start=start, alignment=alignment)
    return metadata, tensors


class _HeaderReader:
    """Reads a header's fields in order, and raises `ModelError` for a count or a length that cannot be right."""

    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path = path
        self.data = data
        self.position = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        if self.position > MAX_HEADER:
            raise self._too_long()
        try:
            values = struct.unpack_from("<" + layout, self.data, self.position)
        except struct.error:
            raise self._cut_off() from None
        self.position += struct.calcsize("<" + layout)
        return values

    def count(self, what: str, limit: int, layout: str = "Q") -> int:
        count: int = self.unpack(layout)[0]
        if count > limit:
            raise damaged(self.path, f"its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # Local variables, since this loop runs for every token of the vocabulary.
        data = self.data
        position = self.position
        read_length = struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                (length,) = read_length(data, position)
                if length > _MAX_STRING:
                    raise damaged(self.path, f"its header claims a string of {length:,} bytes")
                position += 8 + length
                if position > MAX_HEADER:
                    raise self._too_long()
                strings.append(data[position - length : position].decode(errors="replace"))
        except struct.error:
            raise self._cut_off() from None
        if position > len(data):
            raise self._cut_off()
        self.position = position
        return strings

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self.unpack("I")
        return self._values(kind, self.count("items in an array", _MAX_ARRAY))

    def tensor_entry(self) -> tuple[str, tuple[int, ...], WeightType, int]:
        name = self.string()
        dimensions = self.count("dimensions", 4, "I")
        *shape, type_id, offset = self.unpack(f"{dimensions}QIQ")
        return name, tuple(reversed(shape)) or (1,), self._weight_type(name, type_id), offset

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            raise UnsupportedError(
                f"{self.path} has an array of arrays in its header", remedy="convert the model with llama.cpp"
            )
        if kind not in _SCALARS:
            raise damaged(self.path, f"its header has a value of unknown type {kind} before byte {self.position:,}")
        return list(self.unpack(f"{count}{_SCALARS[kind]}"))

    def _weight_type(self, name: str, type_id: int) -> WeightType:
        if type_id in _TENSOR_TYPES:
            return WEIGHT_TYPES[_TENSOR_TYPES[type_id]]
        from gguf import GGML_QUANT_SIZES  # slow to import, and needed only to name a type that we do not run

        for known, sizes in GGML_QUANT_SIZES.items():
            if known == type_id:
                return WeightType(known.name, *sizes)
        kind = f"the type {_NEWER_TYPES[type_id]}" if type_id in _NEWER_TYPES else f"unknown type {type_id}"
        raise UnsupportedError(
            f"{self.path} has tensor {name!r:.80} of {kind}",
            remedy="use another file, such as Q4_K_M or Q8_0",
        )

    def _cut_off(self) -> ModelError:
        error = damaged(self.path, f"it is cut off at {len(self.data):,} bytes, inside its header")
        return HeaderCutOff(error.cause, remedy=error.remedy)

    def _too_long(self) -> ModelError:
        return damaged(self.path, f"its header passes the limit of {MAX_HEADER:,} bytes")
