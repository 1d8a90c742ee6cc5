"""transformers in float16, in a bare loop, which is quicker than its own `generate`. Importing this takes seconds."""

import inspect
import time

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config, StaticCache

from benchmarks.accelerator.contenders import Runtime
from benchmarks.accelerator.plan import Case, Model


def load(model: Model, device: str, dtype: torch.dtype = torch.float16) -> torch.nn.Module:
    """Load a real model, or make a dense one of the same shape with transformers' own random weights."""
    if not (shape := model.shape):
        loaded = AutoModelForCausalLM.from_pretrained(model.name, dtype=dtype).to(device)
    else:
        config = Qwen3Config(
            num_hidden_layers=shape.layers,
            hidden_size=shape.width,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_size,
            intermediate_size=shape.hidden_width,
            vocab_size=shape.vocab_size,
            tie_word_embeddings=shape.tied,
        )
        with torch.device(device):
            loaded = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return loaded.eval().requires_grad_(False)


def torch_device(device: str) -> str:
    backend, _, index = device.partition(":")
    if backend == "cann":
        import torch_npu  # noqa: F401  # it registers the device

        return f"npu:{index}"
    return device if backend == "cuda" else "cpu"


class Transformers(Runtime):
    """If `compiled`, prefill compiles one layer for all, and decode compiles the whole model into a CUDA graph."""

    def __init__(self, model: Model, device: str, *, compiled: bool) -> None:
        super().__init__()
        self._device = torch_device(device)
        self._model = self._decode = load(model, self._device)
        self._compiled = compiled
        self._static_caches: dict[Case, StaticCache] = {}
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if renamed else "past_key_values"
        self.vocab_size = self._model.config.vocab_size
        if compiled:
            self._decode = torch.compile(self._model, mode="reduce-overhead", dynamic=False)
            for layer in self._model.model.layers:
                layer.compile(dynamic=False)

    @torch.no_grad()
    def _time(self, case: Case, prompts: list[list[int]]) -> float:
        tokens = torch.tensor(prompts, device=self._device)
        if not case.steps:  # with a cache, each layer would be compiled apart for its index
            started = time.perf_counter()
            self._step(self._model, tokens, use_cache=False)
            return time.perf_counter() - started
        cache = {"use_cache": True, self._cache_keyword: self._empty_cache(case)}
        with torch.compiler.set_stance("force_eager"):
            tokens = self._step(self._model, tokens, **cache)
        started = time.perf_counter()
        for _ in range(case.steps):
            tokens = self._step(self._decode, tokens, **cache)
        return time.perf_counter() - started

    def _step(self, model: torch.nn.Module, tokens: torch.Tensor, **cache: object) -> torch.Tensor:
        tokens = model(tokens, logits_to_keep=1, **cache).logits.argmax(dim=-1)
        tokens.tolist()  # wait for the token, as a streaming server must
        return tokens

    def _empty_cache(self, case: Case) -> DynamicCache | StaticCache:
        config = self._model.config
        if not self._compiled:
            return DynamicCache(config=config)
        if case not in self._static_caches:  # a CUDA graph holds its address
            self._static_caches[case] = StaticCache(config=config, max_cache_len=case.prompt + case.steps)
        self._static_caches[case].reset()
        return self._static_caches[case]
