"""Serves the same routes from several Ray Serve replicas, behind one frontend. It needs the extra `ray`."""

from runtime_core.server.cluster.application import Replicas, build
from runtime_core.server.cluster.process import serve

__all__ = ["Replicas", "build", "serve"]
