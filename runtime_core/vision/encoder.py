"""Runs a tower on the ordinary backends. It opens its device anew, so it shares no graph cache with the decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from runtime_core.backend import DeviceOptions, Limits
from runtime_core.errors import DeviceError, ModelError
from runtime_core.graph import Graph, Node, Step, WeightType, ops
from runtime_core.graph.quants import Floats
from runtime_core.models.families import Family
from runtime_core.models.tensors import Tensors
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.choice import Placement, with_cpus
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.vision.recent import Recent
from runtime_core.vision.towers import Piece, Tower
from runtime_core.vision.towers.builder import MERGED, TowerBuilder

_KEPT_BYTES = 2**28  # of encoded pieces
_ROWS = "rows"


def build_graphs(tower: Tower, quantize: WeightType | None, width: int) -> tuple[Node, Node]:
    """The results of the tower's encoder and of its projector, which must give rows of the decoder's `width`."""
    tower.check()
    tensors = Tensors(tower.files)
    epsilon = tower.settings.positive("rms_norm_eps", float, tower.settings.positive("layer_norm_eps", float))
    build = TowerBuilder(tensors, Family(), epsilon=epsilon, quantize=quantize)
    encoder, projector = tower.encoder(build), tower.projector(build)
    tensors.refuse_unused()
    if projector.width != width:
        cause = f"{tower.files.path} gives rows of {projector.width}, and the model takes {width}"
        raise ModelError(cause, remedy="use the model's own tower")
    return encoder, projector


class Encoder:
    """Loads the tower when the first piece is wanted. Only the engine's thread may call it."""

    def __init__(
        self, tower: Tower, placement: Placement, options: DeviceOptions, *, quantize: WeightType | None, width: int
    ) -> None:
        self._tower = tower
        self._placement = placement
        self._options = replace(options, kv_type=None)  # which the user chose for the decoder's long-lived KV
        self._quantize = quantize
        self._width = width
        self._passes: list[_Pass] = []
        self._rows: Recent[Floats] = Recent(_KEPT_BYTES, lambda rows: rows.nbytes)
        self._encoded = 0

    def rows(self, piece: Piece) -> Floats:
        return self._rows.get(piece.digest, lambda: self._encode(piece))

    def rest(self) -> None:
        """Give back the tower's KV, which no later pass reads."""
        for each in self._passes:
            each.free_kv()

    def stats(self) -> dict[str, Any]:
        return {"encoded": self._encoded, "devices": self._passes[0].scheduler.stats() if self._passes else {}}

    def close(self) -> None:
        while self._passes:
            self._passes.pop().scheduler.close()

    def _encode(self, piece: Piece) -> Floats:
        if not self._passes:
            self._load()
        encoder, projector = self._passes
        (rows, columns), merge = piece.grid, self._tower.merge
        patches = encoder.run(self._tower.inputs(piece)).reshape(rows, merge, columns, merge, -1)
        squares = patches.swapaxes(1, 2).reshape(piece.rows, merge**2, -1)
        projected = projector.run({MERGED: self._tower.merged(squares)}).copy()
        if not np.isfinite(projected).all():
            remedy = "download it again, or compare with the device numpy in case it overflows 16 bits"
            raise ModelError(f"the tower of {self._tower.files.path} produced NaN or infinite values", remedy=remedy)
        self._encoded += 1
        return projected

    def _load(self) -> None:
        encoder, projector = build_graphs(self._tower, self._quantize, self._width)
        patches, placements = self._tower.most_patches, with_cpus(str(self._placement))
        try:
            self._passes.append(first := _Pass(encoder, placements, self._options, patches))
            squares = patches // self._tower.merge**2
            self._passes.append(_Pass(projector, placements, self._options, squares, first.scheduler.devices))
        except BaseException:
            self.close()
            raise


class _Pass:
    """A graph from given rows to as many others, which takes them all as one sequence in one step."""

    def __init__(
        self,
        result: Node,
        placements: list[Placement],
        options: DeviceOptions,
        most_rows: int,
        lent: Iterable[OpenedDevice] = (),
    ) -> None:
        graph = Graph({_ROWS: result})
        limits = Limits(tokens=most_rows, sequences=1)
        self.scheduler = Scheduler(graph, [(1, placements)], options, limits, context=most_rows, lent=lent)
        self._has_attention = bool(graph.find(ops.KVWrite))
        self._most_rows = most_rows
        self._holds_kv = True
        self.free_kv()

    def run(self, inputs: Mapping[str, Floats]) -> Floats:
        scheduler, count = self.scheduler, len(next(iter(inputs.values())))
        if count > scheduler.limits.tokens:
            cause = f"{scheduler.name} takes {scheduler.limits.tokens} rows in a step, and an image has {count}"
            raise DeviceError(cause, remedy="use another device")
        blocks = -(-count // scheduler.block_size)
        self._holds_kv = self._has_attention
        scheduler.grow(1 + blocks)
        step = Step(
            tokens=np.zeros(count, np.int32),
            positions=np.arange(count, dtype=np.int32),
            starts=np.array([0, count], np.int32),
            past_lengths=np.zeros(1, np.int32),
            block_tables=np.arange(1, 1 + blocks, dtype=np.int32)[None],
            rows=np.zeros(0, np.int32),
            outputs=(_ROWS,),
            inputs={name: np.ascontiguousarray(rows, np.float32) for name, rows in inputs.items()},
        )
        return scheduler.run(step)[_ROWS]

    def free_kv(self) -> None:
        if self._holds_kv:
            self._holds_kv = False
            self.scheduler.reset(context=self._most_rows, max_blocks=2 + self._most_rows // self.scheduler.block_size)
            for device in self.scheduler.devices:
                device.pool.trim()
