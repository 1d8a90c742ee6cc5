"""Decides which accelerator a replica reserves from Ray, by asking the plugins of its devices.

A plugin sets `RAY_RESOURCE` in its module to "GPU" or "NPU". That is an attribute of the module, and not of a `Device`,
because the machine that starts the replicas may have no such device to list.
"""

import dataclasses
import logging
from importlib.metadata import entry_points
from typing import Any

import runtime_core
from runtime_core.backend.hooks import ENTRY_POINT_GROUP
from runtime_core.compat import FIRST_RAY_RESOURCES
from runtime_core.server.cluster.application import Replicas

log = logging.getLogger(__name__)

_FIELDS = {"GPU": "gpus", "NPU": "npus"}  # each of Ray's resources, with its field in `Replicas`


def with_accelerators(replicas: Replicas, device: str, *, is_local: bool) -> Replicas:
    """Give each replica one accelerator of every kind that `device` needs, unless the user has chosen a number.

    Without a reservation, all the replicas on a machine would take the same accelerator. "auto" reserves none on a
    cluster, where this machine's devices say nothing about the other nodes'.
    """
    if replicas.gpus is not None or replicas.npus is not None:
        return replicas
    if device == "auto" and is_local:
        device = runtime_core.devices()["auto"] or "auto"
    amounts: dict[str, Any] = {}
    for backend in _backends(device):
        try:
            resource = _declared_resource(backend)
        except runtime_core.DeviceError as error:
            if not is_local:  # on this machine, the replica will fail with the reason
                log.warning("%s", error)
            resource = None
        resource = resource or FIRST_RAY_RESOURCES.get(backend)
        if resource is not None:
            if resource not in tuple(_FIELDS):
                cause = f"the plugin {backend} sets RAY_RESOURCE to {resource!r:.60}"
                raise runtime_core.DeviceError(cause, remedy="use 'GPU' or 'NPU' there, or leave it out")
            amounts[_FIELDS[resource]] = 1
    return dataclasses.replace(replicas, **amounts)


def _backends(device: str) -> list[str]:
    """Return the backends that are named in a device such as "NAME:0", or in a split such as "NAME=20,OTHER"."""
    names = {part.partition("=")[0].partition(":")[0].strip().lower() for part in device.split(",")}
    return sorted(names - {"auto"})


def _declared_resource(backend: str) -> Any:
    """Import a backend's plugin and return its `RAY_RESOURCE`, or None if it sets none. No device is opened."""
    remedy = "if its replicas need an accelerator, give --replica-gpus or --replica-npus"
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name.lower() == backend:
            try:
                return getattr(entry.load(), "RAY_RESOURCE", None)
            except (Exception, SystemExit) as error:  # it may need a library that only the replicas' machines have
                cause = f"the plugin {backend} cannot be imported on this machine ({error!s:.200})"
                raise runtime_core.DeviceError(cause, remedy=remedy) from error
    raise runtime_core.DeviceError(f"the backend {backend!r:.60} is not installed on this machine", remedy=remedy)
