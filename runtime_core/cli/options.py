"""The flags that several commands share, and the decorator that lets a command take a group of them."""

import functools
import inspect
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import runtime_core
from runtime_core.cli.adapters import Adapter, parse_adapters
from runtime_core.cli.completion import complete_model
from runtime_core.cli.files import read_file
from runtime_core.cli.terminal import escaped
from runtime_core.options import defaults

Model = Annotated[
    str,
    Argument(
        help="A GGUF file, a folder, a name from `list`, or a hub id: owner/name[:Q4_K_M]. Or give -m or -hf.",
        show_default=False,
        autocompletion=complete_model,
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Text = Annotated[str | None, Option("--prompt", "-p", help="The text.")]
TextFile = Annotated[Path | None, Option("--file", "-f", help="Read the text from a file; - is standard input.")]
BackendOptions = Annotated[list[str] | None, Option(help="May be repeated.", metavar="NAME=VALUE")]
System = Annotated[str | None, Option(help="A system message.")]
Images = Annotated[list[Path] | None, typer.Option("--image", help="A picture to show. Repeat it for more.")]
History = Annotated[
    bool,
    Option(envvar="RUNTIME_CORE_HISTORY", help="Keep what is typed, for the up arrow.", rich_help_panel="Chat"),
]

_LONGER_STEP = defaults.MAX_STEP_TOKENS_WITH_EXPERTS
_KV_TYPE_FLAGS = ("--kv-type", "-ctk", "-ctv")  # llama.cpp has one flag for keys and one for values


def verbose_flag(make: Callable[..., Any] = Option) -> Any:
    """Declare -v, which may be repeated. `make` can put it into a panel of the help."""
    return make("--verbose", "-v", count=True, metavar="", show_default=False, help="Log decisions; -vvv, steps.")


def panel(title: str) -> Callable[..., Any]:
    """Return an `Option` whose flags are listed under this title. A flag in no panel is listed first."""
    return functools.partial(Option, rich_help_panel=title)


_loading = panel("Loading")
_memory = panel("Memory and batching")
_images = panel("Images")
_adapters = panel("Adapters")
_draft = panel("Drafts (speculative decoding)")


def parse_size(value: str | int) -> int:
    """Parse a number of bytes, such as 4096, 512M or 1.5GiB. Every unit is a power of 1024, as in Docker."""
    if found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", str(value).strip().upper()):
        return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))
    try:
        return int(value)
    except ValueError:
        raise typer.BadParameter(f"it takes a size such as 4096, 512M or 1.5G, not {value!r:.60}") from None


def _parse_layers(value: str) -> int:
    try:
        return -1 if value in ("all", "auto") else int(value)
    except ValueError:
        raise typer.BadParameter(f"it takes a number or all, not {value!r:.60}") from None


def _keep_default(context: typer.Context, parameter: typer.CallbackParam, value: int) -> Any:
    """Pass a flag that was left out on as its own default, which parsing would turn into a plain int."""
    source = context.get_parameter_source(parameter.name or "")
    return parameter.default if source and source.name == "DEFAULT" else value


