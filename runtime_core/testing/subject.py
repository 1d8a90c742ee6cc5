"""The device under test, and how its numbers are judged."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import DeviceOptions
from runtime_core.backend.host import default_threads
from runtime_core.graph import Node
from runtime_core.llm import LLM
from runtime_core.scheduler import choose_device
from runtime_core.testing.tiny import write_tiny_model


class Subject:
    """The device under test.

    An operation's row may differ from NumPy's by `tolerance` times its norm. `Experts` may differ by twice that, and
    a whole model by four times. The default allows for 16-bit floats and int8 activations. `native` lists the
    operations that the device must run itself: a check fails if one of them is decomposed or refused.
    """

    def __init__(
        self,
        device: str,
        *,
        backend_options: Mapping[str, object] | None = None,
        tolerance: float = 0.02,
        native: Iterable[type[Node]] = (),
    ) -> None:
        self.placement = choose_device(device)
        self.name = str(self.placement)
        self.tolerance = tolerance
        self.native = frozenset(native)
        self._options = dict(backend_options or {})

    def options(self, **more: object) -> DeviceOptions:
        return DeviceOptions(threads=default_threads(), given=self._options | more)

    def load(self, model: Path, **settings: Any) -> LLM:
        return LLM(model, device=self.name, backend_options=self._options, **settings)


@contextlib.contextmanager
def tiny_model(**settings: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield write_tiny_model(Path(folder) / "tiny.gguf", **settings)


def expect(condition: object, complaint: str) -> None:
    """An `assert` that `python -O` leaves in."""
    if not condition:
        raise AssertionError(complaint)


def expect_close(found: NDArray[Any], wanted: NDArray[Any], tolerance: float, what: str) -> None:
    """Compare an output with NumPy's row by row, so that one wrong row among many shows."""
    expect(found.shape == wanted.shape, f"{what} has the shape {found.shape}, and NumPy's has {wanted.shape}")
    expect(found.dtype == wanted.dtype, f"{what} is {found.dtype}, and NumPy's is {wanted.dtype}")
    if not len(wanted):
        return
    if wanted.ndim == 1:
        return expect((found == wanted).all(), f"{what} is {found.tolist()}, and NumPy's is {wanted.tolist()}")
    errors = np.linalg.norm(found - wanted, axis=1) / (np.linalg.norm(wanted, axis=1) + 1e-6)
    row = int(errors.argmax())
    expect(errors[row] <= tolerance, f"row {row} of {what} differs from NumPy's by {errors[row]:.1%}")
