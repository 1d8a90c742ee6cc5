"""Compiles a model, or reads it from the disk cache."""

import contextlib
import io
import logging
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from runtime_core import backend, graph
from runtime_core.backend import DiskCache
from runtime_core.errors import Error
from runtime_core.graph import Graph, graph_digest
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.vendor import ov
from runtime_core_openvino.weights import device_bytes

log = logging.getLogger("runtime_core.openvino")

_RELEASE_SECONDS = 0.05


class Lowered(Protocol):
    """An OpenVINO model that is not yet compiled. This object owns the memory that the model's constants read."""

    model: Any


class Compiler:
    """Has the configuration and the disk cache's keys for one graph on one device.

    A variant is whatever else tells the graph's compiled models apart, such as a static shape.
    """

    def __init__(self, source: Graph, hardware: Hardware) -> None:
        self.graph = source
        self.hardware = hardware
        self.config = hardware.config_for(source)
        self.disk = DiskCache()
        self.disk.trim()
        self.weight_bytes = sum(map(device_bytes, source.nodes))
        self._key_parts: list[object] = []
        if self.weight_bytes < self.disk.max_bytes:  # a model too large to cache needs no digest
            code = backend.source_digest(sys.modules[__package__], graph)
            self._key_parts = [graph_digest(source, hardware.threads), code, *hardware.identity(self.config)]

    def key(self, variant: object) -> str | None:
        """The variant's key in the disk cache, or None if the model is not to be cached."""
        return self.disk.key(f"openvino {self.hardware.name}", variant, *self._key_parts) if self._key_parts else None


class CompiledModel:
    """An OpenVINO compiled model, imported from the disk cache or else compiled from what `lower` returns.

    It keeps alive the memory that the model reads its weights from: the mapped cache entry, or the lowering's arrays.
    """

    def __init__(self, compiler: Compiler, variant: object, lower: Callable[[], Lowered]) -> None:
        self._compiler = compiler
        self._key = compiler.key(variant)
        hardware = compiler.hardware
        self._lowering: Lowered | None = None
        self._cache_entry = compiler.disk.fetch(self._key) if self._key else None
        if not self._import_cached():
            self._lowering = lower()
            self.model = hardware.core.compile_model(self._lowering.model, hardware.name, compiler.config)
        keeps_our_copy = self._lowering is not None and hardware.device.kind is not backend.DeviceKind.DISCRETE
        self.nbytes = (2 if keeps_our_copy else 1) * compiler.weight_bytes

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Wrap the model's first runs, during which a second thread saves the model and releases mapped pages.

        OpenVINO repacks the weights on a single core as it first runs, so other cores are idle then.
        """
        done = threading.Event()
        with ThreadPoolExecutor(1) as helper:
            background = helper.submit(self._save_and_release_pages, done)
            try:
                yield
            finally:
                done.set()
            background.result()

    def close(self) -> None:
        del self.model, self._lowering, self._cache_entry  # the model first, since it reads the others

    def _import_cached(self) -> bool:
        if self._cache_entry is None or self._key is None:
            return False
        hardware = self._compiler.hardware
        blob = ov.Tensor(np.frombuffer(self._cache_entry, np.uint8), shared_memory=True)
        try:
            self.model = hardware.core.import_model(blob, hardware.name, self._compiler.config)
        except RuntimeError as error:
            log.warning("OpenVINO refused the cached model, so it is compiled again: %.300s", Error(error))
            self._compiler.disk.discard(self._key)
            self._cache_entry = None
            return False
        log.info("read the compiled model from %s", self._compiler.disk.folder)
        return True

    def _save_and_release_pages(self, done: threading.Event) -> None:
        """Save a newly compiled model, then keep dropping the pages that repacking has read until `done` is set."""
        if self._key and self._cache_entry is None:
            try:
                self._compiler.disk.store(self._key, self._compiler.weight_bytes, self._export)
            except RuntimeError as error:
                log.warning("OpenVINO could not save the compiled model: %.300s", Error(error))
        finished = False
        while not finished:
            finished = done.wait(_RELEASE_SECONDS)
            if self._cache_entry is None:
                for weight in self._compiler.graph.weights:
                    weight.release_pages()
            elif hasattr(mmap, "MADV_DONTNEED"):
                self._cache_entry.madvise(mmap.MADV_DONTNEED)
        backend.trim_heap()

    def _export(self, folder: Path) -> Path:
        with (folder / "model").open("wb") as file:
            stream = _FileStream(file)
            self.model.export_model(stream)
        if stream.error:
            raise stream.error
        return folder / "model"


class _FileStream(io.BytesIO):
    """A `BytesIO` that writes to a file. OpenVINO exports only to that class, and a real one would copy the weights."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file
        self.error: OSError | None = None  # kept here, since C++ streams swallow exceptions

    def write(self, data: Any) -> int:
        return self._recording_errors(self._file.write, data)

    def seek(self, *where: int) -> int:
        return self._recording_errors(self._file.seek, *where)

    def tell(self) -> int:
        return self._file.tell()

    def _recording_errors(self, call: Callable[..., int], *arguments: Any) -> int:
        try:
            return call(*arguments)
        except OSError as error:
            self.error = error
            return 0
