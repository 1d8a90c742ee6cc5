"""Batching, the prefix cache, schemas and every kind of draft, on a model with experts."""

import json

import numpy as np
import pytest

from runtime_core import LLM
from tests.support.families import MIXTURES
from tests.support.head_files import TARGET, save_folder, save_target, target_tensors
from tests.support.heads import assert_matches, save_draft
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import random_tokens, save_tiny

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
PROMPTS = [random_tokens(70), random_tokens(9) * 3, [5]]


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("glm"), **MIXTURES["GLM-4.5 with groups"])


@pytest.fixture(scope="module")
def answers(glm):
    reference, answers = load_reference(glm), []
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(12):
            tokens.append(int(reference_logits(reference, tokens)[-1].argmax()))
        answers.append(tokens[len(prompt) :])
    return answers


def test_a_batch_the_prefix_cache_and_a_schema_share_one_graph(glm, answers, exact):
    with LLM(glm, **exact) as llm:
        assert [result.token_ids for result in llm.generate_batch(PROMPTS, **GREEDY)] == answers
        again = llm.generate(PROMPTS[0], **GREEDY)
        assert (again.token_ids, again.timings["cache_n"] >= 64) == (answers[0], True)
        schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
        wanted = {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}},
        }
        text = llm.generate(PROMPTS[1], response_format=wanted, max_tokens=60).text
        assert json.loads(text)["a"] in (True, False)
        assert llm.stats()["graph_cache"]["compiles"] == 1


@pytest.mark.parametrize("draft", ["ngram", "itself", "a dense model"])
def test_a_draft_changes_no_answer(draft, glm, answers, tiny, exact):
    with LLM(glm, draft={"itself": glm, "a dense model": tiny}.get(draft, draft), **exact) as llm:
        results = llm.generate_batch(PROMPTS, num_assistant_tokens=3, **GREEDY)
        assert [result.token_ids for result in results] == answers
        counts = llm.stats()["draft"]
    assert counts["drafted"] > 0
    assert (counts["accepted"] == counts["drafted"]) == (draft == "itself")


def test_the_tuner_starts_from_the_cost_of_the_models_experts(tiny, tmp_path):
    def first_guess(model):
        with LLM(model, device="numpy", draft="ngram") as llm:
            return llm._worker.post(lambda engine: engine._speculator._costs._verify_cost).result()

    experts = save_tiny(tmp_path, model_type="mixtral", intermediate_size=512)  # two of eight, and 84% of a step
    assert (first_guess(tiny), first_guess(experts)) == (0.15, pytest.approx(0.75 * 0.84, abs=0.03))


def test_a_draft_with_experts_on_a_card_without_them(glm, answers, probe):
    """The draft follows the model's head to the card, so its experts must follow the model's to the CPU."""
    probe.refuses = lambda node: type(node).__name__ == "Experts"
    with LLM(glm, device="probe", cpu_moe=True, draft=glm) as llm:
        assert llm.generate(PROMPTS[0], num_assistant_tokens=3, **GREEDY).token_ids == answers[0]


@pytest.mark.parametrize(("case", "settings"), [("eagle3", {}), ("dflash2", {"cpu_moe": 5})])
def test_a_head_reads_the_same_layers_as_of_a_dense_model(case, settings, tmp_path):
    """Each expert is a copy of the dense target's MLP, so the head must give the logits that were recorded for it."""
    tensors = {}
    for name, values in target_tensors().items():
        if ".mlp." not in name:
            tensors[name] = values
            continue
        tensors |= {name.replace(".mlp.", f".mlp.experts.{expert}."): values for expert in range(3)}
        tensors[name.partition(".mlp.")[0] + ".mlp.gate.weight"] = np.eye(3, 64, dtype=np.float32)
    config = TARGET | {"model_type": "mixtral", "num_local_experts": 3}
    target = save_folder(tmp_path / "mixtral", config, tensors)
    (save_target(tmp_path / "dense") / "tokenizer.json").rename(target / "tokenizer.json")
    with LLM(target, draft=save_draft(tmp_path, case), device="numpy", **settings) as llm:
        assert_matches(llm, case, 1e-4)
