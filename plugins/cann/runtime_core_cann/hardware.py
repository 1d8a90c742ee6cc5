"""Lists the Ascend devices, or says what is missing."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

from runtime_core.backend import Device, DeviceKind
from runtime_core.errors import DeviceError, Unavailable
from runtime_core_cann.ascendcl.binding import Binding
from runtime_core_cann.ascendcl.prototypes import Constant
from runtime_core_cann.ascendcl.pyacl import choose_binding

log = logging.getLogger("runtime_core.cann")

# The 310 family and the first 910. Today's 910B has a digit after the B.
_OLDER_CHIPS = re.compile(r"Ascend(310.*|910(Pro|Premium)?[AB]?)")
_CHECK_DRIVER = "check that the Ascend driver is installed and that `npu-smi info` lists one"


def find_devices() -> list[Device]:
    # Asking a device for its memory changes the thread's context, which may be another library's.
    with ThreadPoolExecutor(1) as own_thread:
        return own_thread.submit(_find_devices).result()


def _find_devices() -> list[Device]:
    try:
        binding, remark = choose_binding()
        count = binding.call("aclrtGetDeviceCount")
    except Unavailable:
        raise
    except DeviceError as error:
        raise Unavailable(f"CANN reaches no device: {error.cause}", remedy=_CHECK_DRIVER) from error
    devices, problems = [], []
    for index in range(count):
        try:
            devices.append(_describe(binding, index, remark))
        except DeviceError as error:
            problems.append(Unavailable(f"device {index} is unusable: {error.cause}", remedy=error.remedy))
    if not devices:
        raise problems[0] if problems else Unavailable("CANN finds no device", remedy=_CHECK_DRIVER)
    for problem in problems:
        log.warning("CANN %s", problem)
    return devices


def _describe(binding: Binding, index: int, remark: str | None) -> Device:
    binding.call("aclrtSetDevice", index)
    try:
        chip = binding.text("aclrtGetSocName") or "Ascend"
        free, total = binding.call("aclrtGetMemInfo", Constant.ACL_HBM_MEM)
    finally:
        binding.call("aclrtResetDevice", index)  # it counts references, so a device that is in use stays up
    if _OLDER_CHIPS.fullmatch(chip):
        raise DeviceError(f"the {chip} lacks operators that the plugin needs", remedy="use an Atlas A2 (910B) or later")
    name = f"{chip}, through {binding.name}" + (f", since {remark}" if remark else "")
    return Device(id=str(index), name=name, kind=DeviceKind.DISCRETE, total_bytes=total, free_bytes=free)
