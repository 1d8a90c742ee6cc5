"""The NPU's route, forced on the CPU."""

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core_openvino.vendor import ov
from tests.support.reference import reference_logits
from tests.support.tiny import random_tokens

STATIC = {"shapes": "static", "activations": "f32", "kv_type": "f32"}
GREEDY = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("device", ["openvino:CPU", "numpy=1,openvino:CPU", "openvino:CPU=1,numpy"])
def test_it_matches_transformers(device, tiny, tiny_reference):
    tokens, prompts = random_tokens(300), [random_tokens(length) for length in (1, 129, 40)]
    with LLM(tiny, device=device, backend_options=STATIC) as llm:
        np.testing.assert_allclose(llm.logits(tokens), reference_logits(tiny_reference, tokens), atol=5e-4)
        for prompt, result in zip(prompts, llm.generate_batch(prompts, **GREEDY), strict=True):
            logits = reference_logits(tiny_reference, prompt + result.token_ids)[len(prompt) - 1 : -1]
            np.testing.assert_allclose(logits[range(20), result.token_ids], logits.max(axis=1), atol=5e-4)


@pytest.mark.usefixtures("empty_cache")
def test_two_static_models_of_public_operations_which_only_a_new_context_rebuilds(tiny, monkeypatch):
    models, compile_model = [], ov.Core.compile_model
    monkeypatch.setattr(
        ov.Core, "compile_model", lambda *given: models.append(given[1].clone()) or compile_model(*given)
    )
    with LLM(tiny, device="openvino:CPU", ctx_size=400, backend_options=STATIC | {"pool": "buffer"}) as llm:
        answers, compiles = [], []
        for context in (400, 400, 300):
            llm.reset(ctx_size=context)
            answers.append(llm.generate(random_tokens(250), **GREEDY).token_ids)  # KV moves in mid-answer
            compiles.append((len(models), llm.stats()["graph_cache"]["compiles"]))
    assert compiles == [(2, 2), (2, 2), (4, 4)]
    assert answers[0] == answers[1] == answers[2]
    for model in models:
        assert not model.is_dynamic()
        assert all(node.get_type_info().version_id.startswith("opset") for node in model.get_ops())
