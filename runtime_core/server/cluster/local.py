"""Starts a private Ray instance, which listens only on loopback and makes no outside connection."""

import os
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node is 127.0.0.1, not found by a route to 8.8.8.8
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # these would listen on every address
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
}


def start(**options: Any) -> None:
    """Start Ray, with patches for the behaviour that it has no setting for.

    If a later Ray renames something that is patched, the start fails, and so nothing is exposed.
    """
    os.environ.update(_ENVIRONMENT)
    ray_constants.ENABLE_RAY_CLUSTER = False  # it was read as Ray was imported
    # Even with the dashboard and the reports off, the dashboard's process would ask the clouds' metadata addresses.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # or it would ask Google's metadata address about any that it finds
            runtime_env={"worker_process_setup_hook": f"{__name__}.{hold_to_loopback.__name__}"},
            **options,
        )


def hold_to_loopback() -> None:
    """Bind each replica's gRPC port to loopback, in place of every address. Ray calls this in each worker."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")


def cores() -> int:
    """Return the physical cores that may be used. Ray's count obeys the container's quota, but not CPU affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or allowed
    within_quota = int(ray.cluster_resources().get("CPU", 1))
    return max(1, min(allowed, physical, within_quota))
