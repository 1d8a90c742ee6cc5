"""A small stand-in hub on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
from huggingface_hub import constants, hf_api

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the main branch of owner/tiny, at `server.commit`, and `server.branches` beside it.

    `server.send(handler, body)` writes the body of each file of weights, and so may break it off.
    """

    def do_GET(self):
        server = self.server
        path = urlparse(self.path).path
        server.requests.append(f"{self.command} {unquote(path)} {self.headers.get('Range', '')}".strip())
        _, _, _, revision, file = [*map(unquote, path.removeprefix("/api/models")[1:].split("/", 4)), "", "", ""][:5]
        revisions = {name: (oid(name.encode()), folder) for name, folder in server.branches.items()}
        revisions["main"] = (server.commit, server.folder)
        revisions |= {commit: (commit, folder) for commit, folder in revisions.values()}
        self.commit, folder = revisions.get(revision or "main", (COMMIT, None))
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")} if folder else {}
        if "/owner/tiny" not in path:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif folder is None:
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            self.reply(200, json.dumps([entry(name, data) for name, data in files.items()]).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": "owner/tiny", "sha": self.commit, "siblings": siblings}).encode())
        elif (data := files.get(file)) is None:
            self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        else:
            self.reply_with_file(file, data)

    do_HEAD = do_GET

    def reply_with_file(self, name, data):
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        headers = {"ETag": sha256(data) if is_large(name) else oid(data)}
        body = data[int(first) : int(last or len(data)) + 1]
        if is_range := "Range" in self.headers:
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(body) - 1}/{len(data)}"
        self.reply(206 if is_range else 200, body, headers, self.server.send if is_large(name) and not last else None)

    def reply(self, status, body, headers=None, send=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            send(self, body) if send else self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def oid(data):
    return hashlib.sha1(data).hexdigest()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def entry(name, data):
    lfs = {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}} if is_large(name) else {}
    return {"type": "file", "path": name, "size": len(data), "oid": oid(data), **lfs}


@contextlib.contextmanager
def stand_in_hub(folder, home, monkeypatch):
    """Serve the folder. This process and its children use this hub, and a cache in `home`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.commit, server.branches, server.send, server.requests = folder, COMMIT, {}, None, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name in (
        *("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_HUB_DISABLE_PROGRESS_BARS"),
        "HF_XET_HIGH_PERFORMANCE",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # The client has read its variables already, when it was imported.
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_XET_HIGH_PERFORMANCE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    huggingface_hub.close_session()
    try:
        yield server
    finally:
        huggingface_hub.close_session()
        server.shutdown()
        server.server_close()


def downloads(hub):
    """The files that were fetched whole."""
    return sorted(
        line.split("/", 5)[-1] for line in hub.requests if line.startswith("GET /owner") and "bytes=" not in line
    )
