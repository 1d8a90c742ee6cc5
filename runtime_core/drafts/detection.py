"""Detects a model's draft strategy from its headers: "model", "eagle3", "dflash" or "mtp".

Only the OpenVINO plugin loads OpenVINO IR, but `inspect` must report a draft's strategy even where that plugin is not
installed. That is why this module, in the core, reads the tail of OpenVINO's XML itself.
"""

import os
import re
from pathlib import Path

from runtime_core.formats.checkpoint import Checkpoint, damaged
from runtime_core.formats.files import map_file

_XML_TAIL_BYTES = 2**20
_MTP_TENSOR = re.compile(r"(^|\.)(mtp\.fc|eh_proj)\.weight$")
_EXPORT_FILES = ("openvino_model.xml", "openvino_model.bin", "openvino_mtp_model.xml")


def strategy_of(checkpoint: Checkpoint) -> str:
    """Return the strategy with which this checkpoint would serve as a draft."""
    if checkpoint.format == "openvino" and (strategy := strategy_of_export(checkpoint.path)):
        return strategy
    if head := checkpoint.draft_head:
        return head
    return "mtp" if has_mtp_head(checkpoint) else "model"


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    return any(map(_MTP_TENSOR.search, checkpoint.tensors))


def is_only_an_mtp_head(checkpoint: Checkpoint) -> bool:
    """Whether this is a GGUF file with a head and without the model's layers, which llama.cpp names mtp-*.gguf."""
    lacks_layers = checkpoint.format == "gguf" and "blk.0.attn_norm.weight" not in checkpoint.tensors
    return lacks_layers and has_mtp_head(checkpoint)


def strategy_of_export(model: object) -> str | None:
    """Return an OpenVINO IR export's strategy, by OpenVINO Model Server's rules, or None if `model` is no export."""
    folder = _export_folder(model)
    if folder is None:
        return None
    if os.path.lexists(folder / "openvino_mtp_model.xml"):
        return "mtp"
    if not os.path.lexists(xml := folder / "openvino_model.xml"):
        return None
    rt_info = _model_rt_info(xml)
    for strategy in ("dflash", "eagle3"):
        if re.search(rb"<%b_mode\s+value\s*=\s*[\"'](1|[Tt]rue)[\"']" % strategy.encode(), rt_info):
            return strategy
    return "model"


def _export_folder(model: object) -> Path | None:
    """The folder in which to look for an export. The user may name the folder or one of the export's files."""
    if not (isinstance(model, str | os.PathLike) and model):
        return None
    path = Path(os.path.expanduser(model))
    if path.name in _EXPORT_FILES:
        return path.parent if os.path.lexists(path) else None
    return path


def _model_rt_info(xml: Path) -> bytes:
    """The XML after the layers and edges, which holds the model's own `rt_info`. Each layer may have one too."""
    with map_file(xml) as content:
        tail = content[-_XML_TAIL_BYTES:]
    if not tail.rstrip().endswith(b"</net>"):
        raise damaged(xml, "it does not end as an OpenVINO model does")
    return re.split(rb"</(?:layers|edges)>", tail)[-1]
