"""Adapters give peft's logits in any pair of formats, share steps, and never share KV."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageTextToText

import runtime_core
from runtime_core import LLM, ModelError, OptionError, UnsupportedError
from runtime_core.cli import main
from tests.support.adapters import save_adapter, write_gguf_adapter
from tests.support.convert import quantised, write_gguf
from tests.support.families import FAMILIES
from tests.support.mtp import add_head
from tests.support.reference import log_softmax, mean_kl, reference_logits
from tests.support.servers import in_a_thread, with_models
from tests.support.sweeps import sweep
from tests.support.tiny import edit_json, random_tokens, save_tiny
from tests.support.vision import SEEING, asking, picture, save_seeing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = random_tokens(70)
CHAT = [{"role": "user", "content": "Hi"}]
GREEDY = {"max_tokens": 5, "ignore_eos": True, "temperature": 0}
WEIGHTS = "adapter_model.safetensors"


class Saved(NamedTuple):
    folder: Path
    model: Any
    logits: np.ndarray


def saved(base, folder, **config):
    model = save_adapter(base, folder, **config)
    return Saved(folder, model, reference_logits(model, TOKENS))


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    return saved(tiny, tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def narrow(tiny, tmp_path_factory):
    """Its modules differ in rank and alpha, and include the head."""
    patterns = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.1\..*q_proj": 2}, "use_rslora": True}
    modules = ["q_proj", "v_proj", "up_proj", "lm_head"]
    return saved(tiny, tmp_path_factory.mktemp("narrow"), seed=1, r=16, target_modules=modules, **patterns)


@pytest.fixture(scope="module")
def both(wide, narrow):
    return {"wide": wide.folder, "narrow": narrow.folder}


@pytest.fixture
def copy(wide, tmp_path):
    return shutil.copytree(wide.folder, tmp_path / "adapter")


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=5e-4)


def test_each_adapter_and_the_base_give_their_own_logits(tiny, tiny_reference, wide, narrow, both, exact):
    base = reference_logits(tiny_reference, TOKENS)
    assert min(np.abs(each.logits - base).mean() for each in (wide, narrow)) > 0.1
    with LLM(tiny, lora=both, max_step_tokens=37, **exact) as llm:
        assert llm.adapters == {"wide": 1, "narrow": 1}
        for name, expected in (("wide", wide.logits), (None, base), ("narrow", narrow.logits)):
            assert_close(llm.logits(TOKENS, lora=name), expected)


@pytest.mark.parametrize(
    "name", sweep(FAMILIES, usually=["Phi-4-mini", "Qwen3.5", "Gemma 4 E2B", "Granite 4 H", "DeepSeek-V3", "LFM2"])
)
def test_a_family_from_a_folder_and_from_gguf(name, tmp_path):
    folder = save_tiny(tmp_path / "base", **FAMILIES[name])
    adapter = saved(folder, tmp_path / "adapter")
    on_cpu = {"device": "cpu", "backend_options": {"activations": "f32", "kv_type": "f32"}}
    for base, options in ((folder, {"device": "numpy"}), (write_gguf(folder, tmp_path / "base.gguf"), on_cpu)):
        with LLM(base, lora={"a": adapter.folder}, ctx_size=256, **options) as llm:
            assert_close(llm.logits(TOKENS, last=50, lora="a"), adapter.logits[-50:])


def test_every_pair_of_formats(tiny, wide, tmp_path):
    adapters = {"peft": wide.folder, "gguf": write_gguf_adapter(wide.folder, tmp_path / "adapter.gguf")}
    adapters["by its file"] = wide.folder / WEIGHTS
    for base in (tiny, write_gguf(tiny, tmp_path / "base.gguf")):
        with LLM(base, lora=adapters, device="numpy") as llm:
            for name in adapters:
                assert_close(llm.logits(TOKENS, lora=name), wide.logits)


def test_scales_and_a_mix(tiny, wide, both, exact, tmp_path):
    model = save_adapter(tiny, tmp_path)
    model.load_adapter(both["narrow"], "narrow")
    model.base_model.set_adapter(["default", "narrow"])
    for module in model.modules():
        if "default" in getattr(module, "lora_A", ()):
            module.scaling["default"] *= -0.5
    expected = reference_logits(model.eval(), TOKENS)
    with LLM(tiny, lora=both | {"wide": (wide.folder, -0.5)}, **exact) as llm:
        assert_close(llm.logits(TOKENS, lora=["wide", "narrow"]), expected)
        assert_close(llm.logits(TOKENS, lora={"wide": 1}), wide.logits)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_quantised_base(kind, tiny, wide, backend, tmp_path):
    """Against peft over the same rounded weights, with the backend's usual arithmetic."""
    model = save_adapter(tiny, tmp_path / "adapter")
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "lora_" not in name:
            blocks, stored_type = quantised(kind)(name, weight.detach().numpy())
            weight.data = torch.from_numpy(gguf.dequantize(blocks, stored_type))
    path = write_gguf(tiny, tmp_path / "base.gguf", encode=quantised(kind))
    with LLM(path, lora={"a": wide.folder}, device=backend) as llm:
        expected = reference_logits(model, TOKENS)
        assert mean_kl(expected, llm.logits(TOKENS, lora="a")) < 0.004 < 0.1 < mean_kl(expected, llm.logits(TOKENS))


