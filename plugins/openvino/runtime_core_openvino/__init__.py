"""The OpenVINO backend of runtime-core."""

from runtime_core.backend import Device, DeviceOptions, hookimpl, host_device
from runtime_core.errors import Unavailable

API_VERSION = 1


@hookimpl
def list_devices() -> list[Device]:
    try:
        import runtime_core_openvino.vendor  # noqa: F401
    except ImportError as error:
        raise Unavailable(f"OpenVINO cannot be imported ({error}); install this plugin again with pip") from error
    return [host_device(priority=10)]


@hookimpl
def open_device(options: DeviceOptions) -> object:
    from runtime_core_openvino.device import OpenVINODevice

    return OpenVINODevice(options)
