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
    return options_by_report(runtime_core.inspect(source), options)


def options_by_report(report: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The same, from what `inspect` has reported."""
    if "task" not in report or report["problem"]:
        return dict(options)
    own = {name: value for name, value in options.items() if name not in _FOR_GENERATING}
    return own | {"ctx_size": options.get("ctx_size") and min(options["ctx_size"], report["context"])}


def fits_now(source: str | os.PathLike[str], options: Mapping[str, Any]) -> bool:
    """Judge from its headers whether the model fits beside the loaded ones. Raises if it could never be loaded."""
    report = _inspect(source, options_for(source, options))
    if report["problem"]:
        raise runtime_core.UnsupportedError(report["problem"])
    if report["fits"] is not False:
        return True
    _refuse_if_beyond_all_memory(report)
    return options.get("n_gpu_layers") is not None  # a split that only loading judges


def _refuse_if_beyond_all_memory(report: Mapping[str, Any]) -> None:
    """Unloading other models would not help such a model. One with experts may still run from its file."""
    devices = [device for plugin in runtime_core.devices()["plugins"] for device in plugin["devices"]]
    host = max((device["total_bytes"] for device in devices if device["kind"] == "cpu"), default=0)
    total = host + sum(device["total_bytes"] for device in devices if device["kind"] != "cpu")
    least = report["full_context_bytes"] - report["kv_bytes_per_token"] * report["context"]  # low, if KV is windowed
    if least > total and "runs_from_disk" not in report:
        cause = f"its weights need at least {least:,} bytes, and all devices together have {total:,}"
        raise runtime_core.OutOfMemory(cause, remedy="use a smaller model, or a smaller quantisation")


def _inspect(source: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    judged = {name: options[name] for name in _JUDGED_OPTIONS if name in options}
    device = options.get("device", "auto")
    if device == "auto":  # which would let the model spill onto the CPU while an idle one holds the GPU
        with contextlib.suppress(runtime_core.DeviceError):  # the best device cannot run all of it
            return runtime_core.inspect(source, device=runtime_core.devices()["auto"], **judged)
    return runtime_core.inspect(source, device=device, **judged)
