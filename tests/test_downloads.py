"""Pulling, listing and removing, the default type, and addresses. Each test has a cache of its own."""

import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGINT, SIGKILL

import huggingface_hub
import pytest
from huggingface_hub import constants

from runtime_core import LLM, ModelError, UnsupportedError, inspect, list_models, pull_model, remove_models
from runtime_core.backend import host_device
from runtime_core.cli import main
from runtime_core.formats import open_checkpoint
from runtime_core.formats.adapter_files import open_adapter
from runtime_core.formats.hub import default_type
from runtime_core.formats.hub_id import HubId, hub_id_in
from runtime_core.formats.stored_model import tell_once
from tests.support.adapters import save_adapter, write_gguf_adapter
from tests.support.convert import quantised, write_gguf
from tests.support.embedders import save_embedder
from tests.support.hub import Hub, downloads, stand_in_hub
from tests.support.other_tools import without_other_tools
from tests.support.servers import until
from tests.support.sweeps import sweep
from tests.support.tiny import edit_json
from tests.support.vision import save_seeing, write_mmproj, write_text_part

GIB = 2**30


@pytest.fixture(scope="module")
def ggufs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    (folder / "Q8_0").mkdir()
    write_gguf(tiny, folder / "tiny-Q4_0.gguf", encode=quantised("Q4_0"))
    write_gguf(tiny, folder / "Q8_0/tiny-Q8_0.gguf", encode=quantised("Q8_0"), split_max_tensors=12)
    write_gguf(tiny, folder / "tiny-F32.gguf")
    return folder


@pytest.fixture
def hub(ggufs, tmp_path, monkeypatch):
    without_other_tools(tmp_path, monkeypatch)
    tell_once.cache_clear()
    with stand_in_hub(shutil.copytree(ggufs, tmp_path / "served"), tmp_path / "home", monkeypatch) as server:
        server.cache = tmp_path / "home/hub"
        yield server


def listed():
    return {model["name"]: model["problem"] or model["bytes"] for model in list_models()["models"]}


def size(hub, pattern):
    return sum(path.stat().st_size for path in hub.folder.glob(pattern))


def on_disk(hub):
    return sum(path.stat().st_size for path in hub.cache.glob("*/blobs/*"))


def answer(model):
    with LLM(model, device="numpy") as llm:
        return llm.generate("Hello", max_tokens=4, temperature=0).token_ids


def test_pulled_models_are_listed_run_without_the_hub_and_are_removed_one_by_one(hub):
    assert listed() == {}
    sizes = {"owner/tiny:Q4_0": size(hub, "*Q4_0.gguf"), "owner/tiny:Q8_0": size(hub, "Q8_0/*")}
    assert {name: pull_model(name)["bytes"] for name in sizes} == listed() == sizes
    hub.requests.clear()
    assert answer("owner/tiny:Q8_0") == answer(hub.folder / "Q8_0")
    with pytest.raises(ModelError, match="F32 is not downloaded; name one of owner/tiny:Q4_0, owner/tiny:Q8_0"):
        remove_models("owner/tiny:Q4_0", "owner/tiny:F32")
    for dry_run, name in ((True, "owner/tiny:Q8_0"), (False, "owner/tiny:Q8_0"), (False, "owner/tiny:Q4_0")):
        assert on_disk(hub) == sum(listed().values()) == sum(sizes.values())
        assert remove_models(name, dry_run=dry_run) == {"models": [name], "bytes": sizes[name], "dry_run": dry_run}
        sizes = {other: nbytes for other, nbytes in sizes.items() if dry_run or other != name}
    assert (list(hub.cache.glob("models--*")), hub.requests) == ([], [])


def test_a_blob_stays_while_another_file_or_repository_needs_it(hub):
    shutil.copy(hub.folder / "tiny-Q4_0.gguf", hub.folder / "tiny-TWIN.gguf")
    for name in ("owner/tiny:Q4_0", "owner/tiny:TWIN", "owner/tiny-fork:Q4_0"):  # the fork has the same commit
        pull_model(name)
    assert remove_models("owner/tiny:Q4_0")["bytes"] == 0
    assert answer("owner/tiny:TWIN")
    assert remove_models("owner/tiny")["bytes"] == size(hub, "*Q4_0.gguf")
    assert listed() == {"owner/tiny-fork:Q4_0": size(hub, "*Q4_0.gguf")}


def test_a_damaged_repository_can_be_removed(hub):
    pull_model("owner/tiny:Q8_0")
    next(hub.cache.glob("*/blobs/*")).unlink()
    left = on_disk(hub)
    assert (listed(), remove_models("owner/tiny")["bytes"], on_disk(hub)) == ({}, left, 0)


