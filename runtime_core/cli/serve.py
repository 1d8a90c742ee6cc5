"""`serve`: the HTTP server."""

import importlib.util
import logging
import os
import re
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import runtime_core
from runtime_core import OptionError
from runtime_core.cli.completion import complete_model
from runtime_core.cli.files import read_file
from runtime_core.cli.options import LoadingFlags, panel, parse_size, start_logging, with_groups
from runtime_core.cli.sampling import SamplingFlags
from runtime_core.options import defaults

_ADDRESS = re.compile(r"(?:https?://[^/]+|(?:www\.)?(?:hf|huggingface)\.co)/(?P<path>[^?#]+)")

_serving = panel("Serving")
_on_ray = panel("Replicas (with the extra ray)")
_several = panel("Several models")


@dataclass(frozen=True)
class ServedFlags(LoadingFlags):
    """The loading flags, with any number of models."""

    model: Annotated[
        str,
        Argument(
            help="A GGUF file, a folder, a hub id or a name from `list`, which NAME= may precede.",
            show_default=False,
            autocompletion=complete_model,
        ),
    ] = ""
    others: Annotated[
        list[str] | None,
        Argument(help="Further models, each loaded when it is asked for.", autocompletion=complete_model),
    ] = None
    models_dir: Annotated[Path | None, _several(help="Serve every model in this folder.", metavar="DIR")] = None

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in super().keywords().items() if name not in ("others", "models_dir")}

    def sources(self, alias: str | None) -> dict[str, str]:
        """Return the file, folder or hub id of each model, by its name."""
        from runtime_core import server

        given = [self.model, *(self.others or ())] if self.model else []
        is_alone = len(given) == 1 and not self.models_dir
        if not (given or self.models_dir):
            raise BadParameter("give a model, or --models-dir")
        if not given and self.adapters():
            raise BadParameter("adapters belong to the first model that is named, so name one", param_hint="--lora")
        if alias and not is_alone:
            raise BadParameter("it is for one model; write NAME=MODEL for each of several", param_hint="--alias")
        named = [_with_name(text, is_alone=is_alone) for text in given]
        if self.models_dir:
            named += [(name, str(path)) for name, path in server.models_in(self.models_dir).items()]
        sources: dict[str, str] = {}
        for name, source in named:
            if sources.setdefault(alias or name, source) != source:
                raise OptionError(f"{sources[name]} and {source} are both named {name}", remedy="write NAME=MODEL")
        return sources

    def check_files(self) -> None:
        """Open the named models and adapters now, so that a slip need not wait for a request."""
        from runtime_core.formats.adapter_files import open_adapter  # slow to import

        for text in filter(None, [self.model, *(self.others or ())]):
            runtime_core.inspect(_with_name(text, is_alone=False)[1])
        for adapter in self.adapters():
            open_adapter(adapter.source)


def _with_name(text: str, *, is_alone: bool) -> tuple[str, str]:
    """Split [NAME=]MODEL. Among several, a file is named without its suffix, as in --models-dir."""
    name, _, source = text.partition("=")
    if os.path.exists(text):
        name = Path(text).resolve().name if is_alone else Path(os.path.abspath(text)).name.removesuffix(".gguf")
        return name, text
    if address := _ADDRESS.match(text):  # it was pasted, and its query may hold =
        path = urllib.parse.unquote(address["path"]).split("/")
        if len(path) > 2 and path[-1].endswith(".gguf"):
            return path[-1] if is_alone else path[-1].removesuffix(".gguf"), text
        if address[0] != text or "://" in text or len(path) > 2:  # Ollama's clients ask for hf.co/owner/name as it is
            return "/".join(path[:2]), text
    return (name, source) if name and source else (text, text)


def _keys_in(path: Path | None) -> list[str]:
    """As in llama-server, a line that begins with # is a comment."""
    if path is None:
        return []
    keys = [key for line in read_file(path).splitlines() if (key := line.strip()) and not key.startswith("#")]
    if not keys:  # whoever gave it meant to guard the server
        raise OptionError(f"{path} holds no key", remedy="write one on each line")
    return keys


