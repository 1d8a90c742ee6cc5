"""The OpenVINO backend of runtime-core."""

from pathlib import Path

from runtime_core.backend import Device, DeviceOptions, ModelInfo, hookimpl
from runtime_core.errors import Unavailable

API_VERSION = 1


@hookimpl
def list_devices() -> list[Device]:
    try:
        from runtime_core_openvino.hardware import find_devices
    except ImportError as error:
        raise Unavailable(
            f"OpenVINO cannot be imported ({error})", remedy="install this plugin again with pip"
        ) from error
    return find_devices()


@hookimpl
def open_device(device: Device, options: DeviceOptions) -> object:
    from runtime_core_openvino.dynamic.device import DynamicDevice
    from runtime_core_openvino.hardware import Hardware
    from runtime_core_openvino.static.device import StaticDevice

    hardware = Hardware(device, options)
    return StaticDevice(hardware) if hardware.static else DynamicDevice(hardware)


@hookimpl
def read_model(path: Path) -> ModelInfo | None:
    from runtime_core_openvino.exported.reader import read_export

    return read_export(path)
