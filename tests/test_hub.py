"""Hub ids, against a small stand-in hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests.support.processes import python
from tests.support.tiny import edit_json, save_tiny

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `server.folder` as owner/tiny."""

    def do_GET(self):
        path = urlparse(self.path).path
        self.server.requests.append(f"{self.command} {path} {self.headers.get('Range', '')}".strip())
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if "/owner/tiny" not in path:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in files.items()
            ]
            self.reply(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif (data := files.get(path.rpartition("/")[2])) is None:
            self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        elif span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            self.reply(206, data[int(first) : int(last or len(data)) + 1])
        else:
            self.reply(200, data, {"ETag": oid(data)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tiny_copy, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.requests = tiny_copy, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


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


def test_no_weights_are_fetched_to_inspect_or_to_refuse(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    report = json.loads(python("-m", "runtime_core", "inspect", "owner/tiny", "--json").stdout)
    assert report["tensor_types"] == {"F32": 21}
    assert "the architecture 'mamba'" in run("owner/tiny", status=1).stderr
    assert f"GET /owner/tiny/resolve/{COMMIT}/model.safetensors" not in hub.requests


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
