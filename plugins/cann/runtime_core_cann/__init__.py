"""The CANN (Huawei Ascend) backend of runtime-core."""

from runtime_core.backend import Device, DeviceOptions, hookimpl
from runtime_core_cann.device import CannDevice
from runtime_core_cann.hardware import find_devices

API_VERSION = 1
RAY_RESOURCE = "NPU"  # a Ray Serve replica reserves one


@hookimpl
def list_devices() -> list[Device]:
    return find_devices()


@hookimpl
def open_device(device: Device, options: DeviceOptions) -> CannDevice:
    return CannDevice(int(device.id), options)
