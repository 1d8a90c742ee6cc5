"""Finds the installed plugins. One that is broken is kept, with the reason, and harms no other."""

import contextlib
import sys
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

import pluggy

from runtime_core.backend.device import Device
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
    entries = list(entry_points(group=ENTRY_POINT_GROUP, name=name))
    distribution = " and ".join(f"{entry.dist.name} {entry.dist.version}" for entry in entries if entry.dist)
    try:
        if len(entries) > 1:
            raise Unavailable(f"{distribution} both claim this name; uninstall one")
        with contextlib.redirect_stdout(sys.stderr):  # standard output is the answer's, or the JSON document's
            hooks = bind_hooks(PluginHooks, _import(entries[0]))
            devices = list(hooks.list_devices())
        if not devices:
            raise Unavailable("it found no device")
    except (Exception, SystemExit) as error:
        problem = error if isinstance(error, Error) else Error(f"{type(error).__name__}: {error}; reinstall the plugin")
        return Plugin(name=name, distribution=distribution, problem=str(problem))
    return Plugin(name=name, distribution=distribution, hooks=hooks, devices=devices)


def _import(entry: EntryPoint) -> object:
    module = entry.load()
    version = getattr(module, "API_VERSION", None)
    if version not in range(OLDEST_API_VERSION, API_VERSION + 1):
        raise Unavailable(
            f"it is written for plugin API {version}, and this runtime-core takes {OLDEST_API_VERSION} to "
            f"{API_VERSION}; upgrade the older of the two"
        )
    return module
