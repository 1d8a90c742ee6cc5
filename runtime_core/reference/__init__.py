"""The NumPy backend. It defines each operation, and is found by entry point like any other plugin."""

from runtime_core.backend import Device, DeviceOptions, hookimpl, host_device
from runtime_core.reference.device import NumpyDevice

API_VERSION = 1


@hookimpl
def list_devices() -> list[Device]:
    return [host_device(priority=-1)]


@hookimpl
def open_device(options: DeviceOptions) -> NumpyDevice:
    return NumpyDevice(options.threads)
