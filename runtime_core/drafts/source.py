"""Decides which files the user's `draft` names, and with which strategy they draft."""

import logging
import os
from pathlib import Path

from runtime_core.drafts.detection import has_mtp_head, is_only_an_mtp_head, strategy_of, strategy_of_export
from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.formats import Checkpoint, ModelSource, PluginCheckpoint, open_checkpoint

log = logging.getLogger(__name__)

_OWN_HEAD = ("mtp", ".")  # the second is how OpenVINO Model Server spells it


def open_draft(source: ModelSource, strategy: str | None, target: Checkpoint) -> tuple[Checkpoint, str]:
    """Open the draft's files. Returns them with the strategy, which is detected unless the user gave one."""
    if source in _OWN_HEAD and strategy in (None, "mtp"):
        if has_mtp_head(target):
            return target, "mtp"
        if not _may_hold_another_model(source, target) or strategy_of_export(target.path) == "mtp":
            source, strategy = target.path, "mtp"
    if strategy in (None, "mtp") and strategy_of_export(source) == "mtp":
        raise UnsupportedError(
            f"{source} has an MTP head in OpenVINO IR, which is not supported",
            remedy="use the model's safetensors or GGUF file, or another kind of draft",
        )
    checkpoint = target if source is target.path else open_checkpoint(source)
    strategy = strategy or _detect(checkpoint, target)
    if strategy == "mtp" and not has_mtp_head(checkpoint):
        raise _no_head(checkpoint)
    if strategy == "mtp" and isinstance(target, PluginCheckpoint):
        raise UnsupportedError(
            f"{target.path} does not show an MTP head its final states", remedy="use its safetensors or GGUF file"
        )
    return checkpoint, strategy


def mention_unused_head(target: Checkpoint) -> None:
    if not isinstance(target, PluginCheckpoint) and has_mtp_head(target):
        log.warning("this model has an MTP head that is not in use; draft='mtp' (--draft mtp) may speed it up")


def _may_hold_another_model(path: ModelSource, target: Checkpoint) -> bool:
    """Whether a path that is spelled like the model's own head could be meant as a draft's file or folder."""
    if not os.path.isdir(path):
        return os.path.lexists(path)
    own_folder = target.path.parent if target.format == "gguf" else target.path
    has_a_model = any(name == "config.json" or name.endswith(".gguf") for name in os.listdir(path))
    return has_a_model and Path(path).resolve() != own_folder.resolve()


def _detect(draft: Checkpoint, target: Checkpoint) -> str:
    """A smaller model of the family has an MTP head too, but one for itself. It drafts as a whole model."""
    strategy = strategy_of(draft)
    if strategy != "mtp" or is_only_an_mtp_head(draft):
        return strategy
    sizes = ("hidden_size", "num_hidden_layers")
    return "mtp" if all(draft.settings.get(size, int) == target.settings.get(size, int) for size in sizes) else "model"


def _no_head(checkpoint: Checkpoint) -> ModelError:
    settings = checkpoint.settings
    declared = settings.get("mtp_num_hidden_layers", int) or settings.get("num_nextn_predict_layers", int)
    cause = f"{checkpoint.path} has no MTP head" + (", though its settings declare one" if declared else "")
    if beside := sorted(checkpoint.path.parent.glob("mtp-*.gguf")) if checkpoint.format == "gguf" else []:
        return ModelError(cause, remedy=f"give the head's own file, such as --draft {beside[0]}")
    remedy = "use a file that was converted with its head, give an mtp-*.gguf file as the draft, or try --draft ngram"
    return ModelError(cause, remedy=remedy)
