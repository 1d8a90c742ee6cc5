"""Which device a model runs on."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from runtime_core.backend import Device, DeviceKind
from runtime_core.backend.discovery import Plugin, load_plugin, plugin_names
from runtime_core.errors import DeviceError, OptionError

log = logging.getLogger(__name__)

FAST_BACKEND_HINT = "for speed, install a backend from the runtime-core repository: pip install ./plugins/openvino"


@dataclass(frozen=True)
class Placement:
    plugin: Plugin
    device: Device

    def __str__(self) -> str:
        return f"{self.plugin.name}:{self.device.id}"


def choose_device(wanted: str) -> Placement:
    """`wanted` is "auto", a backend, or "backend:id". A named device is never replaced by another."""
    if not isinstance(wanted, str):
        raise OptionError(f"device is {wanted!r:.60}; use 'auto', a backend's name, or 'backend:id'")
    if wanted.lower() == "auto":
        return _choose_automatically()
    name, colon, device_id = wanted.lower().partition(":")
    if name not in plugin_names():
        raise DeviceError(f"there is no backend {name!r:.60}; install its plugin, or {_alternatives()}")
    plugin = load_plugin(name)
    if plugin.problem:
        raise DeviceError(f"the backend {name} is unavailable: {plugin.problem}; or {_alternatives()}")
    for placement in rank_devices([plugin]):
        if not colon or placement.device.id.lower() == device_id:
            return placement
    raise DeviceError(f"there is no device {wanted!r:.60}; {_alternatives()}")


def rank_devices(plugins: Iterable[Plugin]) -> list[Placement]:
    """Best first, and those that must be named last."""

    def rank(placement: Placement) -> tuple[int, ...]:
        device = placement.device
        free = device.free_bytes if device.kind is DeviceKind.DISCRETE else 0
        return not device.automatic, list(DeviceKind).index(device.kind), -device.priority, -free

    return sorted((Placement(plugin, device) for plugin in plugins for device in plugin.devices), key=rank)


def automatic_choice(plugins: Iterable[Plugin]) -> Placement | None:
    return next((placement for placement in rank_devices(plugins) if placement.device.automatic), None)


def _choose_automatically() -> Placement:
    plugins = [load_plugin(name) for name in plugin_names()]
    chosen = automatic_choice(plugins)
    if chosen is None:
        raise DeviceError("no backend has a device to offer; `runtime-core devices` gives the reasons")
    problems = [f"{plugin.name} is unavailable ({plugin.problem})" for plugin in plugins if plugin.problem]
    if chosen.device.priority < 0:
        log.warning("running on %s, which is slow; %s", chosen, "; ".join(problems) or FAST_BACKEND_HINT)
    else:
        log.info("%s", "; ".join([f"auto chose {chosen}", *problems]))
    return chosen


def _alternatives() -> str:
    return f"choose from: {', '.join(['auto', *map(str, rank_devices(map(load_plugin, plugin_names())))])}"
