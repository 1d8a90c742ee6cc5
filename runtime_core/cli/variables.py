"""The LLAMA_ARG_ variables with which llama-server's containers are configured. Only `serve` reads them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runtime_core import OptionError
from runtime_core.cli import terminal
from runtime_core.cli.spellings import NOT_NEEDED, Line, with_hub_file

PREFIX = "LLAMA_ARG_"
PARAMETERS = {  # by variable, the parameter of `serve` that it sets
    **dict.fromkeys(["MODEL", "MODEL_URL", "HF_REPO"], "model"),
    **dict.fromkeys(["CACHE_TYPE_K", "CACHE_TYPE_V"], "kv_type"),
    **dict.fromkeys(["CHAT_TEMPLATE", "CHAT_TEMPLATE_FILE"], "chat_template"),
    **dict.fromkeys(["SPEC_DRAFT_MODEL", "SPEC_DRAFT_HF_REPO"], "draft"),
    "CORS_ORIGINS": "allow_origin",
    "N_PARALLEL": "max_sequences",
    "N_PREDICT": "max_tokens",
    "REPEAT_PENALTY": "repetition_penalty",
    "UBATCH": "max_step_tokens",
    **{
        name.upper(): name
        for name in (
            *("alias", "api_key_file", "host", "port", "models_dir", "models_max"),
            *("cpu_moe", "ctx_size", "device", "mmproj", "mmproj_auto", "n_cpu_moe", "n_gpu_layers", "threads"),
            *("chat_template_kwargs", "reasoning", "reasoning_effort"),
            *("frequency_penalty", "min_p", "presence_penalty", "temperature", "top_k", "top_p"),
        )
    },
}
_LISTS = ("kv_type", "allow_origin")
_RIVALS = {  # the flags that win over a parameter's variable, besides its own
    "api_key_file": {"--api-key"},
    "cpu_moe": {"--n-cpu-moe", "-ncmoe"},
    "n_cpu_moe": {"--cpu-moe", "-cmoe"},
    "mmproj": {"--no-mmproj"},
    "mmproj_auto": {"--mmproj", "-mm"},
    "reasoning": {"--reasoning-effort"},
}
_NOT_NEEDED = {
    "BATCH": "--batch-size",
    "CONT_BATCHING": "--cont-batching",
    "EMBEDDINGS": "--embeddings",
    "ENDPOINT_METRICS": "--metrics",
    "FLASH_ATTN": "--flash-attn",
    "JINJA": "--jinja",
    "RERANKING": "--reranking",
}
_PROTECTIVE = {  # whoever set one of these would be less safe than they think, so each is refused with this remedy
    **dict.fromkeys(["SSL_CERT_FILE", "SSL_KEY_FILE"], "unset it, and put a proxy with TLS in front"),
    "API_KEY": "set RUNTIME_CORE_API_KEY in its place",
    "OFFLINE": "set HF_HUB_OFFLINE=1 in its place",
}
_SWITCHES = {"enabled": "1", "disabled": "0"}  # the words of llama.cpp's that Typer lacks


class Setting(NamedTuple):
    variable: str
    value: Any


def settings_in(environment: Mapping[str, str], line: Line) -> dict[str, Setting]:
    """Return what the variables set, by parameter, and warn of each that has no effect. An empty one is unset."""
    given = {name.removeprefix(PREFIX): text for name, text in environment.items() if name.startswith(PREFIX) and text}
    if given and line.positionals and "--llama-variables" not in line.flags:
        # That is no line of llama-server's, so the variables may be meant for one that runs beside this server.
        names = ", ".join(PREFIX + name for name in sorted(given))
        terminal.note(f"note: not using {names}, since the model is given without -m; --llama-variables uses them")
        return {}
    if "HF_REPO" in given:  # MODEL then only says where llama-server would keep the download
        if file := given.pop("HF_FILE", None):
            given["HF_REPO"] = with_hub_file(given["HF_REPO"], file)
        if given.pop("MODEL", None):
            terminal.note(f"warning: {PREFIX}MODEL has no effect beside {PREFIX}HF_REPO")
    settings: dict[str, Setting] = {}
    for name, text in sorted(given.items()):
        variable, parameter = PREFIX + name, PARAMETERS.get(name)
        if name in _PROTECTIVE:
            raise OptionError(f"{variable} is set, and is not supported", remedy=_PROTECTIVE[name])
        if parameter is None:
            reason = NOT_NEEDED.get(_NOT_NEEDED.get(name, ""), "it is not supported")
            terminal.note(f"warning: {variable} has no effect, since {reason}")
        elif parameter in _LISTS:
            earlier = settings[parameter].value if parameter in settings else []
            settings[parameter] = Setting(variable, [*earlier, text])
        elif parameter in settings:
            raise OptionError(f"{settings[parameter].variable} and {variable} are both set", remedy="unset one")
        elif not line.flags & _RIVALS.get(parameter, set()):
            is_switch = parameter in ("cpu_moe", "mmproj_auto")
            settings[parameter] = Setting(variable, _SWITCHES.get(text, text) if is_switch else text)
    return settings
