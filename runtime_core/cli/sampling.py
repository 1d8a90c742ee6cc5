"""The flags for generation options, which are derived from the options' declarations."""

import inspect
import json
from typing import Annotated, Any

import typer

from runtime_core.cli.options import parse_pairs
from runtime_core.options.declaration import Declaration
from runtime_core.options.generation import DRAFT_LENGTH_OPTIONS, OPTIONS, SAMPLING_OPTIONS, check_options

_PANEL = "Sampling (by default, as the model declares)"
_SHORT_FLAGS = {"max_tokens": ["-n"]}
# The options that are not a single number or a switch arrive as text. Each has its type for Typer, and a metavar.
_TEXT_FLAGS: dict[str, tuple[Any, str | None]] = {
    "logit_bias": (list[str], "ID=BIAS"),
    "stop": (list[str], None),
    "chat_template_kwargs": (str, "JSON"),
}


def _flag(name: str, option: Declaration) -> inspect.Parameter:
    """Describe an option's flag to Typer. A flag that takes a value defaults to None, so that the model may decide."""
    kind, metavar = _TEXT_FLAGS.get(name, (option.plain_type, None))
    word = name.replace("_", "-")
    is_switch = kind is bool
    flag = typer.Option(
        f"--{word}/--no-{word}" if is_switch and option.default else f"--{word}",
        *_SHORT_FLAGS.get(name, []),
        help=option.help,
        metavar=metavar,
        rich_help_panel=_PANEL if name in SAMPLING_OPTIONS and name not in DRAFT_LENGTH_OPTIONS else None,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default if is_switch else None,
        annotation=Annotated[kind | None, flag],
    )


class SamplingFlags:
    """A group for `with_groups`, with a flag for each generation option that declares help."""

    __signature__ = inspect.Signature([_flag(name, option) for name, option in OPTIONS.items() if option.help])

    def __init__(self, **values: Any) -> None:
        self.values = values

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments for `LLM.generate`. They are checked now, before the wait for the model."""
        keywords = dict(self.values)
        keywords["logit_bias"] = parse_pairs("--logit-bias", keywords["logit_bias"], int, float)
        try:
            keywords["chat_template_kwargs"] = json.loads(keywords["chat_template_kwargs"] or "null")
        except (ValueError, RecursionError) as error:
            raise typer.BadParameter(f"it is not JSON ({error})", param_hint="--chat-template-kwargs") from None
        check_options(**keywords)
        return keywords
