"""Reads one of several models' headers: which of the shared options it takes, and whether it fits in memory."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import runtime_core

_JUDGED_OPTIONS = ("ctx_size", "quantize", "cpu_moe", "kv_type")
_FOR_GENERATING = ("draft", "draft_device", "draft_strategy", "mmproj", "chat_template")


def options_for(source: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """An embedder or a reranker takes none of the options for generating, and at most its own context."""
    if not any(map(options.get, ("ctx_size", *_FOR_GENERATING))):
        return dict(options)
    report = runtime_core.inspect(source)
    if "task" not in report or report["problem"]:
        return dict(options)
    own = {name: value for name, value in options.items() if name not in _FOR_GENERATING}
    return own | {"ctx_size": options.get("ctx_size") and min(options["ctx_size"], report["context"])}


def fits_now(source: str | os.PathLike[str], options: Mapping[str, Any]) -> bool:
    """Judge from its headers whether the model fits beside the loaded ones. Raises if it could never be loaded."""
    report = _inspect(source, options_for(source, options))
    if report["problem"]:
        raise runtime_core.UnsupportedError(report["problem"])
    return report["fits"] is not False or options.get("n_gpu_layers") is not None  # a split that only loading judges


def _inspect(source: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    judged = {name: options[name] for name in _JUDGED_OPTIONS if name in options}
    device = options.get("device", "auto")
    if device == "auto":  # which would let the model spill onto the CPU while an idle one holds the GPU
        with contextlib.suppress(runtime_core.DeviceError):  # the best device cannot run all of it
            return runtime_core.inspect(source, device=runtime_core.devices()["auto"], **judged)
    return runtime_core.inspect(source, device=device, **judged)
