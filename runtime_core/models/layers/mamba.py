"""Mamba-2 as a layer's mixer: a short convolution, the state space, a gate, and then a norm."""

import math
from dataclasses import dataclass
from typing import Any

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.layers.builder import NodeBuilder
from runtime_core.models.layers.short_conv import read_taps

_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # the last is how transformers 5 writes the second


@dataclass(frozen=True, kw_only=True)
class MambaMixer:
    heads: int
    width: int  # of all heads together
    groups: int
    state_size: int
    taps: int  # of the convolution

    @classmethod
    def read(cls, settings: Settings) -> "MambaMixer":
        if (limits := settings.get("time_step_limit", list)) not in _NO_LIMITS:
            raise unsupported(settings.path, f"the time_step_limit {limits!r:.60}", "no limit on Mamba-2's step")
        if (activation := settings.get("mamba_hidden_act", str)) not in (None, "silu", "swish"):
            raise unsupported(settings.path, f"the activation {activation!r:.60} in Mamba-2", "silu")
        heads, width = settings.positive("mamba_num_heads", int), settings.positive("mamba_width", int)
        if width % heads:
            raise settings.wrong("mamba_num_heads", f"a divisor of Mamba-2's width, {width}")
        if heads % (groups := settings.positive("n_groups", int)):
            raise settings.wrong("n_groups", f"a divisor of Mamba-2's {heads} heads")
        state_size, taps = settings.positive("ssm_state_size", int), read_taps(settings, "conv_kernel")
        return cls(heads=heads, width=width, groups=groups, state_size=state_size, taps=taps)

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.mamba"
        widths = {"z": self.width, "xbc": self.width + 2 * self.groups * self.state_size, "dt": self.heads}
        parts = zip(widths, build.read_projections(name, x, widths, fused="in_proj"), strict=True)
        z, xbc, dt = (build.product(f"{name}.in_proj.{part}", x, weights) for part, weights in parts)
        xbc = build.convolution(f"{name}.conv1d", xbc, self.taps)
        if bias := build.tensors.find(f"{name}.conv1d.bias", xbc.width):
            xbc = ops.AddColumns(name=f"{name}.conv1d.biased", x=xbc, terms=bias.to_float()[0])
        mixed = ops.Mamba2(
            name=name,
            xbc=ops.SiLU(name=f"{name}.act", x=xbc),
            dt=dt,
            rate=build.decay_rates(name, self.heads),
            bias=build.tensors.vector(f"{name}.dt_bias", self.heads),
            skip=build.tensors.vector(f"{name}.D", self.heads),
            groups=self.groups,
            state_size=self.state_size,
        )
        return ops.Multiply(name=f"{name}.gated", left=ops.SiLU(name=f"{name}.gate", x=z), right=mixed)

    def project(self, build: NodeBuilder, layer: str, mixed: Node, width: int) -> Node:
        return build.linear(f"{layer}.mamba.out_proj", self._norm(build, f"{layer}.mamba.norm", mixed), width)

    def describe(self) -> dict[str, Any]:
        return {"recurrence": "Mamba-2"}

    def _norm(self, build: NodeBuilder, name: str, x: Node) -> Node:
        """Normalise each group. `RMSNorm` has one gain for all runs, so several groups' gains are applied after it."""
        gain = build.tensors.vector(f"{name}.weight", self.width)
        if self.groups == 1:
            return ops.RMSNorm(name=name, x=x, gain=gain, epsilon=build.epsilon)
        normed = build.norm_without_gain(f"{name}.groups", x, self.width // self.groups)
        return ops.ScaleColumns(name=name, x=normed, factors=gain.to_float()[0])