def test_an_mmproj_is_pulled_for_a_model_that_lacked_it_and_goes_with_the_last_model(hub, tmp_path):
    seeing = save_seeing(tmp_path / "seeing", "SmolVLM")
    write_text_part(seeing, hub.folder / "smol-A.gguf")
    shutil.copy(hub.folder / "smol-A.gguf", hub.folder / "smol-B.gguf")
    write_mmproj(seeing, hub.folder / "odd-mmproj.gguf")
    huggingface_hub.snapshot_download("owner/tiny", allow_patterns=["smol-*", "Q8_0/*1-of*"])
    assert "sees_images" not in inspect("owner/tiny:A")
    pull_model("owner/tiny:A")
    hub.requests.clear()
    assert listed()["owner/tiny:Q8_0"] == "its download is incomplete"
    assert remove_models("owner/tiny:A", "owner/tiny:Q8_0")["models"] == ["owner/tiny:A", "owner/tiny:Q8_0"]
    assert (inspect("owner/tiny:B")["sees_images"], hub.requests) == (True, [])
    assert remove_models("owner/tiny:B")["bytes"] == size(hub, "smol-B.gguf") + size(hub, "*mmproj*")


@pytest.mark.parametrize("has_modules", [True, False])
def test_a_pulled_embedder_needs_no_hub(has_modules, hub, tmp_path):
    hub.folder = save_embedder(tmp_path / "bert", "bert", {"pooling_mode": "cls"}, dense=[(8, "Tanh", True)])
    if not has_modules:
        (hub.folder / "modules.json").unlink()
    assert pull_model("owner/tiny")["format"] == "safetensors"
    hub.requests.clear()
    with LLM("owner/tiny", device="numpy") as pulled, LLM(hub.folder, device="numpy") as local:
        assert (pulled.embed(["a"]).tolist(), hub.requests) == (local.embed(["a"]).tolist(), [])


def test_adapters_are_pulled_found_by_address_and_removed(hub, tiny, tmp_path):
    hub.folder = tmp_path / "adapters"
    save_adapter(tiny, hub.folder)
    save_adapter(tiny, hub.folder / "early")
    write_gguf_adapter(hub.folder, hub.folder / "tiny-F32.gguf")
    names = ["owner/tiny", "owner/tiny:early", "owner/tiny:F32"]
    assert [pull_model(name)["format"] for name in names] == ["peft", "peft", "gguf"]
    hub.requests.clear()
    assert open_adapter("https://huggingface.co/owner/tiny/tree/main/early").path.name == "early"
    assert remove_models("owner/tiny:early")["models"] == ["owner/tiny:early"]
    assert (list(listed()), hub.requests) == (["owner/tiny", "owner/tiny:F32"], [])


def test_an_adapter_beside_a_config_is_no_damaged_model(tiny, tmp_path):
    save_adapter(tiny, tmp_path)
    shutil.copy(tiny / "config.json", tmp_path)
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        with pytest.raises(ModelError, match="is an adapter, and no model"):
            LLM(path)


def test_a_model_that_cannot_run_is_not_pulled(hub, tiny_copy):
    hub.folder = tiny_copy
    edit_json(tiny_copy / "config.json", model_type="mamba")
    with pytest.raises(UnsupportedError, match="the architecture 'mamba'"):
        pull_model("owner/tiny")
    assert ("model.safetensors" in downloads(hub), listed()) == (False, {})


@pytest.fixture
def impatient(monkeypatch):
    """The hub's client then writes small pieces, and tries again at once."""
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(huggingface_hub.file_download.time, "sleep", lambda seconds: None)


def breaking_off(*lengths):
    """Send so many bytes of each next reply, and then none of any."""
    lengths = iter(lengths)
    return lambda handler, body: handler.wfile.write(body[: next(lengths, 0)])


def resumed_at(hub):
    return [int(line.partition("bytes=")[2][:-1]) for line in hub.requests if line.endswith("-")]


def test_a_cut_connection_is_resumed_at_once_or_by_the_next_pull(hub, impatient):
    hub.send = breaking_off(5000, 3000)
    with pytest.raises(ModelError, match="fetching it from the hub failed"):
        pull_model("owner/tiny:Q4_0")
    assert (resumed_at(hub)[:2], listed()) == ([5000, 8000], {"owner/tiny:Q4_0": "its download is incomplete"})
    hub.send = None
    hub.requests.clear()
    path = pull_model("owner/tiny:Q4_0")["path"]
    assert (resumed_at(hub), downloads(hub)) == ([8000], [])
    with open(path, "rb") as file:
        assert file.read() == (hub.folder / "tiny-Q4_0.gguf").read_bytes()


