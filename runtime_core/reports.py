"""What can be said without loading a model: the machine's devices, and a model's headers."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from runtime_core.backend.discovery import load_plugin, plugin_names
from runtime_core.errors import UnsupportedError
from runtime_core.formats import ModelSource, open_checkpoint
from runtime_core.models import DecoderConfig, build_decoder
from runtime_core.scheduler.placement import FAST_BACKEND_HINT, Placement, automatic_choice


def devices() -> dict[str, Any]:
    """Every plugin and device, the automatic choice, and why the others are out. Ready for JSON."""
    plugins = [load_plugin(name) for name in plugin_names()]
    chosen = automatic_choice(plugins)
    return {
        "auto": str(chosen) if chosen else None,
        "advice": FAST_BACKEND_HINT if chosen is None or chosen.device.priority < 0 else None,
        "plugins": [
            {
                "name": plugin.name,
                "distribution": plugin.distribution,
                "problem": plugin.problem,
                "devices": [_describe(Placement(plugin, device), chosen) for device in plugin.devices],
            }
            for plugin in plugins
        ],
    }


def inspect(model: ModelSource) -> dict[str, Any]:
    """A model's architecture, types and memory needs, from its headers alone. Ready for JSON."""
    checkpoint = open_checkpoint(model, headers_only=True)
    weights = checkpoint.tensors.values()
    report: dict[str, Any] = {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "architecture": checkpoint.architecture,
        "parameters": sum(weight.rows * weight.columns for weight in weights),
        "tensor_types": dict(Counter(weight.type.name for weight in weights).most_common()),
        "weight_bytes": sum(weight.nbytes for weight in weights),
    }
    try:
        config = DecoderConfig.read(checkpoint)
        build_decoder(config, checkpoint)
    except UnsupportedError as error:
        return report | {"supported": False, "problem": str(error), "draft_strategy": None}
    kv_bytes_per_token = config.layers * 2 * config.kv_heads * config.head_size * 2  # keys and values, in 16 bits
    return report | {
        **asdict(config),
        "kv_bytes_per_token": kv_bytes_per_token,
        "full_context_bytes": report["weight_bytes"] + kv_bytes_per_token * config.context,
        "supported": True,
        "problem": None,
        "draft_strategy": "model",
    }


def _describe(placement: Placement, chosen: Placement | None) -> dict[str, Any]:
    device = placement.device
    if placement == chosen:
        status = "chosen by auto"
    elif not device.automatic or chosen is None:
        status = "used only when named"
    elif device.kind is not chosen.device.kind:
        status = f"auto prefers the {chosen.device.kind.value} device {chosen}"
    elif device.priority < chosen.device.priority:
        status = f"slower than {chosen}"
    else:
        status = f"no more free memory than {chosen}"
    return {
        "device": str(placement),
        "name": device.name,
        "kind": device.kind.value,
        "total_bytes": device.total_bytes,
        "free_bytes": device.free_bytes,
        "status": status,
    }
