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
    """One block of a cache."""

    element: Any
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.element.size)


class HostTensors:
    def __init__(self) -> None:
        self.allocator = host_allocator()

    def tensor(self, buffer: Buffer, layout: Layout) -> Any:
        return ov.Tensor(host_view(buffer), [buffer.nbytes // layout.nbytes, *layout.shape], layout.element)


class RemoteTensors(Allocator):
    """A remote tensor cannot change its type or shape, and is bound whole. So a handle is one with its layout."""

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
        """The tensor goes with its last reference."""

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Always through a region: a whole tensor would silently take the source's shape."""
        blocks = source.nbytes // source.handle[1].nbytes
        if blocks < source.handle[0].get_shape()[0]:  # a recycled tensor, and a region cannot be a copy's argument
            staged = ov.Tensor(source.handle[1].element, ov.Shape([blocks, *source.handle[1].shape]))
            _region(source, 0, blocks).copy_to(staged)
        else:
            staged = source.handle[0]
        _region(target, 0, blocks).copy_from(staged)

    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        layout = buffer.handle[1]
        stop, stride = (offset + nbytes) // layout.nbytes, max(1, _ZEROED_AT_ONCE // layout.nbytes)
        for start in range(offset // layout.nbytes, stop, stride):
            count = min(stride, stop - start)
            zeros = np.zeros(count * layout.nbytes, np.uint8)
            _region(buffer, start, start + count).copy_from(ov.Tensor(zeros, [count, *layout.shape], layout.element))


def _region(buffer: Buffer, start: int, stop: int) -> Any:
    tensor, layout = buffer.handle
    return ov.RemoteTensor(
        tensor, ov.Coordinate([start, *[0] * len(layout.shape)]), ov.Coordinate([stop, *layout.shape])
    )
