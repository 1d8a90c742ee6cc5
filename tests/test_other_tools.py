"""The models that Ollama, LM Studio and llama.cpp have downloaded."""

import sys
from pathlib import Path

import pytest

from runtime_core import LLM, ModelError, inspect, list_models, pull_model, remove_models
from runtime_core.formats import open_checkpoint
from runtime_core.formats.stored_model import tell_once
from tests.support.convert import write_gguf
from tests.support.hub import stand_in_hub
from tests.support.other_tools import add_to_ollama, put, without_other_tools
from tests.support.vision import save_seeing, write_mmproj, write_text_part


@pytest.fixture(scope="module")
def gguf(tiny, tmp_path_factory):
    write_gguf(tiny, path := tmp_path_factory.mktemp("gguf") / "tiny.gguf")
    return path


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with stand_in_hub(tiny, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def home(hub, tmp_path, monkeypatch):
    tell_once.cache_clear()
    monkeypatch.setattr(sys, "platform", "linux")
    return without_other_tools(tmp_path, monkeypatch)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("logging.Logger.warning", lambda self, message, *values: said.append(message % values))
    return said


def names():
    return [model["name"] for model in list_models()["models"]]


def test_each_tools_models_are_listed_run_by_name_and_never_changed(home, hub, gguf, tiny):
    add_to_ollama(home / ".ollama/models", "llama3.2/latest", model=gguf)
    add_to_ollama(home / ".ollama/models", "hf.co/some/One-GGUF/Q4_K_M", model=gguf)
    put(home / ".lmstudio/models/some/Two-GGUF/two-Q8_0.gguf", gguf)
    for file in tiny.iterdir():
        put(home / ".lmstudio/models/some/Folder" / file.name, file)
    put(home / ".cache/llama.cpp/manifest=a_b=Three-GGUF=latest.json", {})
    put(home / ".cache/llama.cpp/a_b_Three-GGUF_three-Q4_0.gguf", gguf)
    put(home / ".cache/llama.cpp/four.gguf", gguf)
    put(home / ".cache/llama.cpp/five.gguf.downloadInProgress", gguf)
    put(home / f".cache/llama.cpp/models--some--Six/snapshots/{'c' * 40}/six-F16.gguf", gguf)
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    owners = dict.fromkeys(["One-GGUF:Q4_K_M", "llama3.2:latest"], "Ollama")
    owners |= dict.fromkeys(["Folder", "two-Q8_0"], "LM Studio")
    owners |= dict.fromkeys(["six-F16", "three-Q4_0", "four"], "llama.cpp")
    assert names() == list(owners)
    for model in list_models()["models"]:
        assert inspect(model["name"])["path"] == model["path"]
        for change in (remove_models, pull_model):
            with pytest.raises(ModelError, match=f"belongs to {owners[model['name']]}"):
                change(model["name"])
    for name in ("LLAMA3.2", "ollama:hf.co/some/One-GGUF:Q4_K_M", "two", "lmstudio:some/Two-GGUF:q8_0", "three:Q4_0"):
        assert open_checkpoint(name).path.read_bytes() == gguf.read_bytes()
    with pytest.raises(ModelError, match="belongs to Ollama"):
        remove_models("hf.co/some/One-GGUF:Q4_K_M")
    assert ({path: path.stat().st_mtime_ns for path in home.rglob("*")}, hub.requests) == (before, [])


def test_an_ambiguous_name_gets_the_choices_and_each_choice_works(home, gguf):
    for name in ("qwen/1b", "qwen/3b", "user/qwen/3b", "gemma/latest", "gemma/4b", "phi/mini"):
        add_to_ollama(home / ".ollama/models", name, model=gguf.read_bytes() + bytes(len(name)))
    for name in ("a/x/gemma.gguf", "a/y/same.gguf", "b/y/same.gguf"):
        put(home / ".lmstudio/models" / name, gguf)
    for name, choices in {
        "qwen": "ollama:user/qwen:3b, qwen:1b, qwen:3b",
        "gemma": "gemma:latest, lmstudio:gemma",
        "same": "lmstudio:a/y/same, lmstudio:b/y/same",
    }.items():
        with pytest.raises(ModelError, match=f"name one: {choices}$"):
            open_checkpoint(name)
    assert all(str(open_checkpoint(model["name"]).path) == model["path"] for model in list_models()["models"])
    assert open_checkpoint("phi").path == open_checkpoint("phi:mini").path


def test_a_path_and_a_hub_id_keep_their_meanings(home, hub, gguf, tmp_path, monkeypatch, warnings):
    add_to_ollama(home / ".ollama/models", "owner/tiny/latest", model=gguf)
    monkeypatch.chdir(tmp_path)
    assert open_checkpoint("tiny").path.parent.name == "blobs"
    for name in (Path("tiny"), "./tiny", "tiny.gguf", "tiny:3b", "ollama:owner/other"):
        with pytest.raises(ModelError, match="does not exist"):
            open_checkpoint(name)
    put(tmp_path / "tiny", gguf)
    assert (open_checkpoint("tiny").path, hub.requests) == (Path("tiny"), [])
    assert open_checkpoint("owner/tiny").format == "safetensors"
    assert "already here, give tiny:latest (Ollama)" in warnings[0]


def test_ollamas_parameters_apply_and_what_does_not_is_named(home, gguf, warnings):
    with LLM(gguf, device="numpy") as llm:
        text = llm.generate("Hello", max_tokens=8, temperature=0).text
    params = {"temperature": 0, "repeat_penalty": 1, "stop": [stop := text[-2:]], "num_ctx": 99}
    add_to_ollama(home / ".ollama/models", "plain/latest", model=gguf, template="{{ .Prompt }}", license="MIT")
    add_to_ollama(home / ".ollama/models", "own/latest", model=gguf, params=params, adapter="lora", messages="[]")
    assert (inspect("plain")["not_applied"], warnings) == ("template", [])
    with LLM("own", device="numpy") as llm:
        assert llm.generate("Hello", max_tokens=8).text == text.partition(stop)[0]
    assert inspect("own")["not_applied"] == "num_ctx, adapter, messages"
    (warning,) = warnings
    assert f"num_ctx (it is 99), adapter (give --lora {home}/.ollama/models/blobs/sha256-" in warning


def test_ollamas_system_prompt_is_the_default_one(home, gguf):
    add_to_ollama(home / ".ollama/models", "pirate/latest", model=gguf, system="Say arr.")
    user = {"role": "user", "content": "Hi"}
    stored, given = ([{"role": "system", "content": text}, user] for text in ("Say arr.", "Be brief."))
    with LLM("pirate", device="numpy") as pirate, LLM(gguf, device="numpy") as plain:
        assert pirate.apply_chat_template([user]) == plain.apply_chat_template(stored)
        assert pirate.apply_chat_template(given) == plain.apply_chat_template(given)


def test_a_projector_comes_with_its_model(home, tmp_path):
    seeing = save_seeing(tmp_path / "seeing", "SmolVLM")
    write_text_part(seeing, model := tmp_path / "model")
    write_mmproj(seeing, mmproj := tmp_path / "projector")
    add_to_ollama(home / ".ollama/models", "sees/latest", model=model, projector=mmproj)
    add_to_ollama(home / ".ollama/models", "blind/latest", model=model)
    put(home / ".lmstudio/models/a/b/smol.gguf", model)
    put(home / ".lmstudio/models/a/b/mmproj-odd.gguf", mmproj)
    assert [inspect(name).get("sees_images") for name in ("sees", "blind", "smol")] == [True, None, True]


def test_broken_entries_hide_no_others(home, gguf, warnings):
    folder = home / ".ollama/models"
    add_to_ollama(folder, "half/latest", model="absent")
    next(folder.glob("blobs/*")).unlink()
    add_to_ollama(folder, "far/cloud")
    add_to_ollama(folder, "good/latest", model=gguf)
    add_to_ollama(folder, "empty/latest").write_text("")
    put(add_to_ollama(folder, "odd/latest"), {"layers": [{"mediaType": "a", "digest": "../../a"}]})
    put(home / ".lmstudio/settings.json", "{")
    assert (names(), len(warnings)) == (["far:cloud", "good:latest", "half:latest"], 3)
    for name, cause in (("half", "its download is incomplete"), ("far", "it has no GGUF file")):
        with pytest.raises(ModelError, match=cause):
            open_checkpoint(name)


def test_moved_folders_are_found(home, gguf, tmp_path, monkeypatch):
    for name in ("service", "of the unit", "variable"):
        add_to_ollama(tmp_path / name, f"{name[:2]}/1", model=gguf)
    for name in ("user/.cache/lm-studio/models/a/b/older", "pointed/models/a/b/pointed", "set/a/b/set"):
        put(tmp_path / f"{name}.gguf", gguf)
    for name in ("xdg/llama.cpp/xdg", "user/Library/Caches/llama.cpp/mac", "local/llama.cpp/windows", "given/given"):
        put(tmp_path / f"{name}.gguf", gguf)
    assert names() == ["se:1", "older"]
    put(tmp_path / "systemd/ollama.service.d/override.conf", f'Environment=A=b "OLLAMA_MODELS={tmp_path}/of the unit"')
    put(home / ".lmstudio-home-pointer", f"{tmp_path}/pointed\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert names() == ["of:1", "pointed", "xdg"]
    put(tmp_path / "pointed/settings.json", {"downloadsFolder": str(tmp_path / "set")})
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "local"))
    for platform, name in (("darwin", "mac"), ("win32", "windows")):
        monkeypatch.setattr(sys, "platform", platform)
        assert names() == ["set", name]
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "variable"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "given"))
    assert names() == ["va:1", "set", "given"]
