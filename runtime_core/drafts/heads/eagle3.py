"""The graph of EAGLE-3. Row i pairs the target's states at position i with token i + 1, and predicts token i + 2."""

from runtime_core.drafts.heads.head import Head, join
from runtime_core.graph import LOGITS, Node, ops

# The head's own hidden state. It is an output, and the next row's input where the target has no states yet.
CARRIED = "carried"


class Eagle3(Head):
    """An EAGLE-3 head. A row takes either the target's states or the `CARRIED` state, and the other input is zero."""

    def _default_target_layers(self, target_layers: int) -> list[int]:
        return [2, target_layers // 2, target_layers - 3]

    def _build_outputs(self) -> dict[str, Node]:
        build = self._build
        first, *others = self._config.layers
        name = "model.layers.0"
        carried = ops.Input(name=CARRIED, columns=self._config.width)
        x: Node = ops.Add(name="feature", left=self._fused_states(), right=carried)
        embedded = build.norm(f"{name}.input_layernorm", ops.Embed(name="model.embed_tokens", table=self.table))
        normed = build.norm(f"{name}.hidden_norm", x)
        assert first.mixer
        attended = first.mixer.mix(build, name, join([embedded, normed]))
        residual = normed if self._settings.get("norm_before_residual", bool) else x
        x = first.after_mixing(build, name, residual, attended, last=not others)
        for index, layer in enumerate(others, 1):
            x = layer.apply(build, f"model.layers.{index}", x, last=index == len(others))
        normed = build.norm("model.norm", x)
        return {LOGITS: self._logits(normed), CARRIED: normed if self._settings.get("norm_output", bool) else x}

    def _fused_states(self) -> Node:
        """Fuse the target's states, after normalising them together or one by one if the head has such norms."""
        features: list[Node] = list(self._state_inputs)
        if "model.input_norm.weight" in self._tensors:  # `speculators` never saves both kinds of norm
            return self._fuse(self._build.norm("model.input_norm", join(features)))
        if "model.fc_norm.0.weight" in self._tensors:
            features = [self._build.norm(f"model.fc_norm.{index}", x) for index, x in enumerate(features)]
        return self._fuse(join(features))