def test_requests_share_steps_and_a_graph_but_no_kv(tiny, tiny_reference, wide, narrow, both, exact):
    references = {None: tiny_reference, "wide": wide.model, "narrow": narrow.model}
    with LLM(tiny, lora=both, **exact) as llm:
        for name in references:
            assert llm.generate(TOKENS, lora=name, **GREEDY).timings["cache_n"] == 0
        assert llm.generate(TOKENS, lora={"wide": 0.5}, **GREEDY).timings["cache_n"] == 0
        assert llm.generate(TOKENS, lora={"wide": 0}, **GREEDY).timings["cache_n"] > 0
        before = llm.stats()
        results = llm._results([llm._prepare(TOKENS, GREEDY | {"lora": name, "logprobs": 0}) for name in references])
        after = llm.stats()
    assert after["steps"]["count"] - before["steps"]["count"] == GREEDY["max_tokens"]
    assert after["graph_cache"]["compiles"] == before["graph_cache"]["compiles"]
    for reference, result in zip(references.values(), results, strict=True):
        assert result.timings["cache_n"] > 0
        expected = log_softmax(reference_logits(reference, TOKENS + result.token_ids))[len(TOKENS) - 1 : -1]
        assert_close([each.logprob for each in result.logprobs], expected.max(axis=1))


def test_a_split_and_a_draft(tiny, wide, exact):
    with LLM(tiny, lora={"a": wide.folder}, draft=tiny, **exact | {"device": f"{exact['device']},numpy"}) as llm:
        tokens = llm.generate(TOKENS, lora="a", num_assistant_tokens=3, **GREEDY).token_ids
    assert tokens == reference_logits(wide.model, TOKENS + tokens)[len(TOKENS) - 1 : -1].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_dora": True}, "DoRA"),
        ({"alora_invocation_tokens": [3]}, "activated LoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
    ],
)
def test_another_kind_is_refused_by_name(setting, named, tiny, copy):
    edit_json(copy / "adapter_config.json", **setting)
    with pytest.raises(UnsupportedError, match=named):
        LLM(tiny, lora={"a": copy})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"modules_to_save": ["lm_head"]}, "copy of 'lm_head"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
def test_whatever_else_was_trained_is_refused_by_name(config, named, tiny, tmp_path):
    save_adapter(tiny, tmp_path, **config)
    with pytest.raises(UnsupportedError, match=named):
        LLM(tiny, lora={"a": tmp_path})


