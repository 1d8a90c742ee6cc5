"""EAGLE-3. Row i pairs the target's states at i with token i + 1, and predicts token i + 2."""

from runtime_core.drafts.heads.head import Head, join
from runtime_core.graph import LOGITS, Node, ops

CARRIED = "carried"  # a row's own state: an output, and the next row's input where the target has no states yet


class Eagle3(Head):
    def _usual_layers(self, target_layers: int) -> list[int]:
        return [2, target_layers // 2, target_layers - 3]

    def _outputs(self) -> dict[str, Node]:
        build, (first, *others), name = self._build, self._config.layers, "model.layers.0"
        x: Node = ops.Add(name="feature", left=self._fused(), right=ops.Input(name=CARRIED, columns=self._config.width))
        embedded = build.norm(f"{name}.input_layernorm", ops.Embed(name="model.embed_tokens", table=self.table))
        normed = build.norm(f"{name}.hidden_norm", x)
        attended = first.mixer.mix(build, name, join([embedded, normed]))
        residual = normed if self._settings.get("norm_before_residual", bool) else x
        x = first.after_mixing(build, name, residual, attended, last=not others)
        for index, layer in enumerate(others, 1):
            x = layer.apply(build, f"model.layers.{index}", x, last=index == len(others))
        normed = build.norm("model.norm", x)
        return {LOGITS: self._logits(normed), CARRIED: normed if self._settings.get("norm_output", bool) else x}

    def _fused(self) -> Node:
        features: list[Node] = list(self._features)
        if "model.input_norm.weight" in self._tensors:  # speculators never has both
            return self._fuse(self._build.norm("model.input_norm", join(features)))
        if "model.fc_norm.0.weight" in self._tensors:
            features = [self._build.norm(f"model.fc_norm.{index}", x) for index, x in enumerate(features)]
        return self._fuse(join(features))
