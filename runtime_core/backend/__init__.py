"""The plugin API: the hooks, their records, and the mechanisms that plugins compose."""

from runtime_core.backend.caches.disk_cache import DiskCache, source_digest
from runtime_core.backend.caches.graph_cache import GraphCache
from runtime_core.backend.device import Device, DeviceKind, DeviceOptions
from runtime_core.backend.hooks import API_VERSION, hookimpl
from runtime_core.backend.host import available_memory, host_device, trim_heap
from runtime_core.backend.host_ops import argmax, rope_angles
from runtime_core.backend.memory.allocator import Allocator, Buffer, VirtualAllocator
from runtime_core.backend.memory.host_allocator import host_allocator, host_view, map_memory
from runtime_core.backend.memory.pool import MemoryPool
from runtime_core.backend.program import REUSE, Executable, Limits, Program, Reuse, State, Verdict, rebind_if_changed

__all__ = [
    "API_VERSION",
    "REUSE",
    "Allocator",
    "Buffer",
    "Device",
    "DeviceKind",
    "DeviceOptions",
    "DiskCache",
    "Executable",
    "GraphCache",
    "Limits",
    "MemoryPool",
    "Program",
    "Reuse",
    "State",
    "Verdict",
    "VirtualAllocator",
    "argmax",
    "available_memory",
    "hookimpl",
    "host_allocator",
    "host_device",
    "host_view",
    "map_memory",
    "rebind_if_changed",
    "rope_angles",
    "source_digest",
    "trim_heap",
]
