"""Lists the installed plugins and their devices."""

from typing import Any

from runtime_core.backend import DeviceKind
from runtime_core.backend.discovery import load_plugins
from runtime_core.scheduler.choice import FAST_BACKEND_HINT, Placement, automatic_choices

_PREFERENCE = {
    DeviceKind.DISCRETE: "the discrete device with the most free memory",
    DeviceKind.INTEGRATED: "the best integrated device, with no discrete one here",
    DeviceKind.CPU: "the fastest CPU backend, with no GPU here",
}


def devices() -> dict[str, Any]:
    """Every plugin and device, the automatic choice, and why the others are out. Ready for JSON."""
    plugins = load_plugins()
    chosen = next(iter(automatic_choices(plugins)), None)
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


def _describe(placement: Placement, chosen: Placement | None) -> dict[str, Any]:
    device = placement.device
    if placement == chosen:
        status = f"chosen by auto: {_PREFERENCE[device.kind]}"
    elif not device.automatic or chosen is None:
        status = "used only when named"
    elif device.kind is not chosen.device.kind:
        status = f"auto prefers the {chosen.device.kind.value} device {chosen}"
    elif device.kind is DeviceKind.DISCRETE and device.free_bytes < chosen.device.free_bytes:
        status = f"less free memory than {chosen}"
    else:
        status = f"{'slower' if device.priority < chosen.device.priority else 'no faster'} than {chosen}"
    return {
        "device": str(placement),
        "name": device.name,
        "kind": device.kind.value,
        "total_bytes": device.total_bytes,
        "free_bytes": device.free_bytes,
        "status": status,
    }
