"""The HTTP server, which is built on the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from runtime_core.server.app import create_app
from runtime_core.server.folder import models_in
from runtime_core.server.models import Models
from runtime_core.server.process import serve, serve_models
from runtime_core.server.service import Service
from runtime_core.server.settings import Settings

if TYPE_CHECKING:
    from runtime_core.server import cluster as cluster
else:

    def __getattr__(name: str) -> Any:
        if name != "cluster":  # imported on first use, since it needs Ray
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.cluster")


__all__ = ["Models", "Service", "Settings", "create_app", "models_in", "serve", "serve_models"]