def test_a_damaged_piece_is_noticed_and_an_unfinished_download_can_be_removed(hub, impatient):
    for name in ("owner/tiny:Q4_0", "owner/tiny:F32"):
        hub.send = breaking_off(5000)
        with pytest.raises(ModelError):
            pull_model(name)
    assert remove_models("owner/tiny:F32")["bytes"] == on_disk(hub) == 5000
    next(hub.cache.glob("*/blobs/*")).write_bytes(bytes(5000))
    hub.send = None
    with pytest.raises(ModelError, match="wrong checksum"):
        pull_model("owner/tiny:Q4_0")
    assert pull_model("owner/tiny:Q4_0")["problem"] is None


@pytest.mark.parametrize("signal", sweep([SIGKILL, SIGINT], usually=[SIGKILL]))
def test_a_killed_download_is_resumed(signal, hub, tiny):
    piece = constants.DOWNLOAD_CHUNK_SIZE
    write_gguf(tiny, hub.folder / "tiny-BIG.gguf", edit=lambda writer: writer.add_description("a" * 2 * piece))
    killed = threading.Event()
    hub.send = lambda handler, body: (handler.wfile.write(body[: piece + 1]), killed.wait(60))
    with subprocess.Popen([sys.executable, "-m", "runtime_core", "pull", "owner/tiny:BIG"]) as process:
        while on_disk(hub) < piece and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal)
    killed.set()
    hub.send = None
    assert answer("owner/tiny:BIG") == answer(hub.folder / "tiny-F32.gguf")
    assert resumed_at(hub) == [piece]


def test_an_update_that_breaks_off_leaves_the_old_model_in_use(hub, tiny_copy, impatient):
    hub.folder = tiny_copy
    old = pull_model("owner/tiny")["path"]
    with (tiny_copy / "model.safetensors").open("ab") as file:
        file.write(bytes(8))
    hub.commit, hub.send = "d" * 40, breaking_off()
    with pytest.raises(ModelError):
        pull_model("owner/tiny")
    assert inspect("owner/tiny")["path"] == old
    hub.send = None
    assert pull_model("owner/tiny")["path"] == inspect("owner/tiny")["path"] != old
    both = on_disk(hub)
    remove_models(f"hf.co/owner/tiny/tree/{os.path.basename(old)}")
    assert listed() == {"owner/tiny": on_disk(hub)} != {"owner/tiny": both}


def test_a_download_that_cannot_fit_the_disk_is_not_begun(hub, monkeypatch):
    usage = shutil.disk_usage(hub.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1024))
    with pytest.raises(ModelError, match=r"has 1\.0 KiB free"):
        pull_model("owner/tiny:Q4_0")
    assert downloads(hub) == []


def test_the_finished_parts_of_a_broken_download_are_removed_with_it(hub, impatient):
    kept = pull_model("owner/tiny:Q4_0")["bytes"]
    hub.send = breaking_off(None, 5000)
    with pytest.raises(ModelError):
        pull_model("owner/tiny:Q8_0")
    assert on_disk(hub) == list_models()["bytes"] > kept + 5000
    remove_models("owner/tiny:Q8_0")
    assert on_disk(hub) == kept


def test_a_second_download_of_a_file_waits_for_the_first_and_says_so(hub, caplog):
    hub.send = lambda handler, body: (until(lambda: "waiting for another" in caplog.text), handler.wfile.write(body))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(pull_model, ["owner/tiny:Q4_0"] * 2)
    assert (first, downloads(hub)) == (second, ["tiny-Q4_0.gguf"])


def test_a_disk_that_fills_at_the_end_of_a_pull_leaves_the_model_in_use(hub, monkeypatch):
    def full(path, text):
        path.write_bytes(b"")
        raise OSError(28, "No space left on device")

    pull_model("owner/tiny:Q4_0")
    before = listed()
    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(ModelError, match="No space left"):
        pull_model("owner/tiny:Q4_0")
    assert listed() == before


def test_a_files_name_cannot_steer_the_terminal(hub, capsys):
    (hub.folder / "tiny-Q4_0.gguf").rename(hub.folder / "\x1b[2J-Q4_0.gguf")
    assert main(["pull", "owner/tiny:Q4_0"]) == 0
    assert "\x1b[2J" not in "".join(capsys.readouterr())


