"""The hooks. A plugin is a module, named in the entry-point group below, that sets `API_VERSION`."""

# mypy: disable-error-code="empty-body"

from collections.abc import Hashable
from pathlib import Path

import pluggy

from runtime_core.backend.caches.graph_cache import GraphCache
from runtime_core.backend.device import Device, DeviceOptions
from runtime_core.backend.kv_layout import KVLayout
from runtime_core.backend.memory.allocator import Buffer
from runtime_core.backend.memory.pool import MemoryPool
from runtime_core.backend.model_info import ModelInfo
from runtime_core.backend.program import Executable, Limits, Program, Reuse, State
from runtime_core.graph import Graph, Node, Step

ENTRY_POINT_GROUP = "runtime_core.backends"
API_VERSION = 1
OLDEST_API_VERSION = 1

hookimpl = pluggy.HookimplMarker("runtime_core")
_hookspec = pluggy.HookspecMarker("runtime_core")(firstresult=True)


class PluginHooks:
    """Implemented by the plugin's module, which must be cheap to import."""

    @_hookspec
    def list_devices(self) -> list[Device]:
        """The usable devices. Raises `Unavailable` with the reason if there are none."""

    @_hookspec
    def open_device(self, device: Device, options: DeviceOptions) -> object:
        """An object that implements `DeviceHooks`."""

    @_hookspec
    def read_model(self, path: Path) -> ModelInfo | None:
        """Optional: the model in this folder, from its headers, if it is in a format that only this plugin reads."""


class DeviceHooks:
    """Implemented by an opened device. One thread makes all the calls."""

    @_hookspec
    def supports(self, node: Node) -> bool:
        """Whether the device can run this node, with its attributes and weight types. Refuse any unknown class."""

    @_hookspec
    def memory_needed(self, node: Node) -> int:
        """Optional: the bytes that the node's weights take once loaded. By default, their size in the file."""

    @_hookspec
    def kv_layout(self) -> KVLayout | None:
        """Optional: how its programs will store KV. Asked once. By default, 16-bit numbers in blocks of 64 tokens."""

    @_hookspec
    def memory_pool(self) -> MemoryPool:
        """The pool that KV buffers come from. Asked once."""

    @_hookspec
    def buffer_id(self, buffer: Buffer) -> int:
        """The identity of a buffer: never its address, and never used twice."""

    @_hookspec
    def graph_cache(self) -> GraphCache:
        """The cache that holds this device's executables. Asked once."""

    @_hookspec
    def load_graph(self, graph: Graph, limits: Limits) -> Program:
        """Prepare the weights. The program may lower the limits."""

    @_hookspec
    def graph_key(self, program: Program, step: Step) -> Hashable:
        """A key, not None, that is equal for all steps that one executable can run. It need not name the program."""

    @_hookspec
    def check_reuse(self, executable: Executable, step: Step, state: State) -> Reuse:
        """Whether the executable found under the key is safe to run as it is."""

    @_hookspec
    def compile_graph(self, program: Program, step: Step, state: State) -> Executable:
        """An executable for all steps with this step's key, bound to the KV buffers in `state`."""

    @_hookspec
    def close_device(self) -> None:
        """Optional: release streams, contexts and threads. Programs are closed and the pool is trimmed by then."""


class _Defaults:
    """The answers of the optional hooks, for a plugin that leaves them out."""

    @hookimpl(trylast=True, optionalhook=True)
    def read_model(self) -> None:
        pass

    @hookimpl(trylast=True, optionalhook=True)
    def memory_needed(self, node: Node) -> int:
        return sum(weight.nbytes for weight in node.weights)

    @hookimpl(trylast=True, optionalhook=True)
    def kv_layout(self) -> None:
        pass

    @hookimpl(trylast=True, optionalhook=True)
    def close_device(self) -> None:
        pass


def hook_names(specs: type) -> list[str]:
    return [name for name in vars(specs) if not name.startswith("_")]


def bind_hooks(specs: type, implementation: object) -> pluggy.HookRelay:
    """Give `implementation` a manager of its own, so that no other backend can answer its calls."""
    manager = pluggy.PluginManager("runtime_core")
    manager.add_hookspecs(specs)
    manager.register(_Defaults())
    manager.register(implementation)
    manager.check_pending()
    missing = [name for name in hook_names(specs) if not getattr(manager.hook, name).get_hookimpls()]
    if missing:
        raise pluggy.PluginValidationError(implementation, f"it lacks the hooks {', '.join(missing)}")
    return manager.hook