@dataclass(frozen=True)
class LoadingFlags:
    """The flags that become the arguments of `LLM`."""

    model: Model
    device: Annotated[str, Option(help="auto, a backend, backend:id, or a split: openvino=20,numpy.")] = "auto"
    n_gpu_layers: Annotated[
        int | None,
        _loading(
            *("--n-gpu-layers", "-ngl"),
            parser=_parse_layers,
            metavar="N|all",
            help="The last layers on the device, the rest on the CPU.",
        ),
    ] = None
    cpu_moe: Annotated[bool, _loading("--cpu-moe", "-cmoe", help="Run every layer's experts on the CPU.")] = False
    n_cpu_moe: Annotated[
        int | None, _loading("--n-cpu-moe", "-ncmoe", min=0, help="Run the first layers' experts on the CPU.")
    ] = None
    ctx_size: Annotated[int | None, Option("--ctx-size", "-c", help="Most tokens in a prompt and its answer.")] = None
    threads: Annotated[int | None, _loading("--threads", "-t", help="By default, the cores that may be used.")] = None
    quantize: Annotated[str | None, _loading(help="Quantise float weights as they load.", metavar="q8_0|q4_0")] = None
    chat_template: Annotated[str | None, _loading(help="In place of the model's.", metavar="JINJA|FILE")] = None
    mmproj: Annotated[
        str | None, _images("--mmproj", "-mm", help="A GGUF's vision tower, if it is not found.", metavar="FILE")
    ] = None
    mmproj_auto: Annotated[
        bool | None, _images("--mmproj-auto/--no-mmproj", help="Insist on taking images, or take none.")
    ] = None
    kv_type: Annotated[
        list[str] | None,
        _memory(*_KV_TYPE_FLAGS, help="How KV is stored; q8_0 takes half the memory.", metavar="TYPE"),
    ] = None
    kv_cache_bytes: Annotated[
        int | None, _memory(parser=parse_size, metavar="SIZE", help="Most memory for KV, such as 1G.")
    ] = None
    prefix_cache_tokens: Annotated[int | None, _memory(help="Most KV kept for later prompts; 0 keeps none.")] = None
    max_sequences: Annotated[int, _memory("--max-sequences", "-np", help="Most answers in one step.")] = (
        defaults.MAX_SEQUENCES
    )
    max_step_tokens: Annotated[
        int, _memory(callback=_keep_default, help=f"Most tokens in one step; {_LONGER_STEP} for experts with no GPU.")
    ] = defaults.MAX_STEP_TOKENS
    backend_option: Annotated[list[str] | None, _loading(help="May be repeated.", metavar="NAME=VALUE")] = None
    trace: Annotated[Path | None, _loading(help="Write a timeline for Perfetto to this file.")] = None
    lora: Annotated[
        list[str] | None,
        _adapters(help="A PEFT folder, GGUF adapter or hub id. May be repeated.", metavar="[NAME=]PATH"),
    ] = None
    lora_scaled: Annotated[list[str] | None, _adapters(help="The same, with a scale.", metavar="[NAME=]PATH:SCALE")] = (
        None
    )
    draft: Annotated[
        str | None,
        _draft("--draft", help="A small model, an EAGLE-3 or DFlash head, mtp or ngram."),
    ] = None
    draft_device: Annotated[str | None, _draft(help="By default, the model's.")] = None
    draft_strategy: Annotated[str | None, _draft(help="In place of the one that is detected.")] = None
    verbose: Annotated[int, verbose_flag(_loading)] = 0

    def load(self) -> "runtime_core.LLM":
        start_logging(self.verbose)
        return runtime_core.LLM(self.model, **self.keywords())

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments for `LLM`."""
        others = ("model", "n_cpu_moe", "mmproj_auto", "backend_option", "lora_scaled", "verbose")
        same = {name: value for name, value in vars(self).items() if name not in others}
        if self.mmproj is not None and self.mmproj_auto is False:
            raise typer.BadParameter("give only one of --mmproj and --no-mmproj")
        return same | {
            # With 0 or -1, llama.cpp's users leave the choice to the program.
            "ctx_size": self.ctx_size or None,
            "threads": None if self.threads == -1 else self.threads,
            "max_sequences": defaults.MAX_SEQUENCES if self.max_sequences == -1 else self.max_sequences,
            "n_gpu_layers": None if self.n_gpu_layers == -1 else self.n_gpu_layers,
            "chat_template": _chat_template(self.chat_template),
            "mmproj": self.mmproj_auto if self.mmproj is None else self.mmproj,
            "cpu_moe": cpu_moe_of(self.cpu_moe, self.n_cpu_moe),
            "kv_type": kv_type_of(self.kv_type),
            "backend_options": backend_options(self.backend_option),
            "lora": {each.name: (each.source, each.scale) for each in self.adapters()} or None,
        }

    def adapters(self) -> list[Adapter]:
        return parse_adapters(self.lora or [], self.lora_scaled or [])


def _chat_template(source: str | None) -> str | None:
    """`LLM` reads a regular file itself, but not a pipe."""
    is_a_pipe = source == "-" or (source and os.path.exists(source) and not os.path.isfile(source))
    return read_file(source) if source and is_a_pipe else source


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take groups of flags. A group is a parameter that is annotated with a class.

    Typer sees the parameters of that class in the group's place, and the command receives an instance of it.
    """
    parameters = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in parameters.items() if isinstance(each.annotation, type)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{member: values.pop(member) for member in members[name]})
        command(**values)

    flags: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        flags += members[name].values() if name in groups else [parameter]
    flags.sort(key=lambda flag: (flag.name != "model", flag.name not in parameters))  # the help's order
    wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


def cpu_moe_of(every_layer: bool, layers: int | None) -> bool | int:
    """The value of `cpu_moe` for the flags --cpu-moe and --n-cpu-moe."""
    if every_layer and layers is not None:
        raise typer.BadParameter("give only one of --cpu-moe and --n-cpu-moe")
    return layers or every_layer


def kv_type_of(types: list[str] | None) -> str | None:
    if len({name.lower() for name in types or ()}) > 1:
        raise typer.BadParameter(
            "keys and values are stored in the same type, so give only one", param_hint="--kv-type"
        )
    return types[0] if types else None


def backend_options(entries: list[str] | None) -> dict[str, str]:
    return parse_pairs("--backend-option", entries, str, str)


def parse_pairs(
    flag: str, entries: list[str] | None, key: Callable[[str], Any], value: Callable[[str], Any]
) -> dict[Any, Any]:
    """Parse the KEY=VALUE entries of a repeated flag, converting each side with `key` and `value`."""
    try:
        return {key(left): value(right) for left, right in (entry.split("=", 1) for entry in entries or [])}
    except ValueError:
        raise typer.BadParameter(f"each takes a key, = and a value, not {entries}", param_hint=flag) from None


class _EscapingFormatter(logging.Formatter):
    """A record may quote a file's or a model's name, which must not steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record))


def start_logging(verbosity: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(levelname)s: %(message)s"))
    logger = logging.getLogger("runtime_core")  # plugins log beneath it
    logger.handlers = [handler]
    levels = (logging.WARNING, logging.INFO, logging.DEBUG, runtime_core.TRACE)
    logger.setLevel(levels[min(verbosity, 3)])
