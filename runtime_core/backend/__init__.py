"""The plugin API: the hooks, their records, and the mechanisms that plugins compose."""

from runtime_core.backend.caches.capture import CapturePolicy, Shape
from runtime_core.backend.caches.disk_cache import DiskCache, source_digest
from runtime_core.backend.caches.graph_cache import GraphCache
from runtime_core.backend.device import Device, DeviceKind, DeviceOptions
from runtime_core.backend.hooks import API_VERSION, hookimpl
from runtime_core.backend.host import available_memory, host_device, trim_heap
from runtime_core.backend.host_ops import argmax, rope_angles
from runtime_core.backend.kv_layout import KVLayout
from runtime_core.backend.memory.allocator import Allocator, Buffer, VirtualAllocator
from runtime_core.backend.memory.host_allocator import host_allocator, host_view, map_memory
from runtime_core.backend.memory.pool import MemoryPool
from runtime_core.backend.memory.strategy import round_up
from runtime_core.backend.model_info import ModelInfo
from runtime_core.backend.planning.fusion import Product, Projection, fuse, values_used
from runtime_core.backend.planning.scratch import plan_scratch
from runtime_core.backend.program import (
    REUSE,
    Executable,
    Limits,
    Program,
    Reuse,
    State,
    Verdict,
    rebind_if_changed,
    rebuild_if_moved,
    what_grew,
)
from runtime_core.backend.progress import note_loaded
from runtime_core.options.defaults import Default

__all__ = [
    "API_VERSION",
    "REUSE",
    "Allocator",
    "Buffer",
    "CapturePolicy",
    "Default",
    "Device",
    "DeviceKind",
    "DeviceOptions",
    "DiskCache",
    "Executable",
    "GraphCache",
    "KVLayout",
    "Limits",
    "MemoryPool",
    "ModelInfo",
    "Product",
    "Program",
    "Projection",
    "Reuse",
    "Shape",
    "State",
    "Verdict",
    "VirtualAllocator",
    "argmax",
    "available_memory",
    "fuse",
    "hookimpl",
    "host_allocator",
    "host_device",
    "host_view",
    "map_memory",
    "note_loaded",
    "plan_scratch",
    "rebind_if_changed",
    "rebuild_if_moved",
    "rope_angles",
    "round_up",
    "source_digest",
    "trim_heap",
    "values_used",
    "what_grew",
]