def test_the_token_opens_a_gated_repository_and_follows_no_redirect_to_another_origin(hub, ggufs, monkeypatch):
    def guarded(handler, name, data):
        token = handler.headers["Authorization"]
        if handler.headers["Host"].startswith("localhost"):
            elsewhere.append(token)
            plain(handler, name, data)
        elif token != "Bearer hf_mine":
            handler.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif handler.command == "GET":
            handler.reply(302, b"", {"Location": f"http://localhost:{hub.server_port}{handler.path}"})
        else:
            plain(handler, name, data)

    plain, elsewhere = Hub.reply_with_file, []
    monkeypatch.setattr(Hub, "reply_with_file", guarded)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(ModelError, match="owner/tiny is gated"):
        pull_model("owner/tiny:Q4_0")
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    assert pull_model("owner/tiny:Q4_0")["bytes"] == size(hub, "*Q4_0.gguf")
    assert set(elsewhere) == {None}


def test_weights_come_through_a_proxy_and_nothing_is_asked_offline(hub, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", constants.ENDPOINT)  # a proxy is told the whole address, and a host only the path
    targets = []
    hub.send = lambda handler, body: (targets.append(handler.path), handler.wfile.write(body))
    pull_model("owner/tiny:Q4_0")
    assert [target[:7] for target in targets] == ["http://"]
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert inspect("owner/tiny")["path"] == inspect("owner/tiny:Q4_0")["path"]
    with pytest.raises(ModelError, match="offline mode"):
        pull_model("owner/tiny:F32")
    assert hub.requests == []


def test_a_hub_id_that_a_folder_hides_is_explained(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    for function in (pull_model, remove_models):
        with pytest.raises(ModelError, match="taken for a path, since owner is in this folder"):
            function("owner/tiny")
    assert hub.requests == []


def test_without_links_a_file_is_stored_and_fetched_once(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.file_download, "are_symlinks_supported", lambda folder: False)
    assert pull_model("owner/tiny:Q4_0") == pull_model("owner/tiny:Q4_0")
    assert (on_disk(hub), downloads(hub)) == (0, ["tiny-Q4_0.gguf"])
    assert remove_models("owner/tiny:Q4_0")["bytes"] == size(hub, "*Q4_0.gguf")


def test_rm_asks_on_a_terminal_and_needs_yes_in_a_script(hub, capsys, caplog, monkeypatch):
    def command(line, status=0, typed=None):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed or "y\n"))
        sys.stdin.isatty = lambda: typed is not None
        assert main(line.split()) == status
        return capsys.readouterr()

    pulled = command("pull owner/tiny:Q4_0")
    assert pulled.out.startswith("owner/tiny:Q4_0 is ready (")
    assert "tiny-Q4_0.gguf: 100%" in pulled.err
    assert json.loads(command("pull owner/tiny:F32 --json").out) in json.loads(command("list --json").out)["models"]
    assert "add --yes" in command("rm owner/tiny", 1).err
    assert "Remove owner/tiny:F32, owner/tiny:Q4_0 (" in command("rm owner/tiny", 1, typed="\n").err
    assert "would free" in command("rm owner/tiny --dry-run").out
    assert command("list").out.count("owner/tiny:") == 2
    assert command("rm owner/tiny:F32", typed="y\n").out.startswith("removed owner/tiny:F32\nfreed ")
    assert json.loads(command("rm owner/tiny -y --json").out)["models"] == ["owner/tiny:Q4_0"]
    assert "is a path" in command(f"rm {hub.folder} -y", 1).err
    assert "nor a legal hub id" in command("rm a--b/c -y", 1).err
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("memory", "gpu", "files", "chosen"),
    [
        (32, 0, "m-Q2_K:3 m-Q4_0:4 m-Q4_K_M:5 m-Q8_0:8 mmproj-Q4_K_M:1 dflash-m-Q4_K_M:1", "m-Q4_K_M"),
        (6, 0, "m-IQ1_S:1 m-Q2_K:3 m-Q4_K_M:5 m-Q8_0:8", "m-Q2_K"),
        (6, 8, "m-IQ1_S:1 m-Q2_K:3 m-Q4_K_M:5 m-Q8_0:8", "m-Q4_K_M"),
        (6, 0, "m-Q2_K:3 m-Q4_K_M-00001-of-00002:3 m-Q4_K_M-00002-of-00002:2", "m-Q2_K"),
        (1, 0, "m-Q2_K:3 m-Q4_K_M:5", "m-Q2_K"),
        (64, 0, "m.f32:32 m.f16:16", "m.f16"),
        (64, 0, "small-Q4_K_M:1 large-Q4_K_M:5", None),
    ],
)
def test_the_default_type_fits_the_memory(memory, gpu, files, chosen, monkeypatch):
    host = dataclasses.replace(host_device(priority=0), total_bytes=memory * GIB)
    monkeypatch.setattr(default_type, "host_device", lambda priority: host)
    monkeypatch.setattr(default_type, "_largest_gpu_bytes", lambda: gpu * GIB)
    sizes = {f"{name}.gguf": int(gib) * GIB for name, gib in (file.split(":") for file in files.split())}
    if chosen:
        assert default_type.choose_type(HubId("a/b"), sizes, downloaded=False) == f"{chosen}.gguf"
    else:
        with pytest.raises(ModelError, match=r"name one: a/b:large-Q4_K_M\.gguf, a/b:small"):
            default_type.choose_type(HubId("a/b"), sizes, downloaded=False)


