"""Hub ids, against a small stand-in hub on loopback."""

import json
import shutil

import pytest

from runtime_core import LLM
from tests.support.adapters import save_adapter, write_gguf_adapter
from tests.support.convert import quantised, write_gguf
from tests.support.embedders import save_embedder
from tests.support.hub import COMMIT, downloads, stand_in_hub
from tests.support.processes import python
from tests.support.tiny import edit_json, save_tiny
from tests.support.vision import picture, save_seeing, write_mmproj, write_text_part

MMPROJ = "mmproj-tiny-Q8_0.gguf"


@pytest.fixture
def hub(tiny_copy, tmp_path, monkeypatch):
    with stand_in_hub(tiny_copy, tmp_path / "home", monkeypatch) as server:
        yield server


def run(model, **options):
    return python("-m", "runtime_core", "run", model, "-p", "Hello", "-n", 5, "--device", "numpy", **options)


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_model_is_fetched_with_progress_and_then_needs_no_hub(shard_size, hub, tmp_path):
    hub.folder = save_tiny(tmp_path / "served", save_options={"max_shard_size": shard_size})
    (hub.folder / "consolidated.safetensors").write_text("the same weights again, under other names")
    first = run("owner/tiny")
    assert first.stdout == run(hub.folder).stdout
    assert "100%" in first.stderr
    assert not [request for request in hub.requests if "consolidated" in request]
    hub.requests.clear()
    again = run("owner/tiny")
    assert (again.stdout, again.stderr, hub.requests) == (first.stdout, "", [])


def test_an_embedder_comes_with_its_modules_even_if_transformers_cached_it_without_them(hub, tmp_path):
    hub.folder = save_embedder(tmp_path / "served", "bert", {"pooling_mode": "cls"}, dense=[(8, "Tanh", True)])
    python(
        "-c",
        "import huggingface_hub as h; h.snapshot_download('owner/tiny', allow_patterns=['config.json', 'tok*'])",
    )
    vector = json.loads(python("-m", "runtime_core", "embed", "owner/tiny", "-p", "a", "--device", "numpy").stdout)
    with LLM(hub.folder, device="numpy") as llm:
        assert vector == pytest.approx(llm.embed(["a"])[0].tolist(), abs=1e-6)


@pytest.mark.parametrize("tag", ["", ":F32"])
def test_an_adapter_is_fetched_and_then_needs_no_hub(tag, hub, tiny, tmp_path):
    def answer(adapter):
        return python("-m", "runtime_core", "run", tiny, "-p", "Hi", "-n", 5, "--device", "numpy", "--lora", adapter)

    hub.folder = tmp_path / "served"
    save_adapter(tiny, hub.folder)
    write_gguf_adapter(hub.folder, hub.folder / "tiny-F32.gguf")
    fetched = answer(f"owner/tiny{tag}").stdout
    assert any(".gguf" in request for request in hub.requests) == bool(tag)
    hub.requests.clear()
    with LLM(tiny, device="numpy", lora={"a": hub.folder}) as llm:
        expected = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=5, lora="a").text
    assert fetched == answer(f"owner/tiny{tag}").stdout == f"{expected}\n"
    assert not hub.requests


def test_no_weights_are_fetched_to_inspect_or_to_refuse(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    report = json.loads(python("-m", "runtime_core", "inspect", "owner/tiny", "--json").stdout)
    assert report["tensor_types"] == {"F32": 21}
    assert "the architecture 'mamba'" in run("owner/tiny", status=1).stderr
    assert f"GET /owner/tiny/resolve/{COMMIT}/model.safetensors" not in hub.requests


@pytest.fixture
def gguf_hub(hub, tiny, tmp_path):
    """One header is longer than the first read."""
    hub.folder = tmp_path / "files"
    (hub.folder / "Q8_0").mkdir(parents=True)
    write_gguf(
        tiny, hub.folder / "tiny.Q4_0.gguf", encode=quantised("Q4_0"), edit=lambda w: w.add_description("a" * 2**21)
    )
    write_gguf(tiny, hub.folder / "Q8_0/tiny-Q8_0.gguf", encode=quantised("Q8_0"), split_max_tensors=12)
    write_gguf(tiny, hub.folder / "tiny-F32.gguf", edit=lambda writer: writer.add_attn_logit_softcapping(50))
    write_gguf(tiny, hub.folder / "tiny.Q4_0.gguf", encode=quantised("Q4_0"), split_max_tensors=12)
    (hub.folder / MMPROJ).write_text("for images")
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_0", ["tiny.Q4_0.gguf"]), ("Q8_0", [f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)])],
)
def test_a_gguf_model_is_fetched_by_its_type_and_then_needs_no_hub(tag, files, gguf_hub):
    first = run(f"owner/tiny:{tag}")
    assert (first.stdout, downloads(gguf_hub)) == (run(gguf_hub.folder / files[0]).stdout, sorted([*files, MMPROJ]))
    gguf_hub.requests.clear()
    assert (run(f"owner/tiny:{tag}").stdout, gguf_hub.requests) == (first.stdout, [])


def test_an_mmproj_comes_with_its_model_unless_images_are_off(hub, tmp_path):
    hub.folder = tmp_path / "files"
    hub.folder.mkdir()
    folder = save_seeing(tmp_path / "seeing", "SmolVLM")
    write_text_part(folder, hub.folder / "smol-F32.gguf")
    write_mmproj(folder, hub.folder / "an-oddly-named-mmproj.gguf")
    picture(40, 30).save(file := tmp_path / "picture.png")

    def show(model):
        return python("-m", "runtime_core", "run", model, "-p", "Why?", "-n", 5, "--device", "numpy", "--image", file)

    first = show("owner/tiny:F32").stdout
    hub.requests.clear()
    assert (show("owner/tiny:F32").stdout, hub.requests) == (first, [])
    shutil.rmtree(tmp_path / "home")
    python("-m", "runtime_core", "run", "owner/tiny:F32", "-p", "Why?", "-n", 1, "--device", "numpy", "--no-mmproj")
    assert downloads(hub) == ["smol-F32.gguf"]


def test_no_gguf_file_is_fetched_to_inspect_to_refuse_or_to_list_the_types(gguf_hub):
    report = json.loads(python("-m", "runtime_core", "inspect", "owner/tiny:Q8_0", "--json").stdout)
    assert (report["tensor_types"], report["supported"]) == ({"Q8_0": 16, "F32": 5}, True)
    assert "a cap on attention scores" in run("owner/tiny:tiny-F32.gguf", status=1).stderr
    assert run("owner/tiny:Q5_K_M", status=1).stderr.endswith("as in owner/tiny:Q8_0, from: Q8_0, F32, Q4_0\n")
    assert downloads(gguf_hub) == []


def test_an_unknown_id_and_a_hub_that_is_out_of_reach(hub):
    (line,) = run("owner/absent", status=1).stderr.splitlines()
    assert "owner/absent is neither a local path nor a model on the hub" in line
    (line,) = run("owner/tiny", status=1, HF_HUB_OFFLINE=1).stderr.splitlines()
    assert "fetching it from the hub failed" in line


@pytest.mark.parametrize("name", ["owner/tiny.gguf", "./owner/tiny", "tiny", "a/b/c", "model/absent"])
def test_a_missing_path_is_never_looked_up(name, hub, monkeypatch):
    monkeypatch.chdir(hub.folder.parent)  # where "model" is a folder
    assert "does not exist" in run(name, status=1).stderr
    assert hub.requests == []
