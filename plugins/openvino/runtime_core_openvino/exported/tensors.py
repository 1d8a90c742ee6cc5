"""Finds an export's tensors by the names that transformers gives them.

A constant may have lost its name in the export, so it is named after its reader, the layer that takes it as an input.
"""

import math
import re
from collections.abc import Iterator

from runtime_core.errors import UnsupportedError
from runtime_core.graph import Weight
from runtime_core_openvino.exported.constants import as_weight, is_constant
from runtime_core_openvino.exported.files import REMEDY, Document, Export, Layer

_TRACED = re.compile(r"__module\.(?:model\.)?(?P<module>[\w.]+)/\w+::(?P<function>\w+)/\w+")
_ROLES = {
    ("embedding", "Gather"): "weight",
    ("linear", "MatMul"): "weight",
    ("linear", "Add"): "bias",
    ("mul", "Multiply"): "weight",
}
_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"


def draft_tensors(export: Export) -> dict[str, Weight]:
    """Every tensor of an exported EAGLE-3 or DFlash draft, by name."""
    tensors: dict[str, Weight] = {}
    with export.parsed() as document:
        for reader, value in _weights(document):
            name = _tensor_name(reader)
            if name is None or name in tensors:
                raise UnsupportedError(
                    f"{export.path} has a weight in {reader.name!r:.100}, which is no part of a plain draft",
                    remedy="export it without AWQ, LoRA correction or quantised activations",
                )
            shape = value.shape() if reader.type in ("Gather", "MatMul") else (math.prod(value.shape()),)
            tensors[name] = as_weight(export, value, name, shape)
        for result in document.find("Result"):
            if is_constant(value := result.inputs[0]):
                tensors["d2t"] = as_weight(export, value, "d2t", value.shape())
    # If the checkpoint has no embedding of its own, the exporter writes a random one, which looks like a trained one.
    # So, as in OpenVINO GenAI, the draft's embedding is dropped whenever the target's has the same width. That is so
    # when `fc`, which reads three of the target's hidden states, has three times as many columns as rows.
    fc = tensors.get("fc.weight")
    if fc is not None and fc.columns == 3 * fc.rows:
        tensors.pop(_EMBEDDING, None)
    return tensors


def borrowed_tensors(export: Export) -> dict[str, Weight]:
    """The tensors that a draft may borrow from an exported model: the embedding, and the LM head unless it is tied."""
    with export.parsed() as document:
        found = {_tensor_name(reader): reader for reader in document.find("Gather", "MatMul")}
        if missing := [name for name in (_EMBEDDING, _HEAD) if name not in found]:
            raise UnsupportedError(f"{export.path} has no {missing[0]} for a draft to borrow", remedy=REMEDY)
        table = found[_EMBEDDING].inputs[0]
        head = found[_HEAD].inputs[1]
        values = {f"model.{_EMBEDDING}": table}
        if _file_offset(head) != _file_offset(table):
            values[_HEAD] = head
        return {name: as_weight(export, value, name, value.shape()) for name, value in values.items()}


def _weights(document: Document) -> Iterator[tuple[Layer, Layer]]:
    """Yield each layer that reads a weight, with that weight's layer.

    Integer constants are skipped because they are shapes, and RoPE's because they follow from the model's settings.
    """
    for reader in document.layers:
        if not is_constant(reader) and "rotary_emb/" not in reader.name:
            for value in filter(is_constant, reader.inputs):
                if value.is_float and math.prod(value.shape()) > 1:
                    yield reader, value


def _tensor_name(reader: Layer) -> str | None:
    traced = _TRACED.fullmatch(reader.name)
    if not traced or (reader.type == "MatMul" and reader.data["transpose_b"] != "true"):
        return None
    role = _ROLES.get((traced["function"], reader.type))
    return role and f"{traced['module']}.{role}"


def _file_offset(value: Layer) -> str | None:
    return _file_offset(value.inputs[0]) if value.inputs else value.data.get("offset")