def test_the_default_type_is_told_and_a_downloaded_one_is_preferred(hub, capsys, monkeypatch):
    assert main(["run", "owner/tiny-new", "-p", "a", "-n", "1", "--device", "numpy"]) == 0
    assert "using owner/tiny-new:Q4_0 (" in capsys.readouterr().err
    pull_model("owner/tiny:F32")
    assert pull_model("owner/tiny")["name"] == "owner/tiny:F32"
    hub.requests.clear()
    assert (open_checkpoint("owner/tiny").path.name, hub.requests) == ("tiny-F32.gguf", [])
    unlisted = shutil.copytree(hub.cache / "models--owner--tiny", hub.cache / "models--owner--tiny-old", symlinks=True)
    shutil.rmtree(unlisted / "trees")  # as llama.cpp leaves the cache
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint("owner/tiny-old").path.name == "tiny-F32.gguf"


def test_a_repository_with_both_formats_means_its_safetensors_even_if_a_gguf_is_downloaded(hub, tiny):
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    pull_model("owner/tiny:Q4_0")
    assert inspect("owner/tiny")["format"] == "safetensors"


@pytest.mark.parametrize(
    ("address", "tag", "revision"),
    [
        ("hf.co/a/b", None, None),
        ("hf.co/a/b:Q4_K_M", "Q4_K_M", None),
        ("https://huggingface.co/a/b/?library=transformers#usage", None, None),
        ("https://huggingface.co/a/b?show_file_info=x%2Fm-Q8_0.gguf", "x/m-Q8_0.gguf", None),
        ("http://www.huggingface.co/a/b/tree/main/", None, None),
        ("huggingface.co/a/b/tree/v1.0/Q8_0", "Q8_0", "v1.0"),
        ("https://hf.co/a/b/blob/main/config.json", None, None),
        ("https://hf.co/a/b/blob/refs%2Fpr%2F3/early/adapter_model.safetensors", "early", "refs/pr/3"),
        ("https://hf.co/a/b/resolve/refs/pr/3/my%20model.gguf?download=true", "my model.gguf", "refs/pr/3"),
    ],
)
def test_addresses(address, tag, revision):
    found = hub_id_in(address)
    assert found == HubId("a/b", tag, revision) == hub_id_in(str(found))


def test_an_address_with_a_revision_runs_that_revision_and_leaves_the_main_branch_alone(hub, tmp_path):
    hub.branches["v1"] = old = tmp_path / "old"
    old.mkdir()
    shutil.copy(hub.folder / "tiny-F32.gguf", old / "tiny-Q4_0.gguf")
    pull_model("owner/tiny:Q8_0")
    name = pull_model("https://huggingface.co/owner/tiny/resolve/v1/tiny-Q4_0.gguf?download=true")["name"]
    assert (name, set(inspect(name)["tensor_types"])) == ("hf.co/owner/tiny/tree/v1/Q4_0", {"F32"})
    assert "Q4_0" in inspect("hf.co/owner/tiny:Q4_0")["tensor_types"]
    with pytest.raises(ModelError, match="has no revision v2"):
        inspect("hf.co/owner/tiny/tree/v2")


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("https://example.invalid/owner/tiny", "another host"),
        ("https://huggingface.co.example.invalid/owner/tiny", "another host"),
        ("https://huggingface.co@example.invalid/owner/tiny", "another host"),
        ("https://huggingface.co/datasets/owner/tiny", "not a model's address"),
        ("hf.co/owner/tiny/blob/%2E%2E%2F%2E%2E/a.gguf", "not a model's address"),
        ("example.invalid/owner/tiny", "does not exist|no hub id"),
        ("llama3.2:3b", "does not exist|no hub id"),
    ],
)
def test_any_other_name_is_refused_with_no_request(name, refusal, hub):
    for use in (inspect, pull_model, open_adapter):
        with pytest.raises(ModelError, match=refusal):
            use(name)
    assert hub.requests == []
