"""Finds an export's tensors by transformers' names. A constant may have lost its name, but its reader has not."""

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
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def draft_tensors(export: Export) -> dict[str, Weight]:
    tensors: dict[str, Weight] = {}
    with export.parsed() as document:
        for reader, value in _weights(document):
            name = _name(reader)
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
    # The exporter fills in a random table where the checkpoint borrows the target's, and nothing tells the two apart.
    # So, as in OpenVINO GenAI, it counts only where the target's has another width than the draft.
    if (
        _EMBEDDING in tensors
        and "fc.weight" in tensors
        and tensors["fc.weight"].columns == 3 * tensors["fc.weight"].rows
    ):
        del tensors[_EMBEDDING]
    return tensors


def borrowed_tensors(export: Export) -> dict[str, Weight]:
    """A whole model's embedding, and its head unless that is the same."""
    with export.parsed() as document:
        found = {_name(reader): reader for reader in document.find("Gather", "MatMul")}
        if missing := [name for name in (_EMBEDDING, _HEAD) if name not in found]:
            raise UnsupportedError(f"{export.path} has no {missing[0]} for a draft to borrow", remedy=REMEDY)
        table, head = found[_EMBEDDING].inputs[0], found[_HEAD].inputs[1]
        values = {f"model.{_EMBEDDING}": table} | ({} if _place(head) == _place(table) else {_HEAD: head})
        return {name: as_weight(export, value, name, value.shape()) for name, value in values.items()}


def _weights(document: Document) -> Iterator[tuple[Layer, Layer]]:
    """Each layer that has a weight, with that input. Whole numbers are shapes, and RoPE follows from the settings."""
    for reader in document.layers:
        if not is_constant(reader) and "rotary_emb/" not in reader.name:
            for value in filter(is_constant, reader.inputs):
                if value.is_float and math.prod(value.shape()) > 1:
                    yield reader, value


def _name(reader: Layer) -> str | None:
    traced = _TRACED.fullmatch(reader.name)
    if not traced or (reader.type == "MatMul" and reader.data["transpose_b"] != "true"):
        return None
    role = _ROLES.get((traced["function"], reader.type))
    return role and f"{traced['module']}.{role}"


def _place(value: Layer) -> str | None:
    return _place(value.inputs[0]) if value.inputs else value.data.get("offset")
