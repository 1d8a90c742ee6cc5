"""Finds the installed plugins. A broken plugin is listed with the reason, and does not affect the others."""

import contextlib
import sys
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

import pluggy

from runtime_core.backend.device import Device
from runtime_core.backend.faults import describe_fault
from runtime_core.backend.hooks import API_VERSION, ENTRY_POINT_GROUP, OLDEST_API_VERSION, PluginHooks, bind_hooks
from runtime_core.errors import Error, Unavailable


@dataclass(frozen=True, kw_only=True)
class Plugin:
    name: str
    distribution: str
    hooks: pluggy.HookRelay | None = None
    devices: list[Device] = field(default_factory=list)
    problem: str | None = None  # why it has no devices


def plugin_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_plugin(name: str) -> Plugin:
    """Import one of `plugin_names()` and list its devices."""
    return _load_claimants(name, list(entry_points(group=ENTRY_POINT_GROUP, name=name)))[0]


def load_plugins() -> list[Plugin]:
    """Import every installed plugin. One whose name belongs to another plugin is listed with that problem."""
    found = entry_points(group=ENTRY_POINT_GROUP)  # once, since it reads every installed package's metadata
    return [plugin for name in sorted(found.names) for plugin in _load_claimants(name, list(found.select(name=name)))]


def _load_claimants(name: str, entries: list[EntryPoint]) -> list[Plugin]:
    """Load the plugin of this name. If several distributions claim it, only runtime-core-NAME is loaded."""
    own_names = ("runtime-core", f"runtime-core-{name}".replace("_", "-"))
    owners = [entry for entry in entries if entry.dist and entry.dist.name.replace("_", "-") in own_names] or entries
    problem = f"{' and '.join(map(_distribution, entries))} both claim this name; uninstall one"
    owner = owners[0] if len(owners) == 1 else None
    refused = [Plugin(name=name, distribution=_distribution(e), problem=problem) for e in entries if e is not owner]
    return [_load(owner), *refused] if owner else refused


def _load(entry: EntryPoint) -> Plugin:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output belongs to the user's program
            hooks = bind_hooks(PluginHooks, _import(entry))
            devices = list(hooks.list_devices() or [])
        if not devices:
            raise Unavailable("it found no device")
        for device in devices:
            if not isinstance(device, Device):
                raise TypeError(f"list_devices gave {device!r:.60}, which is not a Device")
    except (Exception, SystemExit) as error:
        problem = error if isinstance(error, Error) else Error(describe_fault(error), remedy="reinstall the plugin")
        return Plugin(name=entry.name, distribution=_distribution(entry), problem=str(problem))
    return Plugin(name=entry.name, distribution=_distribution(entry), hooks=hooks, devices=devices)


def _distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value


def _import(entry: EntryPoint) -> object:
    module = entry.load()
    version = getattr(module, "API_VERSION", None)
    if version is None:
        raise Unavailable(
            f"its module {entry.value} does not set API_VERSION", remedy=f"add the line API_VERSION = {API_VERSION}"
        )
    if version not in range(OLDEST_API_VERSION, API_VERSION + 1):
        raise Unavailable(
            f"it is written for plugin API {version!r:.60}, and this runtime-core takes {OLDEST_API_VERSION} to "
            f"{API_VERSION}",
            remedy="upgrade the older of the two",
        )
    return module
