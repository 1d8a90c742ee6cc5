"""Turns a failed call into an `Error`."""

from runtime_core.errors import DeviceError, OutOfMemory
from runtime_core_cann.ascendcl.prototypes import Constant


class AlreadyInitialised(DeviceError):
    """Another model or library has already called aclInit. This is harmless."""


class NotSupported(DeviceError):
    """This chip, driver or toolkit lacks the feature."""


class OutOfStreams(DeviceError):
    """The device has no stream left. It has a fixed number of them, and each captured graph holds some."""


_MEMORY = OutOfMemory, "free memory on the device, or use a smaller model or context"
_SUPPORT = NotSupported, "upgrade CANN and the Ascend driver"
_OTHER = DeviceError, "see CANN's logs in ~/ascend/log, and run `runtime-core check --device cann`"
_KINDS: dict[int, tuple[type[DeviceError], str]] = {
    Constant.ACL_ERROR_REPEAT_INITIALIZE: (AlreadyInitialised, "ignore it"),
    Constant.ACL_ERROR_BAD_ALLOC: _MEMORY,
    Constant.ACL_ERROR_RT_MEMORY_ALLOCATION: _MEMORY,
    Constant.ACL_ERROR_RT_DEVICE_OOM: _MEMORY,
    Constant.ACL_ERROR_API_NOT_SUPPORT: _SUPPORT,
    Constant.ACL_ERROR_RT_FEATURE_NOT_SUPPORT: _SUPPORT,
    Constant.ACL_ERROR_RT_NO_STREAM_RESOURCE: (OutOfStreams, "close other programs that use the device"),
}


def failure(call: str, code: int | None, message: str | None) -> DeviceError:
    """Build the error for a failed call. `code` is None for a function that fails by returning NULL."""
    kind, remedy = _KINDS.get(code or 0, _OTHER)
    outcome = "returned NULL" if code is None else f"failed with code {code}"
    return kind(f"{call} {outcome} ({message or 'the driver gave no message':.600})", remedy=remedy)
