"""The graph of DFlash and DFlash2, which predict a whole block of tokens in one pass.

The block is the sequence's last token (the anchor) followed by mask tokens. It attends to KV that is made from the
target's hidden states. A step has two kinds of row, since they share each layer's KV: first the context rows, of which
only the keys and values are used, and then the block's rows, whose input states are zero.
"""

from dataclasses import dataclass, replace

import numpy as np

from runtime_core.drafts.heads.head import Head, join
from runtime_core.graph import LOGITS, WEIGHT_TYPES, Node, Weight, ops
from runtime_core.models.layers import AttentionMixer, Layer
from runtime_core.models.tensors import split_outputs, with_values

IN_BLOCK = "in_block"  # an input: 1 in the block's rows, and 0 in context rows
SELECTION = "selector"  # an output of DFlash2, for its `Selector`
_LARGEST_BLOCK = 256


@dataclass(frozen=True, kw_only=True)
class Selector:
    """DFlash2's rescoring of a row's `top_k` best tokens, given the token before.

    A token's logit gains the sum of `predecessors[previous token] * SELECTION * successors[token]`.
    """

    predecessors: Weight
    successors: Weight
    top_k: int


class DFlash(Head):
    """A DFlash head. DFlash2 adds short convolutions around each sub-layer, and a `selector`."""

    selector: Selector | None = None

    def _default_target_layers(self, target_layers: int) -> list[int]:
        count = len(self._config.layers)
        outputs = np.linspace(1, target_layers - 3, count).round() if count > 1 else [target_layers // 2]
        return [int(layer) + 1 for layer in outputs]

    def _build_outputs(self) -> dict[str, Node]:
        self._read_block_settings()
        build = self._build
        settings = self._settings
        self._in_block = ops.Input(name=IN_BLOCK, columns=self._config.width)
        context = build.norm("model.hidden_norm", self._fuse(join(self._state_inputs)))
        embedded = ops.Embed(name="model.embed_tokens", table=self.table)
        x = _scaled(embedded, settings.get("input_embedding_scale", float))
        for index, layer in enumerate(self._config.layers):
            x = self._layer(f"model.layers.{index}", layer, x, context)
        normed = build.norm("model.norm", ops.SelectRows(name="rows", x=x))
        logits = _scaled(self._logits(normed), settings.get("output_multiplier", float))
        if self._config.softcap:
            logits = ops.Softcap(name="lm_head.cap", x=logits, cap=self._config.softcap)
        return {LOGITS: logits} | self._build_selector(normed)

    def _read_block_settings(self) -> None:
        settings = self._settings
        self.block_size = settings.positive("block_size", int, 16)
        self.mask_token = settings.require("mask_token_id", int)
        # If true, each row predicts the token after it, starting at the anchor. If not, each mask predicts its own.
        self.predicts_from_anchor = bool(settings.get("sample_from_anchor", bool))
        if not 1 < self.block_size <= _LARGEST_BLOCK:
            raise settings.wrong("block_size", f"from 2 to {_LARGEST_BLOCK}")
        if not 0 <= self.mask_token < self.table.rows:
            raise self._mismatch(f"its mask token is {self.mask_token}, and there are {self.table.rows} tokens")

    def _layer(self, name: str, layer: Layer, x: Node, context: Node) -> Node:
        build = self._build
        normed = build.norm(f"{name}.input_layernorm", x)
        before, after = self._convolution_taps(f"{name}.attention_conv", normed)
        own = ops.Multiply(name=f"{name}.block_rows", left=self._convolve(normed, before), right=self._in_block)
        rows = ops.Add(name=f"{name}.all_rows", left=own, right=context)
        assert isinstance(layer.mixer, AttentionMixer)
        attention = replace(layer.mixer, causal=self._is_causal(layer.mixer))
        projected = attention.project(build, name, attention.mix(build, name, rows), x.width)
        x = ops.Add(name=f"{name}.after_attention", left=x, right=self._convolve(projected, after))

        normed = build.norm(f"{name}.post_attention_layernorm", x)
        before, after = self._convolution_taps(f"{name}.mlp_conv", normed)
        assert layer.feed_forward
        mixed = layer.feed_forward.apply(build, name, self._convolve(normed, before))
        return ops.Add(name=name, left=x, right=self._convolve(mixed, after))

    def _is_causal(self, attention: AttentionMixer) -> bool:
        stated = [value for key in ("is_causal", "causal") if (value := self._settings.get(key, bool)) is not None]
        if stated:
            return stated[0]
        return bool(attention.window) and not self._settings.get("sliding_window_non_causal", bool)

    def _convolution_taps(self, name: str, x: Node) -> tuple[list[Node], list[Node]]:
        """Return the taps of DFlash2's two convolutions, for a sub-layer's input and for its output.

        Tap i holds the factors, computed from `x`, for the row that lies i places back. Plain DFlash has no taps.
        """
        if f"{name}.base_kernel" not in self._tensors:
            return [], []
        lags = self._settings.positive("conv_kernel_size", int)
        group_size = self._settings.positive("conv_group_size", int)
        if x.width % group_size:
            raise self._settings.wrong("conv_group_size", f"a divisor of {x.width}")
        groups = x.width // group_size
        base = self._tensors.take(f"{name}.base_kernel", 2, lags, x.width)
        projection = self._tensors.take(f"{name}.kernel_projection.weight", 2 * lags * groups, x.width)
        ones = np.eye(groups, dtype=np.float16).repeat(group_size, axis=0)  # gives each value its group's factor
        spread = Weight(name="spread", type=WEIGHT_TYPES["F16"], shape=ones.shape, storage=ones.tobytes())
        taps: list[Node] = []
        for index, weight in enumerate(split_outputs(projection, 2 * lags * [groups])):
            grouped = ops.Linear(name=f"{name}.groups.{index}", x=x, weight=weight)
            bias = with_values(base, base.to_float(slice(index, index + 1)))
            taps.append(ops.Linear(name=f"{name}.tap.{index}", x=grouped, weight=spread, bias=bias))
        return taps[:lags], taps[lags:]

    def _convolve(self, x: Node, taps: list[Node]) -> Node:
        """Convolve `x` with the taps, or return it unchanged if there are none.

        Context rows count as zero. One stands before each block, so no block reads the sequence before it in the step.
        """
        if not taps:
            return x
        total: Node = ops.Multiply(name=f"{taps[0].name}.term", left=x, right=taps[0])
        for tap in taps[1:]:
            masked = ops.Multiply(name=f"{tap.name}.masked", left=x, right=self._in_block)
            x = ops.PreviousRow(name=f"{tap.name}.lagged", x=masked)
            term = ops.Multiply(name=f"{tap.name}.term", left=x, right=tap)
            total = ops.Add(name=f"{tap.name}.sum", left=total, right=term)
        return total

    def _build_selector(self, normed: Node) -> dict[str, Node]:
        """Set `selector` and return its output, if the head has one."""
        name = "model.candidate_selector"
        projection = self._tensors.find(f"{name}.hidden_projection.weight", None, normed.width)
        if projection is None:
            return {}
        predecessors, successors = (
            self._tensors.take(f"{name}.{role}_codebook.weight", None, projection.rows)
            for role in ("predecessor", "successor")
        )
        if min(predecessors.rows, successors.rows) <= self.token_ids.max():
            raise self._mismatch("its selector lacks some of the tokens that it may guess")
        top_k = min(self._settings.positive("selector_top_k", int), len(self.token_ids))
        self.selector = Selector(predecessors=predecessors, successors=successors, top_k=top_k)
        return {SELECTION: ops.Linear(name=name, x=normed, weight=projection)}


def _scaled(x: Node, factor: float | None) -> Node:
    return x if factor in (None, 1) else ops.Scale(name=f"{x.name}.scaled", x=x, factor=factor or 0)
