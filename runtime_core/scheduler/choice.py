"""Turns the user's `device` into the devices that each layer may run on, best first."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runtime_core.backend import Device, DeviceKind
from runtime_core.backend.discovery import Plugin, load_plugin, load_plugins, plugin_names
from runtime_core.errors import DeviceError, OptionError
from runtime_core.options import checks

log = logging.getLogger(__name__)

FAST_BACKEND_HINT = "for speed, install a backend from the runtime-core repository: pip install ./plugins/cpu"


@dataclass(frozen=True)
class Placement:
    """A device, with the plugin that offers it."""

    plugin: Plugin
    device: Device

    def __str__(self) -> str:
        return f"{self.plugin.name}:{self.device.id}"

    @property
    def is_cpu(self) -> bool:
        return self.device.kind is DeviceKind.CPU


Candidates = list[tuple[int, list[Placement]]]  # runs of layers: how many, and where they may go


def candidates_by_layer(wanted: str, layers: int, n_gpu_layers: int | None = None) -> Candidates:
    """Read `wanted`, which is "auto", a device, or a split such as "cuda:0=20,cpu". A named device has no fallback."""
    if not isinstance(wanted, str):
        raise OptionError(f"device is {wanted!r:.60}", remedy="use 'auto', a backend's name, or 'backend:id'")
    if "," in wanted or "=" in wanted:
        if n_gpu_layers is not None:
            raise OptionError("device is a split, and so is n_gpu_layers (-ngl)", remedy="give only one of them")
        return _split(wanted, layers)
    preferred = _automatic() if wanted.strip().lower() == "auto" else [choose_device(wanted)]
    if n_gpu_layers is None or not 0 <= checks.integer("n_gpu_layers", n_gpu_layers, least=-1) < layers:
        return [(layers, preferred)]
    cpus = _cpus(preferred) or _cpus(_automatic())
    if n_gpu_layers and str(cpus[0]) == str(preferred[0]):
        log.warning("n_gpu_layers is %d, but with no GPU in use every layer runs on %s", n_gpu_layers, cpus[0])
    return [(layers - n_gpu_layers, cpus), (n_gpu_layers, preferred)]


def with_cpus(wanted: str) -> list[Placement]:
    """The named device as it is now, followed by the CPU backends, for a graph that may go wherever it can run."""
    named = choose_device(wanted)
    return [named, *(cpu for cpu in _cpus(_automatic()) if str(cpu) != str(named))]


def candidates_for_experts(cpu_moe: bool | int, candidates: Candidates, *, expert_layers: Sequence[int]) -> Candidates:
    """Read `cpu_moe`, which gives the experts of every layer, or of the first so many, to the fastest CPU backend."""
    layers = sum(count for count, _ in candidates)
    count = layers * cpu_moe if isinstance(cpu_moe, bool) else checks.integer("cpu_moe", cpu_moe, least=0)
    if not count:
        return []
    if not any(layer < count for layer in expert_layers):
        reason = "those layers are dense" if expert_layers else "the model has no experts"
        log.warning("cpu_moe changes nothing, since %s", reason)
        return []
    cpus = _cpus(automatic_choices(load_plugins()))
    if all(str(placements[0]) == str(cpus[0]) for run, placements in candidates if run):
        log.warning("cpu_moe changes nothing, since the whole model runs on %s", cpus[0])
    elif cpus[0].device.priority < 0:
        log.warning("the experts run on %s, which is slow; %s", cpus[0], FAST_BACKEND_HINT)
    return [(min(count, layers), cpus)]


def choose_device(wanted: str) -> Placement:
    """Find the one device that `wanted` means: "auto", a backend, or "backend:id"."""
    name, colon, device_id = wanted.strip().lower().partition(":")
    if name == "auto" and not colon:
        return _automatic()[0]
    installed = {known.lower(): known for known in plugin_names()}
    if name not in installed:
        raise DeviceError(f"there is no backend {name!r:.60}", remedy=f"install its plugin, or {_alternatives()}")
    plugin = load_plugin(installed[name])
    if plugin.problem:
        raise DeviceError(f"the backend {name} is unavailable: {plugin.problem}", remedy=f"or {_alternatives()}")
    for placement in rank_devices([plugin]):
        if not colon or placement.device.id.lower() == device_id:
            return placement
    raise DeviceError(f"there is no device {wanted!r:.60}", remedy=f"{_alternatives()}")


def rank_devices(plugins: Iterable[Plugin]) -> list[Placement]:
    """List the plugins' devices, best first. Those that are used only when named come last."""

    def rank(placement: Placement) -> tuple[int, ...]:
        device = placement.device
        free = device.free_bytes if device.kind is DeviceKind.DISCRETE else 0
        return not device.automatic, list(DeviceKind).index(device.kind), -free, -device.priority

    return sorted((Placement(plugin, device) for plugin in plugins for device in plugin.devices), key=rank)


def automatic_choices(plugins: Iterable[Plugin]) -> list[Placement]:
    return [placement for placement in rank_devices(plugins) if placement.device.automatic]


def _automatic() -> list[Placement]:
    plugins = load_plugins()
    ranked = automatic_choices(plugins)
    if not ranked:
        raise DeviceError("no backend has a device to offer", remedy="`runtime-core devices` gives the reasons")
    problems = [f"{plugin.name} is unavailable ({plugin.problem})" for plugin in plugins if plugin.problem]
    if ranked[0].device.priority < 0:
        log.warning("running on %s, which is slow; %s", ranked[0], "; ".join(problems) or FAST_BACKEND_HINT)
    else:
        log.info("%s", "; ".join([f"auto prefers {ranked[0]}", *problems]))
    return ranked


def _cpus(placements: list[Placement]) -> list[Placement]:
    return [placement for placement in placements if placement.is_cpu]


def _split(wanted: str, layers: int) -> Candidates:
    """Parse a split such as "cuda:0=20,cpu". Devices without a count share the remaining layers evenly."""
    entries = [entry.partition("=") for entry in wanted.split(",")]
    counts = [
        checks.integer(f"the layer count of {name!r:.60}", checks.from_text(count), least=0) if equals else None
        for name, equals, count in entries
    ]
    left = layers - sum(filter(None, counts))
    sharers = counts.count(None)
    if left < 0 or (left and not sharers):
        raise OptionError(
            f"device places {layers - left} layers, but the model has {layers}",
            remedy="change the counts, or leave one out to give that device the rest",
        )
    runs = []
    for (name, _, _), count in zip(entries, counts, strict=True):
        if count is None:
            count = -(-left // sharers)
            left -= count
            sharers -= 1
        runs.append((count, [choose_device(name)]))
    return runs


def _alternatives() -> str:
    return f"choose from: {', '.join(['auto', *map(str, rank_devices(load_plugins()))])}"
