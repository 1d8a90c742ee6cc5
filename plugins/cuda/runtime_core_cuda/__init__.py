"""The CUDA backend of runtime-core."""

from runtime_core.backend import Device, DeviceOptions, hookimpl

API_VERSION = 1
RAY_RESOURCE = "GPU"  # a Ray Serve replica reserves one


@hookimpl
def list_devices() -> list[Device]:
    from runtime_core_cuda.vendor.requirements import check_packages

    check_packages()
    from runtime_core_cuda.vendor.discovery import find_devices

    return find_devices()


@hookimpl
def open_device(device: Device, options: DeviceOptions) -> object:
    from runtime_core_cuda.device import CudaDevice

    return CudaDevice(int(device.id), options)
