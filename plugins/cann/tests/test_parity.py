"""Tiny random models give transformers' logits, to the rounding of 16 bits."""

import numpy as np
import pytest

from runtime_core import LLM, DeviceError
from runtime_core.testing.subject import expect_close
from tests.support.families import FAMILIES, NEWER_FAMILIES, ONLY_IN_FOLDERS

TOKENS = np.random.default_rng(0).integers(3, 384, 140).tolist()
TOLERANCES = {"f16": 0.01, "bf16": 0.08}  # of a row's size


@pytest.mark.parametrize("graphs", ["on", "off"])
@pytest.mark.parametrize(("source", "precision"), [("tiny", "f16"), ("tiny_gguf", "f16"), ("tiny", "bf16")])
def test_logits(npu, request, tiny_reference, source, graphs, precision):
    from tests.support.reference import reference_logits

    wanted, options = reference_logits(tiny_reference, TOKENS), {"graphs": graphs, "precision": precision}
    for step_tokens in (1, 8, 140):
        model = request.getfixturevalue(source)
        with LLM(model, device="cann", max_step_tokens=step_tokens, backend_options=options) as llm:
            errors = np.linalg.norm(llm.logits(TOKENS) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
            replays = llm.stats()["graph_cache"]["hits"]
        assert errors.max() < TOLERANCES[precision]
        assert bool(replays) == (graphs == "on" and step_tokens < 140)


@pytest.mark.parametrize("name", ["Qwen2.5 with YaRN", "Qwen3", "Gemma 3", "Phi-3 with a window", *NEWER_FAMILIES])
def test_other_families(npu, name, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.convert import write_gguf
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import save_tiny

    model, tokens = save_tiny(tmp_path, **(FAMILIES | ONLY_IN_FOLDERS)[name]), 3 * TOKENS
    wanted = reference_logits(load_reference(model), tokens)
    for source in (model, write_gguf(model, tmp_path / "model.gguf")) if name in NEWER_FAMILIES else (model,):
        with LLM(source, device="cann", ctx_size=512, max_step_tokens=16) as llm:
            errors = np.linalg.norm(llm.logits(tokens) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        assert errors.max() < 0.02  # as in the conformance suite; YaRN sharpens attention, and with it the rounding


def test_experts_are_refused_by_name_or_left_to_the_cpu(npu, tmp_path):
    """Every expert is active, so that rounding to 16 bits cannot change the choice."""
    pytest.importorskip("transformers")
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import random_tokens, save_tiny

    model, tokens = save_tiny(tmp_path, model_type="mixtral", num_local_experts=2), random_tokens(30)
    with pytest.raises(DeviceError, match=r"\(SoftmaxRouter\); run the experts on the CPU with cpu_moe"):
        LLM(model, device="cann")
    with LLM(model, device="cann", cpu_moe=True, ctx_size=256, max_step_tokens=4) as llm:
        expect_close(llm.logits(tokens), reference_logits(load_reference(model), tokens), 0.02, "logits")
        assert llm.stats()["devices"]["cann:0"]["graph_cache"]["hits"] > 0
