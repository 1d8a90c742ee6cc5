"""Finds the products of a decoder's graph that an adapter changes, whichever formats the two are in."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.errors import ModelError
from runtime_core.formats import Checkpoint
from runtime_core.formats.adapter_files import AdapterFiles, Pair, adapter_damaged, other_kind
from runtime_core.formats.folder_checkpoint import OUTSIDE_THE_TEXT
from runtime_core.formats.folder_names import FolderNames
from runtime_core.formats.gguf_checkpoint import name_in_gguf
from runtime_core.graph import Graph, Weight, ops
from runtime_core.graph.quants import Floats
from runtime_core.lora.orders import Orders, cut_by_converter, gguf_orders, is_same_family
from runtime_core.models.config import DecoderConfig

# The modules from which several products are cut: those beside them, and one that serves every layer.
_PER_LAYER = "model.per_layer_model_projection"
_FUSED = (
    *("q_proj", "qkv_proj", "gate_up_proj", "kv_a_proj_with_mqa"),
    *("in_proj_qkvz", "in_proj_ba", "in_proj_qkv_z", "in_proj_b_a"),
)


class Update(NamedTuple):
    """What an adapter adds to one product. Its rows and columns are a choice of the pair's, in the product's order."""

    pair: Pair
    rows: NDArray[np.intp]
    columns: NDArray[np.intp] | slice

    @property
    def rank(self) -> int:
        return self.pair.down.rows

    def down(self) -> Floats:
        return self.pair.down.to_float()[:, self.columns]

    def up(self, rows: NDArray[np.intp]) -> Floats:
        return self.pair.up.to_float(self.rows[rows]) * np.float32(self.pair.factor)


class Matcher:
    """Matches one adapter to a base. It reads only shapes, so the base's weights need not be downloaded yet."""

    def __init__(self, adapter: AdapterFiles, base: Checkpoint, config: DecoderConfig) -> None:
        self._adapter = adapter
        self._base = base
        self._config = config
        architecture = adapter.gguf_architecture
        if architecture and not is_same_family(architecture, base):
            raise self._for_another_base(f"it is for a {architecture!r:.40}, and the model is a {base.architecture!r}")
        is_granite_4 = any(".shared_mlp." in name for name in adapter.pairs)  # which GGUF may call plain Granite
        names = FolderNames("granitemoehybrid" if is_granite_4 else base.architecture, adapter.pairs)
        self._name_in_adapter = name_in_gguf if architecture else names.tensor

    def updates(self, graph: Graph) -> dict[str, Update]:
        """Return the update of each adapted `Linear`, by its name. Raises if anything of the adapter is left over."""
        updates = {node.name: update for node in graph.find(ops.Linear) if (update := self._update(node))}
        unused = {pair: np.ones(pair.up.rows, bool) for pair in self._adapter.pairs.values()}
        for update in updates.values():
            unused[update.pair][update.rows] = False
        for name, pair in self._adapter.pairs.items():
            if unused[pair].any():
                self._check_left_over(name, pair)
            elif not (np.isfinite(pair.down.to_float()).all() and np.isfinite(pair.up.to_float()).all()):
                raise adapter_damaged(self._adapter.path, f"{name!r:.100} holds NaN or infinite values")
        if not updates:
            raise self._for_another_base("it adapts nothing that the model has")
        table = graph.find(ops.Embed)[0].table
        for name, copy in self._adapter.copies.items():
            if copy.shape != table.shape:
                raise self._for_another_base(f"its {name} is {list(copy.shape)}, and the model's {list(table.shape)}")
        return updates

    def _update(self, node: ops.Linear) -> Update | None:
        for module, rows, height in self._modules(node):
            name = self._name_in_adapter(f"{module}.weight")
            if (pair := self._adapter.pairs.get(name)) is None:
                continue
            if (shape := [pair.up.rows, pair.down.columns]) != (expected := [height, node.x.width]):
                raise self._for_another_base(f"it adapts {name!r:.100} as {shape}, and the model's is {expected}")
            orders = self._orders(module, height)
            return Update(pair, rows if orders.rows is None else orders.rows[rows], orders.columns)
        return None

    def _modules(self, node: ops.Linear) -> Iterator[tuple[str, NDArray[np.intp], int]]:
        """The modules that an adapter may have for this product, each with the product's rows in it, and its height.

        That is usually the base's own tensor. But a converter may have joined several, or cut one in two.
        """
        weight = node.weight.origin
        stored = self._base.tensors.get(weight.name)
        if stored is None or type(weight) is not Weight:
            return
        own = np.arange(weight.rows) if weight.row_order is None else weight.row_order
        first = (weight.offset - stored.offset) // weight.type.row_bytes(weight.columns)
        parent = node.name.rpartition(".")[0]
        for module in (*(f"{parent}.{fused}" for fused in _FUSED), parent, node.name, _PER_LAYER):
            is_half = module.endswith("gate_up_proj") and stored.rows == weight.rows
            if self._base.stored_name(f"{module}.weight") == stored.name and not is_half:
                yield module, first + own, stored.rows
        if stored.rows == weight.rows and not self._adapter.gguf_architecture:
            for module, rows, height in cut_by_converter(self._config, node.name, weight.rows):
                yield module, rows[own], height
        if self._base.stored_name(f"{node.name}.weight") != stored.name or stored.rows != weight.rows:
            yield node.name, own, weight.rows

    def _orders(self, module: str, height: int) -> Orders:
        """For each of the base's stored rows and columns, the adapter's."""
        architecture = self._adapter.gguf_architecture
        if bool(architecture) == (self._base.format == "gguf"):
            return Orders()
        orders = gguf_orders(architecture or self._base.architecture, self._config, module, height)
        return orders.inverse() if architecture else orders

    def _check_left_over(self, name: str, pair: Pair) -> None:
        if OUTSIDE_THE_TEXT.match(name):
            if pair.up.to_float().any():  # training on text alone leaves these zero
                raise other_kind(self._adapter.path, f"a trained part outside the text model, {name!r:.100}")
        elif any(part in name for part in ("expert", "_exps", "_shexp", "kv_b", "attn_k_b", "attn_v_b")):
            raise other_kind(self._adapter.path, f"an update of experts or of a latent's expansion, {name!r:.100}")
        else:
            raise self._for_another_base(f"it adapts {name!r:.100}, which the model lacks")

    def _for_another_base(self, cause: str) -> ModelError:
        named = f", {name!r:.100}" if (name := self._adapter.base_name) else ""
        return ModelError(
            f"the adapter {self._adapter.path} does not fit {self._base.path}: {cause}",
            remedy=f"load the model that it was trained on{named}",
        )