@pytest.mark.parametrize(
    ("shape", "cause"),
    [({"intermediate_size": 64}, "_proj.weight' as"), ({"num_hidden_layers": 1}, "layers.1.* the model lacks")],
)
def test_an_adapter_for_another_base(shape, cause, wide, tmp_path):
    with pytest.raises(ModelError, match=f"does not fit .*{cause}.*trained on, '"):
        LLM(save_tiny(tmp_path, **shape), lora={"a": wide.folder})


def test_files_that_are_no_whole_adapter(tiny, tiny_gguf, copy, tmp_path):
    def refusal(model, **options):
        with pytest.raises(ModelError) as caught:
            LLM(model, **options)
        return str(caught.value)

    qwen = write_gguf_adapter(copy, tmp_path / "qwen.gguf", architecture="qwen3")
    assert "it is for a 'qwen3'" in refusal(tiny, lora={"a": qwen})
    assert "is not an adapter" in refusal(tiny, lora={"a": tiny_gguf})
    assert "has no adapter_config.json" in refusal(tiny, lora={"a": tiny})
    assert "does not exist" in refusal(tiny, lora={"a": tmp_path / "absent"})
    assert all("is an adapter, and no model" in refusal(each) for each in (copy, qwen))
    tensors = load_file(copy / WEIGHTS)
    name, values = tensors.popitem()
    for others, cause in (({}, "lacks two matrices"), ({name: values * np.nan}, "NaN")):
        save_file(tensors | others, copy / WEIGHTS)
        assert cause in refusal(tiny, lora={"a": copy})
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    assert "pickled" in refusal(tiny, lora={"a": copy})


def test_wrong_options(tiny, both):
    with pytest.raises(OptionError, match="a dict from names"):
        LLM(tiny, lora=both["wide"])
    with pytest.raises(OptionError, match="the scale of a is nan"):
        LLM(tiny, lora={"a": (both["wide"], float("nan"))})
    with LLM(tiny, device="numpy", lora=both) as llm, pytest.raises(OptionError, match="did you mean 'wide'"):
        llm.generate("Hi", lora="wid")
    with LLM(tiny, device="numpy") as llm, pytest.raises(OptionError, match="none is loaded"):
        llm.generate("Hi", lora="wide")


@pytest.fixture(scope="module")
def texts(tiny, both):
    """The answer of each choice to one chat."""
    choices = {"base": None, "wide": "wide", "narrow": "narrow", "half": {"wide": 0.5}}
    with LLM(tiny, device="numpy", lora=both) as llm:
        texts = {name: llm.chat(CHAT, lora=lora, **GREEDY).text for name, lora in choices.items()}
    assert len(set(texts.values())) == len(texts)
    return texts


def test_the_command_applies_its_adapters(tiny, wide, texts, capfd):
    command = ["run", str(tiny), "-p", "Hi", "-n", "5", "--ignore-eos", "--device", "numpy", "--json"]
    for flags, name in ((["--lora", str(wide.folder)], "wide"), (["--lora-scaled", f"a={wide.folder}:0.5"], "half")):
        assert main([*command, *flags]) == 0
        assert json.loads(capfd.readouterr().out)["text"] == texts[name]


def test_a_request_picks_an_adapter(tiny, both, texts):
    def ask(path="/v1/chat/completions", **fields):
        return server.ask(path, {"messages": CHAT, **GREEDY, **fields}).json()

    def text(**fields):
        return ask(**fields)["choices"][0]["message"]["content"]

    with LLM(tiny, device="numpy", lora=both) as llm, in_a_thread(llm, defaults={"lora": ["narrow"]}) as server:
        assert text(model="wide") == text(lora="wide") == text(lora=[{"id": 0}]) == texts["wide"]
        assert text(lora=[{"id": 0, "scale": 0.5}]) == text(lora={"wide": 0.5}) == texts["half"]
        assert text(model="any") == text(lora=[]) == texts["narrow"]
        assert text(lora={}) == texts["base"]
        assert ask(model="wide")["model"] == "wide"
        assert ask("/v1/messages", model="wide")["content"][0]["text"] == texts["wide"]
        assert "unknown adapter" in ask(lora=str(both["wide"]))["error"]["message"]
        assert ask(lora=[{"id": 2}])["error"]["param"] == "lora"
        listed = [(each["id"], each.get("parent")) for each in server.ask("/v1/models").json()["data"]]
        assert listed == [("model", None), ("wide", "model"), ("narrow", "model")]
        assert [each["scale"] for each in server.ask("/lora-adapters").json()] == [0, 1]


