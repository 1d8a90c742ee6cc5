"""Compares a real model's logits with those of transformers in float32."""

import numpy as np

from benchmarks.accelerator.plan import OURS, TRANSFORMERS, Model
from runtime_core import LLM, Tokenizer

_TOKENS = 384


class Accuracy:
    def __init__(self, model: Model, device: str, backend_options: dict[str, object]) -> None:
        self._model = model
        self._device = device
        self._options = backend_options

    def divergences(self) -> dict[str, float]:
        """Each runtime's mean KL divergence in nats. Ours runs in steps of 8 tokens, which take decode's kernels."""
        import torch

        from benchmarks.accelerator import peer
        from tests.support.reference import PASSAGE, mean_kl

        tokens = Tokenizer(self._model.name).encode(PASSAGE)[:_TOKENS]

        def theirs(device: str, dtype: torch.dtype) -> np.ndarray:
            model = peer.load(self._model, device, dtype)
            return model(torch.tensor([tokens], device=device)).logits[0].float().cpu().numpy()

        settings = {"device": self._device, "backend_options": self._options, "ctx_size": _TOKENS + 1}
        with LLM(self._model.name, max_step_tokens=8, **settings) as llm:
            logits = {OURS.name: llm.logits(tokens)}
        logits[TRANSFORMERS.name] = theirs(peer.torch_device(self._device), torch.float16)
        exact = theirs("cpu", torch.float32)
        return {name: mean_kl(exact, found) for name, found in logits.items()}
