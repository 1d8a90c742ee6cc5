"""Reads an export's constants as the core's weights.

Float constants are views of the file. Those that NNCF, OpenVINO's quantiser, has compressed are converted to Q8_0.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.errors import UnsupportedError
from runtime_core.graph import WEIGHT_TYPES, Converted, Weight, WeightType
from runtime_core.graph.weight import ALL_ROWS, Rows
from runtime_core_openvino.exported.files import Export, Layer

Values = Callable[[Rows], NDArray[Any]]
_PLAIN = {name.lower(): WEIGHT_TYPES[name] for name in ("F32", "F16", "BF16")} | {"i64": WeightType("I64", 1, 8)}
_CODE_BITS = {"u8": 8, "i8": 8, "u4": 4, "i4": 4}
_ARITHMETIC = {"Subtract": np.subtract, "Multiply": np.multiply}


@dataclass(frozen=True, eq=False, kw_only=True)
class Decompressed(Weight):
    """A compressed constant as a float32 weight, whose rows are decompressed as they are read."""

    values: Values = field(repr=False)
    file: Weight = field(repr=False)

    def stored(self, rows: Rows = ALL_ROWS) -> NDArray[np.uint8]:
        return self.values(rows).reshape(-1, self.columns).view(np.uint8)

    def release_pages(self) -> None:
        self.file.release_pages()


def is_constant(layer: Layer) -> bool:
    """Whether the layer is a constant, or only converts, reshapes, shifts or scales constants."""
    if layer.type in ("Convert", "Reshape", *_ARITHMETIC):
        return all(map(is_constant, layer.inputs))
    return layer.type == "Const"


def as_weight(export: Export, layer: Layer, name: str, shape: tuple[int, ...]) -> Weight:
    """The value of a constant layer as a weight. Raises `UnsupportedError` for a compression that is not known."""
    while layer.type == "Convert":
        layer = layer.inputs[0]
    if layer.type == "Const" and layer.data["element_type"] in _PLAIN:
        return _view(export, layer, name, _PLAIN[layer.data["element_type"]], shape)
    values = _row_reader(export, layer, shape[0])
    kind = WEIGHT_TYPES["Q8_0"]
    weight = Decompressed(name=name, type=_PLAIN["f32"], shape=shape, storage=b"", values=values, file=export.content)
    if len(shape) != 2 or weight.stored(slice(2)).shape != (min(2, weight.rows), 4 * weight.columns):
        raise _unsupported(export, f"{name} in a layout of its own")
    return weight if weight.columns % kind.block_size else Converted.of(weight, kind)


def _row_reader(export: Export, layer: Layer, count: int) -> Values:
    """Return a function that computes some of the layer's `count` rows in float32.

    It reads only those rows of the codes, zero points and scales.
    """
    if layer.type == "Const":
        return _constant_row_reader(export, layer, count)
    if not is_constant(layer):
        raise _unsupported(export, f"a weight that {layer.type!r:.40} computes")
    first = _row_reader(export, layer.inputs[0], count)
    if layer.type in _ARITHMETIC:
        operation = _ARITHMETIC[layer.type]
        second = _row_reader(export, layer.inputs[1], count)
        return lambda rows: operation(first(rows), second(rows))
    return first  # a reshape only joins each row's groups


def _constant_row_reader(export: Export, layer: Layer, count: int) -> Values:
    element = layer.data["element_type"]
    shape = layer.shape()
    if (size := math.prod(shape)) > 1 and shape[0] != count:
        raise _unsupported(export, f"{layer.name!r:.80} in a layout of its own")
    if element in _CODE_BITS:
        bits = _CODE_BITS[element]
        packed = _view(export, layer, layer.name, export.content.type, (-(-size * bits // 8),)).stored()
        if size > 1 and size // count * bits % 8 == 0:
            return lambda rows: _unpack_codes(packed.reshape(count, -1)[rows], element).reshape(-1, *shape[1:])
        whole = _unpack_codes(packed, element)[0, :size]  # zero points, whose rows may end within a byte
    elif element in ("f32", "f16", "bf16"):
        whole = _view(export, layer, layer.name, _PLAIN[element], (size,)).to_float()
    else:
        raise _unsupported(export, f"weights of type {element!r:.20}")
    return lambda rows: whole.reshape(shape)[rows] if size > 1 else whole.reshape(())


def _unpack_codes(packed: NDArray[np.uint8], element: str) -> NDArray[np.float32]:
    codes: NDArray[Any] = packed.view(np.int8) if element.startswith("i") else packed
    if _CODE_BITS[element] == 4:  # the low half comes first; a signed shift keeps the sign
        codes = np.stack([codes << 4 >> 4, codes >> 4], axis=-1).reshape(len(codes), 2 * codes.shape[1])
    return codes.astype(np.float32)


def _view(export: Export, layer: Layer, name: str, kind: WeightType, shape: tuple[int, ...]) -> Weight:
    weight = Weight(name=name, type=kind, shape=shape, storage=export.content.storage, offset=int(layer.data["offset"]))
    if weight.offset < 0 or weight.nbytes != int(layer.data["size"]):
        raise ValueError(f"the place of {name} does not fit its shape")
    return weight


def _unsupported(export: Export, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{export.path} has {what}, which a draft cannot use",
        remedy="export it with --weight-format fp16, int8 or int4",
    )
