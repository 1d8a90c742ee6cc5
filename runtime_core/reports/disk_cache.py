"""Shows and clears the compiled models on disk."""

from datetime import datetime
from typing import Any

from runtime_core.backend import DiskCache
from runtime_core.backend.caches.disk_cache import label_of


def cache_info() -> dict[str, Any]:
    """The compiled models on disk, longest unused first. Ready for JSON."""
    cache = DiskCache()
    found = cache.entries()
    entries = [
        {
            "backend": label_of(path),
            "bytes": status.st_size,
            "last_used": datetime.fromtimestamp(status.st_mtime).astimezone().isoformat(" ", "seconds"),
            "file": path.name,
        }
        for path, status in found.items()
    ]
    nbytes = sum(status.st_size for status in found.values())
    return {"folder": str(cache.folder), "bytes": nbytes, "max_bytes": cache.max_bytes, "entries": entries}


def clear_cache() -> None:
    """Remove the compiled models on disk. Loaded models go on working."""
    DiskCache().clear()
