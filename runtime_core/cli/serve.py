"""`serve`: the HTTP server."""

import importlib.util
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from runtime_core import OptionError
from runtime_core.cli.options import LoadingFlags, start_logging, with_groups
from runtime_core.cli.sampling import SamplingFlags
from runtime_core.options import defaults


def _serving(*names: str, help: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Serving", **settings)


def _on_ray(help: str, **settings: Any) -> Any:
    return Option(help=help, rich_help_panel="Replicas (with the extra ray)", **settings)


@dataclass(frozen=True)
class ReplicaFlags:
    """The flags for serving on Ray. Giving any one of them turns that on."""

    replicas: Annotated[int | None, _on_ray("Serve from this many Ray Serve replicas.", min=1)] = None
    ray_address: Annotated[str | None, _on_ray("A cluster's HOST:PORT, or auto. By default, Ray is started.")] = None
    replica_cpus: Annotated[float | None, _on_ray("Cores for each, and so its threads.", min=0)] = None
    replica_gpus: Annotated[float | None, _on_ray("GPUs for each; 1 on CUDA by default.", min=0)] = None
    replica_npus: Annotated[float | None, _on_ray("Ascend NPUs for each; 1 on CANN by default.", min=0)] = None


@with_groups
def serve(
    loading: LoadingFlags,
    sampling: SamplingFlags,
    replication: ReplicaFlags,
    host: Annotated[str, _serving(help="The address to listen on.")] = defaults.HOST,
    port: Annotated[int, _serving(help="0 takes a free one.", min=0, max=65535)] = defaults.PORT,
    alias: Annotated[str | None, _serving("--alias", "-a", help="The model's name in replies.")] = None,
    api_key: Annotated[list[str] | None, _serving(help="May be repeated. Or set RUNTIME_CORE_API_KEY.")] = None,
    allow_origin: Annotated[list[str] | None, _serving(help="A site whose pages may call it; * for all.")] = None,
    max_queue: Annotated[int, _serving(help="Answers that may wait; more are refused.")] = defaults.MAX_QUEUE,
    max_body_bytes: Annotated[int, _serving(help="Most bytes in a request.")] = defaults.MAX_BODY_BYTES,
    stall_seconds: Annotated[float, _serving(help="A longer step counts as a stuck device.")] = defaults.STALL_SECONDS,
    drain_seconds: Annotated[
        float, _serving(help="At SIGTERM, the time left to answers under way.")
    ] = defaults.DRAIN_SECONDS,
    log_prompts: Annotated[bool, _serving("--log-prompts", help="Write prompts into the log.")] = False,
) -> None:
    """Serve OpenAI's and llama-server's routes. Sampling options are the defaults for requests."""
    from runtime_core import server  # slow to import

    settings = server.Settings(
        name=alias or (Path(loading.model).resolve().name if os.path.exists(loading.model) else loading.model),
        api_keys=api_key or server.settings.keys_from_the_environment(),
        allowed_origins=[origin.rstrip("/") for origin in allow_origin or ()],
        defaults={name: value for name, value in sampling.keywords().items() if value is not None},
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        stall_seconds=stall_seconds,
        drain_seconds=drain_seconds,
        log_prompts=log_prompts,
    )
    start_logging(loading.verbose)
    logging.getLogger(server.__name__).setLevel(logging.INFO)
    if replication == ReplicaFlags():
        return server.serve(loading.load, settings, host=host, port=port)
    if not (importlib.util.find_spec("ray") and importlib.util.find_spec("grpc")):  # plain Ray comes without gRPC
        raise OptionError(
            "replicas need Ray Serve", remedy='install the extra ray from the repository: pip install ".[ray]"'
        )
    replicas = server.cluster.Replicas(
        count=replication.replicas or defaults.REPLICAS,
        cpus=replication.replica_cpus,
        gpus=replication.replica_gpus,
        npus=replication.replica_npus,
    )
    server.cluster.serve(
        loading.model, loading.keywords(), settings, replicas, address=replication.ray_address, host=host, port=port
    )
