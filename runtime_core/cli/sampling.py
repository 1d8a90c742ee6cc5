"""The flags for generation options, most of which are derived from the options' declarations."""

import inspect
import json
import re
from typing import Annotated, Any, Literal

import typer

from runtime_core.cli import files, terminal
from runtime_core.cli.options import parse_pairs
from runtime_core.options.declaration import Declaration
from runtime_core.options.generation import DRAFT_LENGTH_OPTIONS, OPTIONS, SAMPLING_OPTIONS, check_options

_SAMPLING_PANEL = "Sampling (by default, as the model declares)"
_FORM_PANEL = "The answer's form"
_PANELS = {  # None is the first panel, for what most people need
    **dict.fromkeys(SAMPLING_OPTIONS, _SAMPLING_PANEL),
    **dict.fromkeys(DRAFT_LENGTH_OPTIONS, "A draft's length"),
    **dict.fromkeys(["max_tokens", "temperature"]),
}
_SHORT_FLAGS = {"max_tokens": ["-n"]}
# The options that are not a single number or a switch arrive as text. Each has its type for Typer.
_TEXT_FLAGS: dict[str, Any] = {"logit_bias": list[str], "stop": list[str], "chat_template_kwargs": str}
_METAVARS = {
    "logit_bias": "ID=BIAS",
    "chat_template_kwargs": "JSON",
    "num_assistant_tokens": "N",  # these two are short, so that their long flags fit 80 columns
    "assistant_confidence_threshold": "P",
}


def _flag(name: str, option: Declaration) -> inspect.Parameter:
    """Describe an option's flag to Typer. A flag that takes a value defaults to None, so that the model may decide."""
    kind = _TEXT_FLAGS.get(name, option.plain_type)
    word = name.replace("_", "-")
    is_switch = kind is bool
    flag = typer.Option(
        f"--{word}/--no-{word}" if is_switch and option.default else f"--{word}",
        *_SHORT_FLAGS.get(name, []),
        help=option.help,
        metavar=_METAVARS.get(name),
        rich_help_panel=_PANELS.get(name, _FORM_PANEL),
    )
    return _parameter(name, kind, flag, default=option.default if is_switch else None)


def _form_flag(name: str, kind: Any, *spellings: str, help: str, metavar: str) -> inspect.Parameter:
    return _parameter(name, kind, typer.Option(*spellings, help=help, metavar=metavar, rich_help_panel=_FORM_PANEL))


def _parameter(name: str, kind: Any, flag: Any, default: object = None) -> inspect.Parameter:
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


class SamplingFlags:
    """A group for `with_groups`, with a flag for each generation option that declares help, and a few more."""

    __signature__ = inspect.Signature(
        [
            _form_flag("json_schema", str, "--json-schema", "-j", help="Answer in such JSON.", metavar="JSON|FILE"),
            _form_flag("grammar", str, help="Answer in this grammar.", metavar="GBNF"),
            _form_flag("reasoning", Literal["on", "off", "auto"], help="Whether to think.", metavar="on|off|auto"),
            _form_flag("reasoning_effort", str, help="Such as low or high.", metavar="LEVEL"),
            *(_flag(name, option) for name, option in OPTIONS.items() if option.help),
        ]
    )

    def __init__(self, **values: Any) -> None:
        self.values = values

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments for `LLM.generate`. They are checked now, before the wait for the model."""
        keywords = dict(self.values)
        if keywords["max_tokens"] in (-1, -2):  # llama.cpp's words for no limit
            keywords["max_tokens"] = None
        if keywords["seed"] == -1:
            terminal.note("note: -1 is a seed like any other; leave out --seed for a random one")
        biases = [re.sub(r"^(\d+)(?=[+-])", r"\1=", entry) for entry in keywords["logit_bias"] or ()]  # as in 15043+1
        keywords["logit_bias"] = parse_pairs("--logit-bias", biases, int, float)
        keywords["response_format"] = _response_format(keywords.pop("json_schema"))
        keywords["chat_template_kwargs"] = _template_arguments(
            keywords["chat_template_kwargs"], keywords.pop("reasoning"), keywords.pop("reasoning_effort")
        )
        check_options(**keywords)
        return keywords


def _response_format(schema: str | None) -> dict[str, Any] | None:
    if schema is None:
        return None
    if schema == "json":  # Ollama's --format json
        return {"type": "json_object"}
    text = schema if schema.lstrip().startswith(("{", "[")) else files.read_file(schema)
    return {"type": "json_schema", "json_schema": {"schema": _parse_json("--json-schema", text)}}


def _template_arguments(text: str | None, reasoning: str | None, effort: str | None) -> Any:
    arguments = _parse_json("--chat-template-kwargs", text or "null")
    added: dict[str, object] = {} if effort is None else {"reasoning_effort": effort}
    if reasoning in ("on", "off") or effort == "none":
        added["enable_thinking"] = reasoning == "on"
    return (arguments or {}) | added if added and isinstance(arguments, dict | None) else arguments


def _parse_json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it is not JSON ({error})", param_hint=flag) from None
