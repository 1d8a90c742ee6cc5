"""Hands a checkpoint's tensors to a graph, and checks that they are all and only what the graph expects."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.formats import Checkpoint
from runtime_core.formats.checkpoint import damaged, unsupported
from runtime_core.graph import WEIGHT_TYPES, Weight
from runtime_core.graph.quants import Floats
from runtime_core.graph.rearranged import JoinedMXFP4


class Tensors:
    """Looks tensors up by their names in transformers, checks them, and remembers which have not been used."""

    def __init__(self, checkpoint: Checkpoint, stored_name: Callable[[str], str] | None = None) -> None:
        self._checkpoint = checkpoint
        self._stored_name = stored_name or checkpoint.stored_name
        if not checkpoint.tensors:
            raise ModelError(
                f"{checkpoint.path} holds no weights", remedy="give the whole model, not its vocabulary alone"
            )
        # Older exports keep RoPE's table, which follows from the settings.
        self._unused = {name: None for name in checkpoint.tensors if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._checkpoint.tensors

    def peek(self, name: str) -> Weight | None:
        """Return the tensor if it is there, without checking it or counting it as used."""
        return self._checkpoint.tensors.get(self._stored_name(name))

    def find(self, name: str, *shape: int | None) -> Weight | None:
        """Return the checked tensor, or None if it is absent. A None in the shape stands for any size."""
        return self.take(name, *shape) if name in self else None

    def take(self, name: str, *shape: int | None) -> Weight:
        """Like `find`, but the tensor must be there."""
        weight = self._take_by_header(name, shape)
        if not np.isfinite(weight.to_float(slice(1))).all():  # reading every row would take as long as loading
            raise damaged(self._checkpoint.path, f"{weight.name} holds NaN or infinite values")
        return weight

    def take_alike(self, names: Sequence[str], *shape: int) -> tuple[Weight, ...]:
        """Take tensors of one shape and one type. Only the first one's values are read, since there are thousands."""
        first = self.take(names[0], *shape)
        weights = tuple(self._take_by_header(name, shape) for name in names)
        for weight in weights:
            if weight.type is not first.type:
                what = f"{weight.type.name} for {weight.name} and {first.type.name} for {first.name}"
                raise unsupported(self._checkpoint.path, what, "one type for the same matrix of every expert")
        return weights

    def vector(self, name: str, count: int) -> Weight:
        """Take so many numbers as one float32 vector, in whichever shape they are stored."""
        stored = self.peek(name)
        weight = self.take(name, *stored.shape if stored and math.prod(stored.shape) == count else [count])
        return with_values(weight, weight.to_float())

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        weight = self.peek(name)
        if weight is None or weight.type.name not in ("I32", "I64") or weight.shape != (count,):
            raise damaged(self._checkpoint.path, f"its tensor {self._stored_name(name)} should be {count} integers")
        self.ignore(name)
        return np.array(weight.stored().view(f"<i{weight.nbytes // count}")[0], np.int64)

    def ignore(self, *names: str) -> None:
        for name in names:
            self._unused.pop(self._stored_name(name), None)

    def ignore_module(self, name: str) -> None:
        """Ignore every tensor whose name begins with this module's."""
        for stored in self._checkpoint.stored_module(name):
            self._unused.pop(stored, None)

    def refuse_unused(self) -> None:
        """Refuse the model if it has a tensor that the graph did not use, since its answers would be wrong."""
        for name in self._unused:
            raise UnsupportedError(
                f"{self._checkpoint.path} has the tensor {name!r:.80}, which is no part of a plain "
                f"{self._checkpoint.architecture} model with its settings",
                remedy="use a model without that extension",
            )

    def _take_by_header(self, name: str, shape: Sequence[int | None]) -> Weight:
        path = self._checkpoint.path
        weight = self.peek(name)
        if weight is None:
            raise damaged(path, f"it lacks the tensor {self._stored_name(name)}")
        if WEIGHT_TYPES.get(weight.type.name) is not weight.type:
            raise unsupported(path, f"the type {weight.type.name:.20} for {weight.name}", "F16, BF16 or a GGUF type")
        expected = tuple(size or weight.shape[0] or 1 for size in shape)
        if weight.shape != expected:
            cause = f"{weight.name} has the shape {list(weight.shape)}, but the settings call for {list(expected)}"
            raise damaged(path, cause)
        self._unused.pop(weight.name, None)
        return weight


def with_values(vector: Weight, values: Floats, shape: tuple[int, ...] | None = None) -> Weight:
    """A float32 vector, or a tensor of this shape, with the same name and other values."""
    return Weight(name=vector.name, type=WEIGHT_TYPES["F32"], shape=shape or (values.size,), storage=values.tobytes())


def split_outputs(weight: Weight, widths: Sequence[int]) -> list[Weight]:
    """Cut a fused projection, or its bias, into parts with these numbers of outputs."""
    spans = list(zip(accumulate([0, *widths]), widths, strict=False))
    if len(weight.shape) == 1:
        return [with_values(weight, weight.to_float()[0, start : start + width]) for start, width in spans]
    return [_run_of_rows(weight, start, width) for start, width in spans]


def _run_of_rows(weight: Weight, start: int, count: int) -> Weight:
    if isinstance(weight, JoinedMXFP4):
        return weight.with_rows(partial(_run_of_rows, start=start, count=count))
    offset = weight.offset + start * weight.type.row_bytes(weight.columns)
    return replace(weight, shape=(count, weight.columns), offset=offset)


def unstack(stacked: Weight) -> tuple[Weight, ...]:
    """Cut a tensor of shape [experts, outputs, inputs] into its matrices."""
    count, rows, _ = stacked.shape
    return tuple(split_outputs(stacked, [rows] * count))


def grouped_rows(groups: int, widths: Sequence[int]) -> list[NDArray[np.intp]]:
    """The rows of each part of a fused projection that is `groups` runs, each with its share of every part in turn."""
    runs = np.arange(sum(widths)).reshape(groups, -1)
    return [part.ravel() for part in np.split(runs, np.cumsum(widths[:-1]) // groups, axis=1)]


def reorder_outputs(weight: Weight, order: NDArray[np.intp]) -> Weight:
    """A projection, a bias or a gain whose output i is this one's output `order[i]`.

    The order may leave outputs out. A matrix is not copied.
    """
    if len(weight.shape) == 1:
        return with_values(weight, weight.to_float()[0, order])
    if isinstance(weight, JoinedMXFP4):
        return weight.with_rows(partial(reorder_outputs, order=order))
    stored_rows = order if weight.row_order is None else weight.row_order[order]
    return replace(weight, shape=(len(order), weight.columns), row_order=stored_rows)
