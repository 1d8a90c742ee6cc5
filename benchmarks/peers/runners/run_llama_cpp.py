"""Runs the workload on llama.cpp's C API, since llama-cpp-python's own loop is slower and runs only one sequence."""

import time

import llama_cpp as llama
import numpy as np
from workload import main

_CHUNK = 512


class LlamaCpp:
    def __init__(self, job, context):
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(job["model"].encode(), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx = context
        settings.n_seq_max = 8
        settings.kv_unified = True
        settings.n_threads = settings.n_threads_batch = job["threads"]
        settings.flash_attn_type = int(job.get("flash_attention", True))
        if job.get("settings") == {"kv_type": "q8_0"}:
            settings.type_k = settings.type_v = llama.GGML_TYPE_Q8_0
        self._context = llama.llama_init_from_model(model, settings)
        self._vocabulary = llama.llama_model_get_vocab(model)
        self._vocab_size = llama.llama_vocab_n_tokens(self._vocabulary)
        self._batch = llama.llama_batch_init(_CHUNK, 0, 1)

    def first_token(self, text):
        tokens = (llama.llama_token * 64)()
        data = text.encode()
        self.generate([tokens[: llama.llama_tokenize(self._vocabulary, data, len(data), tokens, 64, True, True)]], 1)

    def generate(self, prompts, count):
        started = time.perf_counter()
        length = len(prompts[0])
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        entries = [
            (token, at, s, at == length - 1) for s, prompt in enumerate(prompts) for at, token in enumerate(prompt)
        ]
        rows = [row for start in range(0, len(entries), _CHUNK) for row in self._step(entries[start : start + _CHUNK])]
        best = [int(row.argmax()) for row in rows]
        to_first = time.perf_counter() - started
        for at in range(length, length + count - 1):
            best = [int(row.argmax()) for row in self._step([(token, at, s, True) for s, token in enumerate(best)])]
        return to_first

    def logits(self, tokens):
        return np.stack(self._step([(token, at, 0, True) for at, token in enumerate(tokens)]))

    def _step(self, entries):
        """Decode one batch and return the wanted logits. An entry is (token, position, sequence, wants logits)."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, entry in enumerate(entries):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = entry
            batch.n_seq_id[i] = 1
        assert llama.llama_decode(self._context, batch) == 0
        pointers = (llama.llama_get_logits_ith(self._context, i) for i, entry in enumerate(entries) if entry[3])
        return [np.ctypeslib.as_array(pointer, (self._vocab_size,)) for pointer in pointers]


main(LlamaCpp)
