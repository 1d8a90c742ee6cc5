"""Reads and checks an export's description, without OpenVINO and without touching its weights."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from runtime_core.backend import ModelInfo
from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.graph import Node, Weight, ops
from runtime_core_openvino.exported.files import REMEDY, Document, Export
from runtime_core_openvino.exported.tensors import borrowed_tensors, draft_tensors

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}
_OUTPUT_NORM = ".post_feedforward_layernorm"  # with GELU, the mark of Gemma 3
_FIRST_NORM = re.compile(r"\.layers\.(\d+)\.input_layernorm/")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ExportedModel(ops.Opaque):
    """A whole exported model as one node. `description` is its .xml file, and `content` its .bin file."""

    description: Weight
    content: Weight
    overflows_float16: bool


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ExportedState(Node):
    """The hidden states with which the tokens enter one decoder layer of an export. Draft heads read them."""

    model: ExportedModel
    reader: str  # the name of the export's operation whose first input is these states
    columns: int

    @cached_property
    def width(self) -> int:
        return self.columns

    @cached_property
    def selected(self) -> bool:
        return False


def read_export(folder: Path) -> ModelInfo | None:
    """Describe the exported model or draft head in a folder, or return None if the folder holds no export."""
    path = folder / "openvino_model.xml"
    if not path.exists():
        return None
    export = Export(path)
    with export.parsed() as document:
        info = _describe_weights(export, document)
        if any(document.stated(f"{kind}_mode") in ("1", "True", "true") for kind in ("eagle3", "dflash")):
            return replace(info, settings=_draft_settings(document), read_tensors=partial(draft_tensors, export))
        model = _whole_model(export, document)
        states = _hidden_states(model, document)
    return replace(info, logits=model, states=states, read_tensors=partial(borrowed_tensors, export))


def _describe_weights(export: Export, document: Document) -> ModelInfo:
    constants = [layer.data for layer in document.find("Const")]
    nbytes = export.content.nbytes
    if (end := max((int(each["offset"]) + int(each["size"]) for each in constants), default=0)) > nbytes:
        cause = f"it has {nbytes:,} bytes of {end:,}, so it is cut off or a Git LFS pointer"
        raise ModelError(
            f"{export.path.with_suffix('.bin')} is damaged: {cause}", remedy="download or export the model again"
        )
    matrices = [each for each in constants if sum(size > 1 for size in _known_sizes(each["shape"])) > 1]
    return ModelInfo(
        format="openvino",
        logits=None,
        parameters=sum(math.prod(_known_sizes(each["shape"])) for each in matrices),
        tensor_types=Counter(each["element_type"].upper() for each in matrices),
    )


def _draft_settings(document: Document) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if token := document.stated("dflash/mask_token_id"):
        settings["mask_token_id"] = int(token)
    lists = {"target_layer_ids": "dflash/target_layer_ids", "eagle_aux_hidden_state_layer_ids": "hidden_layers_list"}
    for name, key in lists.items():
        if text := document.stated(key):
            settings[name] = [int(number) for number in re.findall(r"[^\s,\[\]]+", text)]
    return settings


def _whole_model(export: Export, document: Document) -> ExportedModel:
    path = export.path
    caches = document.find("ReadValue")
    if not caches or not document.find("ScaledDotProductAttention"):
        raise UnsupportedError(f"{path} is not a stateful model with scaled dot-product attention", remedy=REMEDY)
    if others := {layer.name for layer in document.find("Parameter")} - _INPUTS:
        raise UnsupportedError(
            f"{path} has the input {min(others)!r:.60}, which is not supported", remedy="use a text model"
        )
    (result,) = document.find("Result")
    return ExportedModel(
        name=str(path),
        backend="openvino",
        vocab_size=result.shape("input")[-1],
        kv_width=sum(math.prod(_known_sizes(each.data["variable_shape"])) for each in caches) // 2,
        description=export.description,
        content=export.content,
        overflows_float16=bool(document.find("Gelu")) and any(_OUTPUT_NORM in layer.name for layer in document.layers),
    )


def _hidden_states(model: ExportedModel, document: Document) -> list[ExportedState]:
    """Find each decoder layer's input through its first norm. Returns [] unless every layer's is found.

    The metadata in `rt_info` names these states only for some families, and never for the first layer.
    """
    norms = [
        (int(found[1]), layer) for layer in document.find("Power", "MVN") if (found := _FIRST_NORM.search(layer.name))
    ]
    norms.sort(key=lambda norm: norm[0])
    if [index for index, _ in norms] != list(range(len(document.find("ScaledDotProductAttention")))):
        return []
    return [
        ExportedState(name=f"state.{index}", model=model, reader=layer.name, columns=layer.shape("input")[-1])
        for index, layer in norms
    ]


def _known_sizes(shape: str) -> list[int]:
    return [int(size) for size in shape.split(",") if size.strip().isdigit()]
