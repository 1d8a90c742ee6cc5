"""The stream that all of an opened device's work is queued on."""

import contextlib
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from runtime_core.errors import DeviceError
from runtime_core_cann.ascendcl.binding import Binding
from runtime_core_cann.ascendcl.prototypes import Constant


class Stream:
    """An AscendCL stream with its device's context, which is made current for every call."""

    def __init__(self, binding: Binding, device: int) -> None:
        self.binding = binding
        self.device = device
        # The device is never reset, because for the life of the process aclnn gives its kernels memory that belongs to
        # the first context in which it ran.
        binding.call("aclrtSetDevice", device)
        self._context = binding.call("aclrtGetCurrentContext")
        self.handle: int = binding.call("aclrtCreateStream")

    def close(self) -> None:
        try:
            self.synchronize()
        finally:
            self.call("aclrtDestroyStream", self.handle)

    def activate(self) -> None:
        """Make this device's context current in the calling thread, which may drive several devices in turn."""
        self.binding.call("aclrtSetCurrentContext", self._context)

    def call(self, function: str, *inputs: Any) -> Any:
        self.activate()
        return self.binding.call(function, *inputs)

    def synchronize(self) -> None:
        self.call("aclrtSynchronizeStream", self.handle)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self._copy(address, array.ctypes.data, array, Constant.ACL_MEMCPY_HOST_TO_DEVICE)

    def download(self, address: int, array: NDArray[Any]) -> None:
        self._copy(array.ctypes.data, address, array, Constant.ACL_MEMCPY_DEVICE_TO_HOST)

    def zero(self, address: int, nbytes: int) -> None:
        self.call("aclrtMemsetAsync", address, nbytes, 0, nbytes, self.handle)

    def capture(self, launch: Callable[[], None]) -> int:
        """Record the work that `launch` queues as a graph, without running it, and return the graph's handle."""
        # In the global mode, a capture would bar the copies of models in other threads.
        self.call("aclmdlRICaptureBegin", self.handle, Constant.ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL)
        try:
            launch()
        except BaseException:
            with contextlib.suppress(DeviceError):  # the first failure is the one to report
                self.call("aclmdlRIDestroy", self._end_capture())
            raise
        return self._end_capture()

    def _end_capture(self) -> int:
        return int(self.call("aclmdlRICaptureEnd", self.handle))

    def _copy(self, target: int, source: int, array: NDArray[Any], kind: Constant) -> None:
        assert array.flags.c_contiguous
        self.synchronize()  # aclrtMemcpy does not wait for queued work
        self.binding.call("aclrtMemcpy", target, array.nbytes, source, array.nbytes, kind)
