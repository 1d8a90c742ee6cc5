"""The native CPU backend of runtime-core."""

from dataclasses import replace

from runtime_core.backend import Device, DeviceOptions, hookimpl, host_device
from runtime_core_cpu.device import CpuDevice
from runtime_core_cpu.library import instruction_sets
from runtime_core_cpu.packing import bytes_still_to_pack

API_VERSION = 1


@hookimpl
def list_devices() -> list[Device]:
    """List the CPU. If only the `plain` kernels run on it, its priority is below that of OpenVINO's CPU device."""
    best = next(iter(instruction_sets()))
    device = host_device(priority=5 if best == "plain" else 20)
    free_bytes = max(0, device.free_bytes - bytes_still_to_pack())
    return [replace(device, name=f"{device.name} ({best})", free_bytes=free_bytes)]


@hookimpl
def open_device(options: DeviceOptions) -> CpuDevice:
    return CpuDevice(options)
