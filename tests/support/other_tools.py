"""Folders as Ollama, LM Studio and llama.cpp leave them."""

import hashlib
import json

from runtime_core.formats.other_tools import ollama


def without_other_tools(tmp_path, monkeypatch):
    """Hide this machine's own models, and return an empty home folder."""
    home = tmp_path / "user"
    home.mkdir()
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(ollama, "_SERVICE_UNIT", tmp_path / "systemd/ollama.service")
    monkeypatch.setattr(ollama, "_SERVICE_MODELS", tmp_path / "service")
    return home


def put(path, content):
    """Write bytes, a text, a dict as JSON, or a copy of a file."""
    content = json.dumps(content) if isinstance(content, dict) else content
    content = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    return path


def add_to_ollama(folder, name, **layers):
    """`name` is the manifest's path, of which the default host and namespace may be left out."""
    entries = []
    for kind, content in layers.items():
        blob = put(folder / "blobs/new", content)
        digest = hashlib.sha256(blob.read_bytes()).hexdigest()
        size = blob.replace(blob.with_name(f"sha256-{digest}")).stat().st_size
        entries.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": size}
        )
    parts = ["registry.ollama.ai", "library"][: 3 - name.count("/")]
    return put(folder.joinpath("manifests", *parts, name), {"schemaVersion": 2, "layers": entries or None})
