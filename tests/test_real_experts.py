"""Granite 3.1 1B-A400M against transformers. It is a download of 2.7 GB, so `nox -s real_experts` runs this."""

import os

import huggingface_hub
import pytest
import torch
from transformers import AutoTokenizer

from runtime_core import LLM
from tests.support.convert import quantised, write_gguf
from tests.support.fixtures import EXACT
from tests.support.reference import PASSAGE, load_reference, load_with_weights_of, mean_kl, reference_logits

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

pytestmark = [
    pytest.mark.skipif(not os.environ.get("RUNTIME_CORE_TEST_REAL_EXPERTS"), reason="`nox -s real_experts` runs this"),
    pytest.mark.all_threads,
]


@pytest.fixture(scope="module")
def folder():
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def source(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def hub_case(folder, source):
    prompt = source.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    reference, tokens = load_reference(folder), source.encode(PASSAGE)[:128]
    answer = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :].tolist()
    return prompt, answer, tokens, reference_logits(reference, tokens)


@pytest.fixture(scope="module")
def gguf_case(folder, source, tmp_path_factory):
    path = write_gguf(folder, tmp_path_factory.mktemp("granite") / "model.gguf", encode=quantised("Q8_0"))
    tokens = source.encode(PASSAGE)[:128]
    return path, tokens, reference_logits(load_with_weights_of(folder, path), tokens)


def test_the_hub_model_answers_as_in_transformers(hub_case, exact):
    prompt, answer, tokens, expected = hub_case
    with LLM(MODEL, **exact) as llm:
        result = llm.chat(QUESTION, max_tokens=12)
        assert mean_kl(expected, llm.logits(tokens)) < 1e-6
    assert (result.token_ids, result.timings["prompt_n"]) == (answer, len(prompt))
    assert "Paris" in result.text


@pytest.mark.parametrize(("device", "cpu_moe"), [("cpu", False), ("openvino:CPU", False), ("openvino:CPU", True)])
def test_a_gguf_file_gives_transformers_logits(device, cpu_moe, gguf_case):
    path, tokens, expected = gguf_case
    with LLM(path, device=device, cpu_moe=cpu_moe, backend_options=EXACT["cpu"]) as llm:
        assert mean_kl(expected, llm.logits(tokens)) < 1e-6
