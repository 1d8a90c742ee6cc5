"""Describes the device, its driver and the installed packages."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata

from runtime_core.backend import DeviceOptions
from runtime_core.options import checks
from runtime_core.scheduler import choose_device
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.tracing.timeline import Timeline

_PACKAGES = re.compile(
    r"runtime.core.*|numpy|cupy.*|cuda.bindings|nvidia.(cuda.nvrtc|cublas).*|torch(.npu)?|transformers"
)
_DRIVER_TOOLS = {
    "cuda": ["nvidia-smi", "--query-gpu=index,name,driver_version,compute_cap,power.limit,memory.used", "--format=csv"],
    "cann": ["npu-smi", "info"],
}


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: str  # such as cuda:0
    name: str
    free_bytes: int
    bandwidth: float | None  # the peak, in bytes a second
    options: frozenset[str]  # the backend options that the device offers
    driver: str
    versions: dict[str, str]


class Probe:
    def __init__(self, device: str, backend_options: dict[str, object]) -> None:
        self._placement = choose_device(device)
        self._given = backend_options

    def describe(self) -> Machine:
        backend, device = self._placement.plugin.name, self._placement.device
        options = DeviceOptions(threads=1, given=self._given)
        OpenedDevice(self._placement, options, Timeline()).close()
        checks.known("backend option", self._given, sorted(options.offered))
        return Machine(
            device=str(self._placement),
            name=device.name,
            free_bytes=device.free_bytes,
            bandwidth=_cuda_bandwidth(int(device.id)) if backend == "cuda" else None,
            options=frozenset(options.offered),
            driver=_driver(backend),
            versions=_versions(),
        )


def _cuda_bandwidth(index: int) -> float:
    """The theoretical peak, at two transfers for each clock."""
    from runtime_core_cuda.vendor.discovery import attribute

    return 2 * 1000 * attribute(index, "MEMORY_CLOCK_RATE") * attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 8


def _driver(backend: str) -> str:
    if not (command := _DRIVER_TOOLS.get(backend)):
        return ""
    toolkit = os.environ.get("ASCEND_HOME_PATH") if backend == "cann" else None
    heading = f"Toolkit: {os.path.realpath(toolkit)}\n" if toolkit else ""  # its folder is named after its version
    if not shutil.which(command[0]):
        return f"{heading}{command[0]} is not installed, so the driver's version is unknown"
    return heading + subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def _versions() -> dict[str, str]:
    names = sorted({name for each in metadata.distributions() if _PACKAGES.fullmatch(name := each.name or "")})
    return {"Python": platform.python_version(), **{name: metadata.version(name) for name in names}}
