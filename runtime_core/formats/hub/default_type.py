"""Chooses among a repository's GGUF files when the user names none."""

import re
from collections.abc import Mapping

from runtime_core.backend import DeviceKind, host_device
from runtime_core.backend.discovery import load_plugins
from runtime_core.errors import ModelError, format_bytes
from runtime_core.formats.gguf_parts import gguf_models, has_all_parts, tag_of, type_in_name
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.stored_model import tell_once

_PREFERRED = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")
_DRAFT = re.compile(r"(^|/)(eagle3|dflash|dspark)-", re.IGNORECASE)
_SHARE_FOR_WEIGHTS = 2 / 3  # of all memory, which unlike the free memory gives the same choice every time


def choose_type(name: HubId, sizes: Mapping[str, int], *, downloaded: bool) -> str | None:
    """Return the name of the best model among these files and tell the user, or None if no model is whole."""
    models = {model: parts for model, parts in gguf_models(sizes).items() if has_all_parts(parts)}
    nbytes = {model: sum(sizes[part] for part in parts) for model, parts in models.items()}
    nbytes = {model: size for model, size in nbytes.items() if not _DRAFT.search(model)} or nbytes
    if not nbytes:
        return None
    ranked = sorted(nbytes, key=lambda model: (_rank(model), -nbytes[model]))
    memory = host_device(priority=0).total_bytes
    if len(ranked) > 1 and nbytes[ranked[0]] > _SHARE_FOR_WEIGHTS * memory:
        memory += _largest_gpu_bytes()
    fitting = [model for model in ranked if nbytes[model] <= _SHARE_FOR_WEIGHTS * memory]
    chosen = fitting[0] if fitting else min(nbytes, key=nbytes.__getitem__)
    if len(alike := [model for model in ranked if type_in_name(model) == type_in_name(chosen)]) > 1:
        choices = ", ".join(str(name._replace(tag=model)) for model in alike)
        raise ModelError(f"{name} has several models of the type {type_in_name(chosen)}", remedy=f"name one: {choices}")
    if downloaded:
        reason = "which is already downloaded"
    elif len(ranked) == 1:
        reason = "its only model"
    else:
        reason = f"which suits {format_bytes(memory)} of memory" if fitting else "the smallest, though it may not fit"
        reason += f"; the others are {', '.join(tag_of(model, sizes) for model in nbytes if model != chosen)}"
    tell_once(f"using {name._replace(tag=tag_of(chosen, sizes))} ({format_bytes(nbytes[chosen])}), {reason}")
    return chosen


def _rank(model: str) -> int:
    kind = type_in_name(model).upper().removesuffix("_MOE")
    return _PREFERRED.index(kind) if kind in _PREFERRED else len(_PREFERRED)


def _largest_gpu_bytes() -> int:
    devices = [device for plugin in load_plugins() for device in plugin.devices]
    return max((device.total_bytes for device in devices if device.kind is DeviceKind.DISCRETE), default=0)
