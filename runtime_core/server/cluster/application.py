"""The deployments that Ray Serve runs."""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from runtime_core import LLM, OptionError
from runtime_core.options import defaults
from runtime_core.server.cluster.frontend import Frontend
from runtime_core.server.cluster.replica import Replica
from runtime_core.server.cluster.router import PrefixRouter
from runtime_core.server.loader import Sources, check_models
from runtime_core.server.settings import Settings, keys_from_the_environment

_UNLIMITED = 10_000  # Ray's limit on an actor's requests; the replica's own queue refuses first, in OpenAI's form
_GRACE_SECONDS = 5  # the ingress outlives the replicas by this much, so that it can send their clients an error
_QUIET = {"enable_access_log": False}


@dataclass(frozen=True, kw_only=True)
class Replicas:
    """The number of replicas, and the resources that each one reserves from Ray."""

    count: int = defaults.REPLICAS
    cpus: float | None = None
    gpus: float | None = None
    npus: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or self.count < 1:
            raise OptionError(f"the count of replicas is {self.count!r}", remedy="use at least 1")
        for name in ("cpus", "gpus", "npus"):
            amount = getattr(self, name) or 0
            if not (isinstance(amount, int | float) and (0 <= amount <= 1 or (amount > 1 and amount % 1 == 0))):
                raise OptionError(
                    f"a replica's {name} are {amount!r}", remedy="use a whole number, or a fraction of one"
                )


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """Build the application of a Ray Serve config, whose `args` are `model`, `options`, `settings` and `replicas`."""
    return _call_with_section(_application, "args", arguments)


def model_deployment(model: str | Sources, options: Mapping[str, Any], settings: Settings, replicas: Replicas) -> Any:
    """Return the replicas' deployment. `options` are the keywords of `LLM`, whose names are checked here."""
    _call_with_section(inspect.signature(LLM).bind, "options", {"model": model, **options})
    if isinstance(model, Mapping):
        check_models(model, options)
    if options.get("trace") and replicas.count > 1:
        raise OptionError("the replicas would write one trace over another", remedy="trace a single one")
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas.count,
        ray_actor_options={
            "num_cpus": (options.get("threads") or 1) if replicas.cpus is None else replicas.cpus,
            "num_gpus": replicas.gpus or 0,
            "resources": {"NPU": replicas.npus} if replicas.npus else {},
        },
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=1,  # at the first start only; a replacement is tried again and again
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config=_QUIET | {"log_level": logging.getLogger("ray.serve").getEffectiveLevel()},
    )
    unguarded = dataclasses.replace(settings, api_keys=(), allowed_origins=())  # the frontend checks these
    return deployment.bind(model, options, unguarded, logging.getLogger("runtime_core").getEffectiveLevel())


class Ingress:
    """The frontend as a deployment, for clients that come through Ray's HTTP proxies."""

    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        keys = settings.api_keys or keys_from_the_environment()
        self._frontend = Frontend(replicas, dataclasses.replace(settings, api_keys=keys))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._frontend.app


def _application(
    model: str | Sources, options: Any = None, settings: Any = None, replicas: Any = None
) -> serve.Application:
    named = {} if isinstance(model, Mapping) else {"name": model}
    server_settings = _call_with_section(Settings, "settings", {**named, **(settings or {})})
    resources = _call_with_section(Replicas, "replicas", replicas or {})
    models = model_deployment(model, options or {}, server_settings, resources)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=server_settings.drain_seconds + _GRACE_SECONDS,
        logging_config=_QUIET,
    )
    return ingress.bind(models, server_settings)


def _call_with_section(function: Callable[..., Any], section: str, keywords: Mapping[str, Any]) -> Any:
    """Call `function` with a section of the config file, and report a wrong or missing key as an `OptionError`."""
    try:
        return function(**keywords)
    except TypeError as error:
        raise OptionError(f"{section}: {str(error).rpartition('() ')[2]}", remedy="correct the config file") from None
