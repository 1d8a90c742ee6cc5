"""SmolLM2-135M-Instruct, from the hub and as GGUF files, against transformers."""

import gguf
import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoTokenizer

from runtime_core import LLM, Tokenizer
from tests.support.convert import quantised, write_gguf
from tests.support.reference import PASSAGE, load_reference, mean_kl, reference_logits
from tests.support.sweeps import sweep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# llama.cpp's divergence on these files and this passage depends on the CPU: 0.0027 (Q8_0) and 0.0026 (Q4_0) with AVX2,
# and 0.0037 (Q8_0) with AVX-512. The benchmark compares the two on one machine.
LLAMA_CPP_KL = 0.0037


# Each outlives the module, which a worker may leave and come back to.
@pytest.fixture(scope="session")
def folder():
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="session")
def source(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session", params=sweep(["Q8_0", "Q4_0"], usually=["Q8_0"]))
def gguf_case(request, folder, source, tmp_path_factory):
    path = write_gguf(folder, tmp_path_factory.mktemp("real") / "model.gguf", encode=quantised(request.param))
    tokens = source.encode(PASSAGE)[:384]
    reference, kind = load_reference(folder), gguf.GGMLQuantizationType[request.param]
    for weight in reference.parameters():  # as the file has them, which transformers would take a minute to read
        if weight.ndim == 2:
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    return path, tokens, reference_logits(reference, tokens)


@pytest.fixture(scope="session")
def hub_case(folder, source):
    prompt = source.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    reference, tokens = load_reference(folder), source.encode(PASSAGE)[:384]
    answer = reference.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
    return prompt, answer, tokens, reference_logits(reference, tokens)


@pytest.mark.all_threads
def test_the_hub_model_answers_as_in_transformers(hub_case, backend):
    prompt, answer, tokens, expected = hub_case
    threads = 1 if backend == "numpy:CPU" else None  # the threads of BLAS spin for the core that another test holds
    with LLM(MODEL, device=backend, threads=threads) as llm:
        result = llm.chat(QUESTION, max_tokens=20)
        assert mean_kl(expected, llm.logits(tokens)) < 1e-4
    assert (result.token_ids, result.timings["prompt_n"]) == (answer, len(prompt))
    assert "Paris" in result.text


def test_a_gguf_file_is_as_accurate_as_in_llama_cpp(gguf_case, backend):
    path, tokens, expected = gguf_case
    with LLM(path, device=backend) as llm:
        logits = llm.logits(tokens)
        assert "Paris" in llm.chat(QUESTION, max_tokens=20).text
    assert mean_kl(expected, logits) <= 1.5 * LLAMA_CPP_KL
    assert np.mean(logits.argmax(axis=1) == expected.argmax(axis=1)) > 0.9


def test_a_gguf_vocabulary_gives_the_source_ids(gguf_case, folder):
    source = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")  # transformers 5 drops its rule for digits
    text = PASSAGE + "日本語 🦙‍🔥 l'été  \t\r\n\n 1234567 WE'LL<|im_end|>x"
    assert Tokenizer(gguf_case[0]).encode(text) == source.encode(text).ids
