"""Serves replicas with this process as their frontend, until a signal comes."""

import contextlib
import dataclasses
import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import ray
import ray.serve
from ray.serve.handle import DeploymentHandle

import runtime_core
from runtime_core.options import defaults
from runtime_core.server.cluster import local
from runtime_core.server.cluster.accelerators import with_accelerators
from runtime_core.server.cluster.application import Replicas, model_deployment
from runtime_core.server.cluster.frontend import Frontend
from runtime_core.server.loader import Sources
from runtime_core.server.process import run
from runtime_core.server.settings import Settings


def serve(
    model: str | Sources,
    options: Mapping[str, Any],
    settings: Settings,
    replicas: Replicas,
    *,
    address: str | None = None,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
) -> None:
    """Serve on the Ray cluster at `address`, or else on a private Ray instance. Call this from the main thread.

    If `model` is a dict from names to models, every replica serves them all, and loads each when it is asked for.
    """
    frontend = Frontend(None, settings)

    @contextlib.contextmanager
    def loaded() -> Iterator[str]:
        if not (address or isinstance(model, Mapping)):  # a wrong path need not wait for Ray
            runtime_core.inspect(model)
        wanted = with_accelerators(replicas, options.get("device", "auto"), is_local=not address)
        with _connected(address):
            if not address:
                wanted = _fit_to_machine(wanted, options.get("threads"))
            with _deployed(model_deployment(model, options, settings, wanted)) as frontend.replicas:
                names = ", ".join(model) if isinstance(model, Mapping) else settings.name
                yield f"{names} on {replicas.count} replica{'s' * (replicas.count > 1)}"

    run(frontend.app, loaded(), frontend.drain, settings, host, port)


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[None]:
    is_verbose = logging.getLogger("runtime_core").isEnabledFor(logging.INFO)
    level = logging.INFO if is_verbose else logging.CRITICAL  # Ray logs tracebacks for errors that we report
    logging.getLogger("ray.serve").setLevel(level)
    try:
        if address:
            _join(address, level)
        else:
            local.start(logging_level=level)
            ray.serve.start(proxy_location="Disabled", logging_config={"log_level": level})
        yield
    finally:
        ray.shutdown()


def _join(address: str, level: int) -> None:
    if address == "local" or "://" in address:  # an unguarded instance, or Ray Client, which cannot stream
        raise runtime_core.OptionError(f"{address} is no address of a cluster's head", remedy="use HOST:PORT or auto")
    try:
        ray.init(address, logging_level=level, log_to_driver=level <= logging.INFO)  # other jobs' logs come too
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise runtime_core.OptionError(
            f"cannot join Ray at {address} ({error})", remedy="run this on one of its nodes"
        ) from None


@contextlib.contextmanager
def _deployed(application: ray.serve.Application) -> Iterator[DeploymentHandle]:
    name = f"runtime-core-{secrets.token_hex(4)}"  # so that it replaces nobody's application
    try:
        try:
            handle = ray.serve.run(application, name=name, route_prefix=None)  # no way around the frontend's guard
        except RuntimeError as error:
            raise _startup_error(name, error) from None
        yield handle
    finally:
        ray.serve.delete(name)


def _startup_error(name: str, error: RuntimeError) -> runtime_core.Error:
    """Recover the error of a replica that did not start. Ray keeps only the text of its traceback."""
    status = ray.serve.status().applications.get(name)
    deployments = status.deployments.values() if status else ()
    text = "\n".join([str(error), *(deployment.message for deployment in deployments)])
    if ours := re.findall(r"runtime_core\.errors\.\w+: (.*)", text):
        return runtime_core.Error(ours[-1])
    return runtime_core.Error(f"a replica did not start ({text.strip().splitlines()[-1]})", remedy="-v shows Ray's log")


def _fit_to_machine(replicas: Replicas, threads: int | None) -> Replicas:
    """Share this machine's cores among the replicas, and refuse resources that it lacks: Ray would wait for ever."""
    if replicas.cpus is None:
        share = local.cores() // replicas.count  # with none to spare, they reserve none and get a thread each
        replicas = dataclasses.replace(replicas, cpus=min(share, threads or share))
    for kind, each in (("CPU", replicas.cpus), ("GPU", replicas.gpus), ("NPU", replicas.npus)):
        if each and replicas.count * each > (found := ray.cluster_resources().get(kind, 0)):
            cause = f"{replicas.count} replicas of {each:g} {kind} each do not fit in the {found:g} that Ray finds"
            raise runtime_core.OptionError(cause, remedy=f"lower --replicas or --replica-{kind.lower()}s")
    return replicas
