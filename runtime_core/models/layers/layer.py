"""One layer: a mixer, a feed-forward network or both, each inside its norms and its residual connection."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from runtime_core.graph import Node, ops
from runtime_core.models.layers.builder import NodeBuilder


class Mixer(Protocol):
    """The part of a layer through which a token sees other tokens, such as attention. `layer` is the layer's name."""

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        """Build everything that needs every token's row, which is all but the output projection."""

    def project(self, build: NodeBuilder, layer: str, mixed: Node, width: int) -> Node:
        """Build the rest, which takes each row by itself."""

    def describe(self) -> dict[str, Any]:
        """The sizes that `inspect` reports."""


class FeedForward(Protocol):
    """The part of a layer that takes each token by itself, such as an MLP."""

    has_own_stage: ClassVar[bool]  # whether the graph is cut before it, so that it can run on another device

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node: ...

    def describe(self) -> dict[str, Any]:
        """The sizes that `inspect` reports."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Mixer | None
    feed_forward: FeedForward | None
    residual_factor: float = 1  # on the result of each of the two, before it is added

    def apply(self, build: NodeBuilder, name: str, x: Node, *, last: bool) -> Node:
        """Build the layer on the residual stream `x`. The `last` layer keeps only the rows whose logits are wanted."""
        if self.mixer is None:
            return self._feed(build, name, ops.SelectRows(name=f"{name}.input_rows", x=x) if last else x)
        mixed = self.mixer.mix(build, name, _norm(build, name, build.family.norms.before_mixer, x))
        return self.after_mixing(build, name, x, mixed, last=last)

    def after_mixing(self, build: NodeBuilder, name: str, x: Node, mixed: Node, *, last: bool) -> Node:
        """Build the rest of the layer, given the result of the mixer's `mix`."""
        assert self.mixer
        if last:  # no later token needs anything more from the other rows
            x = ops.SelectRows(name=f"{name}.input_rows", x=x)
            mixed = ops.SelectRows(name=f"{name}.mixed_rows", x=mixed)
        projected = _norm(build, name, build.family.norms.after_mixer, self.mixer.project(build, name, mixed, x.width))
        return self._feed(build, name, self._add(build, f"{name}.after_mixer", x, projected))

    def describe(self) -> dict[str, Any]:
        return {key: size for part in (self.feed_forward, self.mixer) if part for key, size in part.describe().items()}

    def _feed(self, build: NodeBuilder, name: str, x: Node) -> Node:
        if self.feed_forward is None:
            return x
        norms = build.family.norms
        normed = _norm(build, name, norms.before_feed_forward, x)
        if self.feed_forward.has_own_stage:  # which is a layer's second, so with no mixer the norm makes up the first
            build.cuts.append(x if self.mixer else normed)
        fed = self.feed_forward.apply(build, name, normed)
        return self._add(build, name, x, _norm(build, name, norms.after_feed_forward, fed))

    def _add(self, build: NodeBuilder, name: str, x: Node, branch: Node) -> Node:
        return ops.Add(name=name, left=x, right=build.scale(f"{name}.branch", branch, self.residual_factor))


def _norm(build: NodeBuilder, layer: str, module: str | None, x: Node) -> Node:
    return build.norm(f"{layer}.{module}", x) if module else x
