"""KV buffers as the tensors that paged attention takes: views of host memory, or a GPU's remote tensors."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_core.backend import Allocator, Buffer, host_allocator, host_view
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.vendor import ov, reports_memory

_ZEROED_AT_ONCE = 2**24


@dataclass(frozen=True)
class Layout:
    """The element type and the shape of one block of a KV cache."""

    element: Any
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.element.size)


class HostTensors:
    """Keeps KV in host memory, and gives OpenVINO tensors that share it."""

    def __init__(self) -> None:
        self.allocator = host_allocator()

    def tensor(self, buffer: Buffer, layout: Layout) -> Any:
        return ov.Tensor(host_view(buffer), [buffer.nbytes // layout.nbytes, *layout.shape], layout.element)


class RemoteTensors(Allocator):
    """Keeps KV in remote tensors, which is OpenVINO's name for tensors in a GPU's memory.

    A remote tensor cannot change its type or shape, and can only be bound whole. Each buffer's handle is therefore a
    pair of its own tensor and that tensor's `Layout`.
    """

    alignment = 1

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    @property
    def allocator(self) -> Allocator:
        return self

    def tensor(self, buffer: Buffer, layout: Layout) -> Any:
        return buffer.handle[0]

    def free_bytes(self) -> int:
        return self._hardware.free_gpu_bytes()

    def allocate(self, nbytes: int) -> Any:
        return self.allocate_as(nbytes, None)

    @reports_memory
    def allocate_as(self, nbytes: int, layout: Hashable) -> Any:
        layout = layout if isinstance(layout, Layout) else Layout(ov.Type.u8, ())
        context = self._hardware.core.get_default_context(self._hardware.name)
        return context.create_tensor(layout.element, ov.Shape([nbytes // layout.nbytes, *layout.shape]), {}), layout

    def free(self, handle: Any) -> None:
        """Do nothing: OpenVINO frees the tensor when its last reference goes."""

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copy into a region of the target, since copying into a whole tensor would silently give it another shape."""
        tensor, layout = source.handle
        blocks = source.nbytes // layout.nbytes
        if blocks < tensor.get_shape()[0]:
            # The pool reused a larger tensor. A region cannot be a copy's argument, so the blocks go through the host.
            staged = ov.Tensor(layout.element, ov.Shape([blocks, *layout.shape]))
            _region(source, 0, blocks).copy_to(staged)
        else:
            staged = tensor
        _region(target, 0, blocks).copy_from(staged)

    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        layout = buffer.handle[1]
        stop = (offset + nbytes) // layout.nbytes
        stride = max(1, _ZEROED_AT_ONCE // layout.nbytes)
        for start in range(offset // layout.nbytes, stop, stride):
            count = min(stride, stop - start)
            zeros = np.zeros(count * layout.nbytes, np.uint8)
            _region(buffer, start, start + count).copy_from(ov.Tensor(zeros, [count, *layout.shape], layout.element))


def _region(buffer: Buffer, start: int, stop: int) -> Any:
    """A view of the buffer's blocks from `start` to `stop`."""
    tensor, layout = buffer.handle
    return ov.RemoteTensor(
        tensor, ov.Coordinate([start, *[0] * len(layout.shape)]), ov.Coordinate([stop, *layout.shape])
    )