def test_adapters_belong_to_the_first_of_several_models(tiny, both, texts):
    with with_models({"first": tiny, "second": tiny}, {"lora": both}, defaults={"lora": ["narrow"]}) as server:
        assert [each["name"] for each in server.ask("/api/tags").json()["models"]] == ["first", *both, "second"]
        for model, name in (("wide:latest", "wide"), ("first", "narrow"), ("second", "base")):
            reply = server.ask("/v1/chat/completions", {"model": model, "messages": CHAT, **GREEDY}).json()
            assert reply["choices"][0]["message"]["content"] == texts[name]
        assert server.ask("/api/chat", {"model": "wide", "keep_alive": 0}).json()["model"] == "wide"


def test_listing_adapters_reads_their_model_once_and_a_failure_shows_no_path(tiny, both, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime_core.inspect", inspect := mock.Mock(wraps=runtime_core.inspect))
    with with_models({"first": tiny}, {"lora": both | {"gone": (tmp_path / "absent", 1)}}) as server:
        assert [len(server.ask("/api/tags").json()["models"]) for _ in range(2)] == [4, 4]
        assert inspect.call_count == 1
        assert "first failed to load: gone does not exist" in server.ask("/tokenize", {"content": "a"}).text


def test_a_request_that_comes_as_the_load_ends_never_gets_the_base(tiny, both, monkeypatch):
    with LLM(tiny, device="numpy", lora=both) as llm, in_a_thread(None) as server:
        called = server.service.called

        def just_before_the_load_ends(name):
            found, server.service.model = called(name), llm
            return found

        monkeypatch.setattr(server.service, "called", just_before_the_load_ends)
        assert server.ask("/v1/chat/completions", {"model": "wide", "messages": CHAT, **GREEDY}).status == 503


@pytest.mark.parametrize("name", sweep(SEEING, usually=["SmolVLM"]))
def test_an_adapted_model_sees_as_its_merged_copy_does(name, tmp_path):
    base = save_seeing(tmp_path / "base", name)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=r".*(text|language)_model.*\.(q|v|up)_proj", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(base, tmp_path / "merged"))

    def logprobs(llm, **options):
        answer = llm.chat([asking(picture(70, 50), "Why?")], logprobs=0, **GREEDY, **options)
        return np.array([each.logprob for each in answer.logprobs])

    with LLM(base, device="numpy", lora={"a": tmp_path / "adapter"}) as llm, LLM(merged, device="numpy") as alike:
        plain, expected = logprobs(llm), logprobs(alike)
        assert np.abs(plain - expected).max() > 0.01
        assert_close(logprobs(llm, lora="a"), expected)


def test_a_recurrent_model_with_its_own_head_keeps_each_adapters_state_apart(tmp_path):
    adapter = saved(folder := save_tiny(tmp_path / "base", **FAMILIES["Qwen3.5"]), tmp_path / "adapter")
    add_head(folder)
    with LLM(folder, device="numpy", lora={"a": adapter.folder}, draft="mtp") as llm:
        results = [llm.generate(TOKENS, lora=name, num_assistant_tokens=2, **GREEDY) for name in (None, "a", "a")]
    assert [each.timings["cache_n"] > 0 for each in results] == [False, False, True]
    expected = reference_logits(adapter.model, TOKENS + results[1].token_ids)[len(TOKENS) - 1 : -1].argmax(axis=1)
    assert results[1].token_ids == results[2].token_ids == expected.tolist()
