"""The runtimes that the CUDA benchmark compares.

Each has `generate(prompts, count)`, which returns the seconds to the first token, and `logits(tokens)`.
"""

import contextlib
import inspect
import time
from functools import partial

from runtime_core import LLM, Tokenizer
from runtime_core.scheduler import choose_device

OURS = "graphs"
TORCH_DEVICE = "cuda:0"


class Ours(contextlib.AbstractContextManager):
    def __init__(self, model, context, *, graphs):
        settings = {"device": "cuda:0", "ctx_size": context, "backend_options": {"graphs": graphs}}
        self._load = partial(LLM, model, prefix_cache_tokens=0, **settings)
        self._held = contextlib.ExitStack()
        self._llm = None

    def generate(self, prompts, count):
        self._llm = self._llm or self._held.enter_context(self._load())
        results = self._llm.generate_batch(prompts, max_tokens=count, temperature=0, ignore_eos=True)
        return max(result.timings["prompt_ms"] for result in results) / 1000

    def logits(self, tokens):
        """Compute the logits in steps of eight tokens, so that the accuracy measured is that of decode's kernels."""
        with self._load(max_step_tokens=8) as llm:
            return llm.logits(tokens)

    def __exit__(self, *_):
        self._held.close()


class Transformers(contextlib.AbstractContextManager):
    """Runs transformers' model in a bare loop, which is quicker than its own `generate`."""

    def __init__(self, model, context):
        import torch
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float16).to(TORCH_DEVICE).eval()
        self._model.requires_grad_(False)
        self._tensor = partial(torch.tensor, device=TORCH_DEVICE)

    def generate(self, prompts, count):
        from transformers import DynamicCache

        renamed = "cache" in inspect.signature(self._model.forward).parameters
        cache = {"cache" if renamed else "past_key_values": DynamicCache(config=self._model.config)}
        started = time.perf_counter()
        tokens = self._tensor(prompts)
        times = []
        for _ in range(count):
            tokens = self._model(tokens, use_cache=True, logits_to_keep=1, **cache).logits.argmax(dim=-1)
            tokens.tolist()  # wait for the token, as a streaming server must
            times.append(time.perf_counter())
        return times[0] - started

    def logits(self, tokens):
        return self._model(self._tensor([tokens])).logits[0].float().cpu().numpy()

    def __exit__(self, *_):
        del self._model


CONTENDERS = {OURS: partial(Ours, graphs="on"), "no graphs": partial(Ours, graphs="off"), "transformers": Transformers}


def peak_bandwidth():
    """Return the GPU's name and its theoretical bandwidth in bytes a second, at two transfers for each clock."""
    name = choose_device("cuda:0").device.name
    from runtime_core_cuda.vendor.discovery import attribute

    return name, 2 * 1000 * attribute(0, "MEMORY_CLOCK_RATE") * attribute(0, "GLOBAL_MEMORY_BUS_WIDTH") / 8


def reference(model):
    """Return a passage's tokens, their float32 logits, the weight bytes that a step reads, and the vocabulary size."""
    import torch

    from tests.support.reference import PASSAGE, load_reference, reference_logits

    tokens = Tokenizer(model).encode(PASSAGE)[:384]
    loaded = load_reference(model)
    nbytes = sum(2 * module.weight.numel() for module in loaded.modules() if isinstance(module, torch.nn.Linear))
    return tokens, reference_logits(loaded, tokens), nbytes, loaded.config.vocab_size
