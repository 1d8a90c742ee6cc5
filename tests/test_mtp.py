"""A model's own MTP head: its logits, where it may lie, and what is said when it is missing or unused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime_core import LLM, ModelError, inspect
from runtime_core.cli import main
from tests.support.convert import write_gguf
from tests.support.families import FAMILIES, HYBRIDS, MIXTURES
from tests.support.mtp import add_head, first_chain, keep_only_the_head, make_predictable, reference_chain
from tests.support.sweeps import sweep
from tests.support.tiny import VOCAB_SIZE, edit_json, random_tokens, save_tiny

GREEDY = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
PROMPT = random_tokens(120)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("qwen"), **HYBRIDS["Qwen3.5"])
    return folder, add_head(folder)


@pytest.fixture(scope="module")
def qwen(saved):
    return saved[0]


@pytest.fixture(scope="module")
def apart(qwen, tmp_path_factory):
    """A folder with a GGUF file that lacks the head, and one that has nothing else."""
    folder = tmp_path_factory.mktemp("apart")
    write_gguf(qwen, folder / "mtp-model.gguf", edit=keep_only_the_head)
    write_gguf(save_tiny(tmp_path_factory.mktemp("plain"), **HYBRIDS["Qwen3.5"]), folder / "model.gguf")
    return folder


def assert_gives_the_references_logits(llm, saved, monkeypatch, prompt=PROMPT):
    assert llm.draft_strategy == "mtp"
    logits, tokens, guesses = first_chain(llm, prompt, monkeypatch)
    np.testing.assert_allclose(logits, reference_chain(*saved, tokens, guesses), atol=1e-3)


def test_a_chain_of_guesses_also_after_a_cached_prefix(saved, qwen, exact, monkeypatch):
    with LLM(qwen, draft="mtp", **exact) as llm:
        for prompt in (PROMPT, PROMPT[:-4] + random_tokens(9), [*PROMPT[:64], 3, 4], [*PROMPT[:96], 3, 4]):
            assert_gives_the_references_logits(llm, saved, monkeypatch, prompt)
        assert llm.generate(PROMPT, max_tokens=1).timings["cache_n"] >= 64


@pytest.mark.parametrize("where", ["the model's GGUF", "its own GGUF", "a GGUF for a folder", "a split"])
def test_wherever_the_head_lies(where, saved, qwen, apart, monkeypatch, tmp_path):
    model, options = {
        "the model's GGUF": (write_gguf(qwen, tmp_path / "model.gguf"), {"draft": "."}),
        "its own GGUF": (apart, {"draft": apart / "mtp-model.gguf"}),
        "a GGUF for a folder": (qwen, {"draft": apart / "mtp-model.gguf"}),
        "a split": (qwen, {"draft": qwen, "device": "numpy=3,cpu", "draft_device": "numpy"}),
    }[where]
    if where == "a split":
        pytest.importorskip("runtime_core_cpu")
        options["backend_options"] = {"activations": "f32", "kv_type": "f32"}
    with LLM(model, **{"device": "numpy"} | options) as llm:
        assert_gives_the_references_logits(llm, saved, monkeypatch)


def test_a_folder_whose_tensors_have_the_prefixes_of_other_writers(saved, qwen, monkeypatch, tmp_path):
    path = shutil.copytree(qwen, tmp_path / "model") / "model.safetensors"
    tensors = {
        name.replace("model.", "model." + 3 * "language_model.").replace("mtp.", "model.mtp."): values
        for name, values in load_file(path).items()
    }
    save_file(tensors | {"model.language_model.visual.merger.weight": np.zeros((2, 2), np.float32)}, path)
    with LLM(path.parent, draft="mtp", device="numpy") as llm:
        assert_gives_the_references_logits(llm, saved, monkeypatch)


@pytest.mark.parametrize("name", ["Qwen3.5 MoE", "Qwen3-Next", "GLM-4.5 with groups"])
def test_a_head_with_experts_is_the_same_in_gguf_and_changes_no_answer(name, monkeypatch, tmp_path):
    add_head(folder := save_tiny(tmp_path / "model", **(HYBRIDS | MIXTURES)[name]))
    chains = []
    for model in (folder, write_gguf(folder, tmp_path / "model.gguf")):
        with LLM(model, draft="mtp", device="numpy") as llm:
            chains.append(first_chain(llm, PROMPT, monkeypatch)[0])
            plain, drafted = (llm.generate([5, 6], **GREEDY, num_assistant_tokens=n).token_ids for n in (0, 2))
            assert plain == drafted
    np.testing.assert_allclose(*chains, atol=1e-3)


@pytest.mark.parametrize(
    "name", sweep(["GLM-4.7-Flash", "DeepSeek-V3", "Nemotron 3 Nano"], usually=["GLM-4.7-Flash", "Nemotron 3 Nano"])
)
def test_a_head_with_latent_attention_or_of_two_layers(name, monkeypatch, tmp_path):
    head = add_head(folder := save_tiny(tmp_path / "model", **FAMILIES[name]))
    model = write_gguf(folder, tmp_path / "model.gguf") if name == "GLM-4.7-Flash" else folder
    with LLM(model, draft="mtp", device="numpy") as llm:
        assert_gives_the_references_logits(llm, (folder, head), monkeypatch)
        plain, drafted = (llm.generate([5, 6], **GREEDY, num_assistant_tokens=n).token_ids for n in (0, 2))
    assert plain == drafted


@pytest.mark.parametrize("weights", [{"from_embedding": 2, "from_state": -1}, {"from_embedding": -1, "from_state": 2}])
def test_a_right_head_is_always_accepted_and_tunes_its_own_depth(weights, qwen, tmp_path):
    make_predictable(folder := shutil.copytree(qwen, tmp_path / "model"), **weights)
    prompts = [PROMPT, [5], [*PROMPT[:-3], 9]]
    with LLM(write_gguf(folder, tmp_path / "model.gguf"), draft="mtp", device="numpy") as llm:
        for depth in ({"num_assistant_tokens": 5}, {}):
            for prompt, result in zip(prompts, llm.generate_batch(prompts, **GREEDY, **depth), strict=True):
                assert result.token_ids == [(prompt[-1] + step) % VOCAB_SIZE for step in range(1, 41)]
                assert result.timings["draft_n_accepted"] == result.timings["draft_n"] >= (30 if depth else 1)


def test_sampling_and_a_schema_give_what_they_give_without_the_head(qwen):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    with LLM(qwen, draft="mtp", device="numpy") as llm:
        for options in ({"temperature": 1, "seed": 3}, {"response_format": wanted}):
            plain, drafted = (llm.generate(PROMPT, max_tokens=60, num_assistant_tokens=n, **options) for n in (0, 3))
            assert (drafted.text, drafted.timings["draft_n"] > 0) == (plain.text, True)
    assert json.loads(drafted.text)["a"] in (True, False)


def test_an_unused_head_is_mentioned_in_one_line(qwen, apart, caplog):
    assert inspect(qwen)["draft_strategy"] == "mtp"
    for model, draft in ((qwen, None), (qwen, "mtp"), (apart, None)):
        LLM(model, draft=draft, device="numpy").close()
    assert [record.message for record in caplog.records] == [
        "this model has an MTP head that is not in use; draft='mtp' (--draft mtp) may speed it up"
    ]


@pytest.mark.parametrize("draft", ["mtp", "."])
def test_a_missing_head_is_named(draft, apart, tiny_copy, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=r"model\.gguf has no MTP head.*--draft .*mtp-model\.gguf"):
        LLM(apart / "model.gguf", draft=draft)
    monkeypatch.chdir(tiny_copy)  # the model's own folder
    edit_json(tiny_copy / "config.json", mtp_num_hidden_layers=1)
    with pytest.raises(ModelError, match="has no MTP head, though its settings declare one"):
        LLM(tiny_copy, draft=draft)


def test_a_dot_is_the_current_folder_if_that_has_another_model(tiny, tiny_copy, monkeypatch):
    monkeypatch.chdir(tiny_copy)
    with LLM(tiny, draft=".", device="numpy") as llm:
        assert llm.draft_strategy == "model"


def test_another_model_with_a_head_of_its_own_drafts_as_a_model_and_its_head_alone_is_refused(qwen, apart, tmp_path):
    larger = save_tiny(tmp_path, **HYBRIDS["Qwen3.5"], hidden_size=96)
    with LLM(larger, draft=qwen, device="numpy") as llm:
        assert llm.draft_strategy == "model"
    with pytest.raises(ModelError, match="made for a width of 64, and not 96"):
        LLM(larger, draft=apart / "mtp-model.gguf")


def test_a_heads_own_file_cannot_answer_alone(apart):
    with pytest.raises(ModelError, match="is a draft, and cannot answer alone"):
        LLM(apart / "mtp-model.gguf")


def test_the_command_line_takes_openvino_model_servers_spelling(qwen, capsys):
    assert main(["run", str(qwen), "--draft_model_path", ".", "--device", "numpy", "-p", "a", "-n", "3", "--json"]) == 0
    assert "draft_n" in json.loads(capsys.readouterr().out)["timings"]