@dataclass(frozen=True)
class ReplicaFlags:
    """The flags for serving on Ray. Giving any one of them turns that on."""

    replicas: Annotated[int | None, _on_ray(help="Serve from this many Ray Serve replicas.", min=1)] = None
    ray_address: Annotated[str | None, _on_ray(help="A cluster's HOST:PORT, or auto. By default, Ray is started.")] = (
        None
    )
    replica_cpus: Annotated[float | None, _on_ray(help="Cores for each, and so its threads.", min=0)] = None
    replica_gpus: Annotated[float | None, _on_ray(help="GPUs for each; 1 on CUDA by default.", min=0)] = None
    replica_npus: Annotated[float | None, _on_ray(help="Ascend NPUs for each; 1 on CANN by default.", min=0)] = None


@with_groups
def serve(
    loading: ServedFlags,
    sampling: SamplingFlags,
    replication: ReplicaFlags,
    open_page: Annotated[bool, Option("--open", help="Open the chat page in the browser, once it is ready.")] = False,
    host: Annotated[str, Option(help="The address to listen on.")] = defaults.HOST,
    port: Annotated[int, Option(help="0 takes a free one.", min=0, max=65535)] = defaults.PORT,
    alias: Annotated[str | None, _serving("--alias", "-a", help="The model's name in replies.")] = None,
    api_key: Annotated[list[str] | None, Option(help="May be repeated. Or set RUNTIME_CORE_API_KEY.")] = None,
    api_key_file: Annotated[Path | None, _serving(help="Further keys, one on each line.", metavar="FILE")] = None,
    allow_origin: Annotated[list[str] | None, _serving(help="A site whose pages may call it; * for all.")] = None,
    max_queue: Annotated[int, _serving(help="Answers that may wait; more are refused.")] = defaults.MAX_QUEUE,
    max_body_bytes: Annotated[
        int, _serving(parser=parse_size, metavar="SIZE", help="Most bytes in a request, such as 32M.")
    ] = defaults.MAX_BODY_BYTES,
    stall_seconds: Annotated[float, _serving(help="A longer step counts as a stuck device.")] = defaults.STALL_SECONDS,
    drain_seconds: Annotated[
        float, _serving(help="At SIGTERM, the time left to answers under way.")
    ] = defaults.DRAIN_SECONDS,
    log_prompts: Annotated[bool, _serving("--log-prompts", help="Write prompts into the log.")] = False,
    llama_variables: Annotated[  # `ServeCommand` has acted on it
        bool, _serving("--llama-variables", help="Read LLAMA_ARG_ variables beside a plain MODEL too.")
    ] = False,
    models_max: Annotated[int, _several(help="Most loaded at once; 0 leaves it to memory.")] = defaults.MODELS_MAX,
    idle_seconds: Annotated[float | None, _several(help="Unload a model after so long without a request.")] = None,
) -> None:
    """Serve the chat page, and OpenAI's, Anthropic's, Ollama's and llama-server's routes.

    runtime-core serve HuggingFaceTB/SmolLM2-135M-Instruct --open

    Sampling options are the defaults for requests. With -m, -hf or no model, LLAMA_ARG_ variables are read.
    """
    from runtime_core import server  # slow to import

    idle_seconds = None if idle_seconds == -1 else idle_seconds  # llama-server's word for never
    sources = loading.sources(alias)
    name, source = next(iter(sources.items()))
    request_defaults = sampling.keywords() | {"lora": [x.name for x in loading.adapters() if not x.is_named] or None}
    settings = server.Settings(
        name=name,
        api_keys=[*(api_key or server.settings.keys_from_the_environment()), *_keys_in(api_key_file)],
        allowed_origins=[origin.strip().rstrip("/") for origins in allow_origin or () for origin in origins.split(",")],
        defaults={name: value for name, value in request_defaults.items() if value is not None},
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        stall_seconds=stall_seconds,
        drain_seconds=drain_seconds,
        log_prompts=log_prompts,
        models_max=models_max,
        idle_seconds=idle_seconds,
        open_page=open_page,
    )
    start_logging(loading.verbose)
    logging.getLogger(server.__name__).setLevel(logging.INFO)
    options = loading.keywords()
    on_demand = len(sources) > 1 or loading.models_dir or idle_seconds
    if on_demand and not replication.ray_address:
        loading.check_files()
    if replication == ReplicaFlags():
        if on_demand:
            return server.serve_models(server.Models(sources, options, settings), host=host, port=port)
        return server.serve(lambda: runtime_core.LLM(source, **options), settings, host=host, port=port, source=source)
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
        sources if on_demand else source,
        options,
        settings,
        replicas,
        address=replication.ray_address,
        host=host,
        port=port,
    )
