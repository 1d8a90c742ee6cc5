"""Tells from headers how a model would serve as a draft: "model", "eagle3", "dflash" or "mtp"."""

import os
import re
from pathlib import Path

from runtime_core.formats.checkpoint import Checkpoint, damaged
from runtime_core.formats.files import map_file

_TAIL = 2**20
_MTP_TENSOR = re.compile(r"(^|\.)(mtp\.fc|eh_proj)\.weight$")


def strategy_of(checkpoint: Checkpoint) -> str:
    if checkpoint.format == "openvino" and (found := strategy_of_export(checkpoint.path)):
        return found
    return checkpoint.draft_head or ("mtp" if any(map(_MTP_TENSOR.search, checkpoint.tensors)) else "model")


def strategy_of_export(model: object) -> str | None:
    """For OpenVINO IR, by the rules of OpenVINO Model Server. None for anything else."""
    folder = Path(os.path.expanduser(model)) if isinstance(model, str | os.PathLike) and model else None
    if folder and folder.name in ("openvino_model.xml", "openvino_model.bin", "openvino_mtp_model.xml"):
        folder = folder.parent if os.path.lexists(folder) else None
    if folder and os.path.lexists(folder / "openvino_mtp_model.xml"):
        return "mtp"
    if not folder or not os.path.lexists(path := folder / "openvino_model.xml"):
        return None
    with map_file(path) as content:
        tail = content[-_TAIL:]
    if not tail.rstrip().endswith(b"</net>"):
        raise damaged(path, "it does not end as an OpenVINO model does")
    own = re.split(rb"</(?:layers|edges)>", tail)[-1]  # each layer may have an `rt_info` too
    for strategy in ("dflash", "eagle3"):
        if re.search(rb"<%b_mode\s+value\s*=\s*[\"'](1|[Tt]rue)[\"']" % strategy.encode(), own):
            return strategy
    return "model"
