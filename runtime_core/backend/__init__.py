"""The plugin API: the hooks, their records, and the mechanisms that plugins compose."""

from runtime_core.backend.cache import GraphCache
from runtime_core.backend.device import Device, DeviceKind, DeviceOptions
from runtime_core.backend.hooks import API_VERSION, hookimpl
from runtime_core.backend.host import HostPool, available_memory, host_device, map_memory
from runtime_core.backend.host_ops import argmax, rope_angles
from runtime_core.backend.pool import Buffer, MemoryPool
from runtime_core.backend.program import REUSE, Executable, Limits, Program, Reuse, State, Verdict, rebind_if_changed

__all__ = [
    "API_VERSION",
    "REUSE",
    "Buffer",
    "Device",
    "DeviceKind",
    "DeviceOptions",
    "Executable",
    "GraphCache",
    "HostPool",
    "Limits",
    "MemoryPool",
    "Program",
    "Reuse",
    "State",
    "Verdict",
    "argmax",
    "available_memory",
    "hookimpl",
    "host_device",
    "map_memory",
    "rebind_if_changed",
    "rope_angles",
]
