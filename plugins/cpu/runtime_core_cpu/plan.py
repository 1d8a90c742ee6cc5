"""Turns a graph into the native operations that run it, and gives every value a place in one scratch buffer."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_core import backend
from runtime_core.backend import Limits, Product, Projection
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core_cpu import structs
from runtime_core_cpu.settings import Settings
from runtime_core_cpu.storage import Storage

# In the order of the native enum.
_FUNCTIONS = (ops.SiLU, ops.GELU, ops.Add, ops.Multiply, ops.Scale, ops.Softcap, ops.Sigmoid)
_OTHERS = (ops.Embed, ops.Input, ops.Linear, ops.RMSNorm, ops.RoPE, ops.KVWrite, ops.Attention, ops.Concat)
_MIXTURE = (ops.SoftmaxRouter, ops.SigmoidRouter, ops.Experts)
_RECURRENT = (ops.CausalConv, ops.GatedDelta)
OPERATIONS = (*_FUNCTIONS, *_OTHERS, *_MIXTURE, *_RECURRENT, ops.PreviousRow, ops.SelectRows, ops.Argmax)
LARGEST_KEY = 256  # of the gated delta rule; this and the next are as in native/kernels/recurrent.h

_TILE_COLUMNS = 32
_NO_WINDOW = 2**30
_ATTENTION_SCRATCH_FLOATS = 2**20


@dataclass(frozen=True)
class _Temporary:
    """A region of scratch that belongs to no node: a prepared input, RoPE's angles or attention's partial sums."""

    name: Hashable
    nbytes: int


Place = Node | _Temporary


class Plan:
    """The native operations of a graph, for steps within `limits`. Creating it packs the weights.

    The graph is first fused into stages, each of which is a node or a `Projection`. `offsets` gives each value's place
    in a scratch buffer of `nbytes`, and the kernels index the KV `caches` and then the buffers in `slot_bytes`.
    """

    def __init__(self, graph: Graph, limits: Limits, settings: Settings, storage: Storage) -> None:
        self._graph = graph
        self._tokens = limits.tokens
        self._tentative = limits.tentative
        self._settings = settings
        self._storage = storage
        self.caches = graph.find(ops.KVWrite)
        self.slot_bytes: dict[str, int] = {}
        self._stages: list[list[dict[str, Any]]] = []  # for each stage, the fields of each of its operations
        self._planned_angles: set[_Temporary] = set()
        stages = backend.fuse(graph, pairs=lambda gate, up: gate.weight.type == up.weight.type)
        jobs = [job for stage in stages for job in self._packed_matrices(stage)]
        dense = {weight for node in graph.nodes if not isinstance(node, ops.Experts) for weight in node.weights}
        storage.pack(jobs, may_wait=dense)  # one native matrix stands for all experts, so none can switch alone
        for stage in stages:
            self._stages.append([])
            if isinstance(stage, Projection):
                self._project(stage)
            else:
                self._lower(stage)
        self.offsets, self.nbytes = self._plan_scratch()

    def operations(self, scratch: int) -> Any:
        """Build the array of `structs.Op` for a scratch buffer at the address `scratch`."""
        placed = [
            {name: scratch + self.offsets[value] if isinstance(value, Place) else value for name, value in op.items()}
            for stage in self._stages
            for op in stage
        ]
        return (structs.Op * len(placed))(*(structs.Op(**fields) for fields in placed))

    def _plan_scratch(self) -> tuple[dict[Place, int], int]:
        uses = [[value for op in stage for value in op.values() if isinstance(value, Place)] for stage in self._stages]
        return backend.plan_scratch(
            [self._graph.find(ops.Input), *uses, self._graph.outputs.values()],
            lambda value: value.nbytes if isinstance(value, _Temporary) else 4 * self._tokens * value.width,
            alignment=64,
        )

    def _add(self, kind: int, like: Node, **fields: object) -> None:
        """Append an operation to the current stage. It has the rows and, by default, the width of the node `like`."""
        self._stages[-1].append({"kind": kind, "selected": like.selected, "width": like.width} | fields)

    def _lower(self, node: Node) -> None:
        match node:
            case ops.Input():
                pass
            case ops.Embed():
                self._add(structs.EMBED, node, matrix=self._storage.matrix(node.table), out=node)
            case ops.RMSNorm():
                self._add(structs.NORM, node, x=node.x, out=node, size=node.gain.columns, **self._norm_fields(node))
            case ops.RoPE():
                self._rotate(node, node.x)
            case ops.KVWrite():
                self._store_kv(node, node.keys, is_values=False)
                self._store_kv(node, node.values, is_values=True)
            case ops.Attention():
                self._attend(node)
            case ops.Concat():
                self._add(structs.JOIN, node, x=node.left, y=node.right, out=node, size=node.left.width)
            case ops.PreviousRow():
                self._add(structs.SHIFT, node, x=node.x, out=node)
            case ops.SelectRows():
                self._add(structs.SELECT, node, x=node.x, out=node)
            case ops.SoftmaxRouter() | ops.SigmoidRouter():
                self._route(node)
            case ops.Experts():
                self._mix(node)
            case ops.CausalConv():
                slots = self._describe_slots(node, node.state_floats(self._tentative), taps=node.taps.rows)
                taps = self._storage.constant(node.taps.to_float())
                self._add(structs.CONVOLVE, node, x=node.x, out=node, recurrent=slots, weights=taps)
            case ops.GatedDelta():
                self._delta(node)
            case ops.Argmax():
                self._add(structs.ARGMAX, node.x, x=node.x, out=node)
            case _:
                constant = node.factor if isinstance(node, ops.Scale) else getattr(node, "cap", 0)
                operands = {"x": node.inputs[0], "y": node.inputs[-1], "constant": constant}
                self._add(structs.MAP, node, out=node, function=_FUNCTIONS.index(type(node)), **operands)

    def _project(self, projection: Projection) -> None:
        """Add a projection: its input is prepared once for each weight type, and all its products run as one job."""
        source = projection.source
        products = projection.products
        prepared = {}
        weight_of_each_type = {product.linear.weight.type: product.linear.weight for product in products}
        for kind, weight in weight_of_each_type.items():
            matrix = self._storage.matrix(weight)
            prepared[kind] = _Temporary((projection, kind), self._settings.isa.prepared_bytes(matrix, self._tokens))
            norm = self._norm_fields(projection.norm) if projection.norm else {}
            self._add(structs.PREPARE, source, x=source, out=prepared[kind], matrix=matrix, **norm)
        for product in products:
            siblings = len(products) - 1 if product is products[0] else 0
            self._multiply(product, prepared[product.linear.weight.type], siblings)
        for product in products:
            if product.rope:
                self._rotate(product.rope, product.result)
            if product.cache:
                self._store_kv(product.cache, product.result, is_values=product.result is product.cache.values)

    def _multiply(self, product: Product, prepared: _Temporary, siblings: int) -> None:
        fields: dict[str, object] = {"matrix": self._storage.matrix(product.linear.weight, product.linear.bias)}
        if product.gate and product.activation:
            fields["gate"] = self._storage.matrix(product.gate.weight, product.gate.bias)
            fields["function"] = _FUNCTIONS.index(type(product.activation))
        out = product.result
        self._add(structs.PRODUCT, out, x=prepared, y=product.residual, out=out, siblings=siblings, **fields)

    def _route(self, node: ops.SoftmaxRouter | ops.SigmoidRouter) -> None:
        router = structs.Router(experts=node.width, active=node.active, renormalise=node.renormalise)
        bias = None
        if isinstance(node, ops.SigmoidRouter):
            router.sigmoid = True
            router.groups = node.groups
            router.active_groups = node.active_groups
            bias = self._storage.constant(node.bias.to_float())
        self._add(structs.ROUTE, node, x=node.logits, y=bias, out=node, router=router)

    def _mix(self, node: ops.Experts) -> None:
        """Add the operations that native/kernels/experts.h describes."""
        rows = self._tokens * node.active
        router = structs.Router(experts=node.routing.width, active=node.active)
        places = _Temporary((node, "places"), rows * structs.PLACE_BYTES)
        bands = _Temporary((node, "bands"), (1 + rows) * structs.BAND_BYTES)
        gate, up, down = (self._storage.experts(matrices) for matrices in (node.gate, node.up, node.down))
        activation = _FUNCTIONS.index(ops.SiLU if node.activation == "silu" else ops.GELU)

        def add(kind: int, nbytes: int, **fields: object) -> _Temporary:
            """Add an operation that writes a new temporary, as a stage of its own so that scratch is reused early."""
            out = _Temporary((node, len(self._stages)), nbytes)
            self._stages.append([])
            self._add(kind, node, out=out, **fields)
            return out

        def prepare(kind: int, x: Place, matrix: structs.Matrix) -> _Temporary:
            nbytes = self._settings.isa.prepared_bytes(matrix, rows)
            return add(kind, nbytes, x=x, width=matrix.columns, matrix=matrix, router=router, places=places)

        def multiply(x: Place, matrix: structs.Matrix, **epilogue: object) -> _Temporary:
            nbytes = 4 * rows * matrix.rows
            return add(structs.PRODUCT, nbytes, x=x, width=matrix.rows, matrix=matrix, bands=bands, **epilogue)

        self._add(structs.GROUP, node, x=node.routing, router=router, places=places, bands=bands)
        if gate.type == up.type:
            hidden = multiply(prepare(structs.SCATTER, node.x, up), up, gate=gate, function=activation)
        else:  # one product cannot read two types
            gated, hidden = (multiply(prepare(structs.SCATTER, node.x, matrix), matrix) for matrix in (gate, up))
            width = node.active * node.hidden_width  # so that a row for each token covers all the grouped rows
            times = _FUNCTIONS.index(ops.Multiply)
            self._add(structs.MAP, node, x=gated, y=gated, out=gated, width=width, function=activation)
            self._add(structs.MAP, node, x=gated, y=hidden, out=hidden, width=width, function=times)
        results = multiply(prepare(structs.PREPARE_GROUPED, hidden, down), down)
        self._stages.append([])
        self._add(structs.COMBINE, node, x=results, out=node, router=router, places=places)

    def _delta(self, node: ops.GatedDelta) -> None:
        padding = node.value_heads * node.key_size * (-node.value_size % _TILE_COLUMNS)
        sizes = {name: getattr(node, name) for name in ("key_heads", "key_size", "value_heads", "value_size", "tiled")}
        slots = self._describe_slots(node, node.state_floats(self._tentative) + padding, **sizes)
        prepared = _Temporary(node, 4 * self._tokens * (node.qkv.width + 2 * node.value_heads))
        weights = self._storage.constant(np.vstack([node.rate.to_float(), node.bias.to_float()]))
        inputs = {"x": node.qkv, "y": node.a, "z": node.b, "weights": weights}
        self._add(structs.PREPARE_DELTA, node.qkv, out=prepared, recurrent=slots, **inputs)
        self._add(structs.DELTA, node, x=prepared, out=node, recurrent=slots)

    def _rotate(self, node: ops.RoPE, x: Node) -> None:
        frequencies = self._storage.constant(node.frequencies)
        angles = _Temporary(frequencies, 4 * self._tokens * node.head_size)
        if angles not in self._planned_angles:
            self._planned_angles.add(angles)
            self._add(structs.ANGLES, node, y=frequencies, out=angles, width=node.head_size)
        self._add(structs.ROTATE, node, x=x, y=angles, out=node, size=node.head_size)

    def _store_kv(self, cache: ops.KVWrite, x: Node, *, is_values: bool) -> None:
        self._add(structs.STORE_KV, x, x=x, cache=self._describe_cache(cache), is_values=is_values)

    def _attend(self, node: ops.Attention) -> None:
        self._add(
            structs.ATTEND,
            node,
            x=node.queries,
            out=node,
            cache=self._describe_cache(node.cache),
            causal=node.causal,
            window=min(node.window or _NO_WINDOW, _NO_WINDOW),
            constant=node.scale,
            partials=_Temporary(node, 4 * _ATTENTION_SCRATCH_FLOATS),
            size=_ATTENTION_SCRATCH_FLOATS,
        )

    def _norm_fields(self, node: ops.RMSNorm) -> dict[str, object]:
        return {"y": self._storage.constant(node.gain.to_float()), "constant": node.epsilon}

    def _describe_cache(self, node: ops.KVWrite) -> structs.Cache:
        return structs.Cache(
            index=self.caches.index(node),
            heads=node.heads,
            head_size=node.head_size,
            type=structs.KV_TYPES.index(self._settings.kv_type),
            windowed=node in self._graph.windows,
        )

    def _describe_slots(self, node: ops.Recurrent, floats: int, **sizes: int) -> structs.Recurrent:
        floats += -floats % 16  # so that every slot begins a cache line
        self.slot_bytes[node.name] = 4 * floats
        return structs.Recurrent(index=len(self.caches) + len(self.slot_bytes) - 1, slot_floats=floats, **sizes)

    def _packed_matrices(self, stage: Node | Projection) -> list[list[Weight]]:
        """The stage's matrices, in lists whose rows threads share out together. A gate follows its product's rows."""
        if isinstance(stage, Projection):
            gates = [[product.gate.weight] for product in stage.products if product.gate]
            return [*gates, [product.linear.weight for product in stage.products]]
        if isinstance(stage, ops.Experts) and not self._settings.maps(stage):
            return [list(stage.weights)]
        return [[stage.table]] if isinstance(stage, ops.Embed) else []
