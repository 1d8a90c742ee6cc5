"""An option or a default is declared once. Whatever cannot be derived from its declaration must agree with it."""

import inspect
import re
import subprocess
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pytest
import typer

from runtime_core import LLM, GenerationOptions, OptionError, check_options
from runtime_core.cli import app
from runtime_core.options.generation import OPTIONS, SAMPLING_OPTIONS
from runtime_core.server import Settings, serve
from runtime_core.server.routes.bodies import Chat

ROOT = Path(__file__).parent.parent

# The options whose check converts the value, so that a caller gives another type than the engine gets.
GIVEN_AS = {
    **dict.fromkeys(["stop", "dry_sequence_breakers"], str | Sequence[str]),
    "lora": str | Sequence[str] | Mapping[str, float | None],
    "response_format": Mapping[str, typing.Any] | type,
    "tools": Sequence[Mapping[str, typing.Any] | Callable[..., typing.Any]],
}

# Adds one declaration to the source as it is imported, and prints what each interface then makes of it.
WITH_A_NEW_OPTION = r"""
import importlib.util, sys
spec = importlib.util.find_spec("runtime_core.options.generation")
source = spec.loader.get_source(spec.name)
added = '    top_a: float = option(0.25, _number(0, 1), "A new option.")\n'
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
exec(source.replace("    min_p: float = ", added + "    min_p: float = "), vars(module))

from runtime_core.cli import main
from runtime_core.server.routes.bodies import Chat
print(module.Options.settle({}, {}, 10).top_a)
print(Chat(messages=[{"role": "user"}], top_a=0.5).options(None, {})["top_a"])
main(["run", "absent.gguf", "-p", "Hello", "--top-a", "2"])
"""


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def test_the_typed_dict_has_every_declared_option_with_its_type():
    declared = {name: GIVEN_AS.get(name, option.type) | None for name, option in OPTIONS.items()}
    assert typing.get_type_hints(GenerationOptions) == declared


def test_one_declaration_reaches_the_engine_the_server_and_the_command_line():
    done = subprocess.run([sys.executable, "-c", WITH_A_NEW_OPTION], capture_output=True, text=True)
    assert done.stderr == "error: top_a is 2.0; use a number from 0 to 1\n"
    assert done.stdout.split() == ["0.25", "0.5"]


def test_a_chat_request_has_a_field_for_every_option():
    assert OPTIONS.keys() - Chat.model_fields.keys() == {"prompt_logprobs"}  # which is `echo` in /v1/completions


def test_the_manual_has_every_sampling_option():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/sampling.md").read_text())
    assert SAMPLING_OPTIONS.keys() - set(re.findall(r"`(\w+)`", " ".join(rows))) == set()


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_takes_its_default_and_refuses_a_wrong_type(name):
    check_options(**{name: OPTIONS[name].default})
    with pytest.raises(OptionError, match=f"^{name} is <object"):
        check_options(**{name: object()})


@pytest.mark.parametrize(
    ("function", "shared"),
    [
        (LLM, ["device", "max_sequences", "max_step_tokens"]),
        (Settings, ["max_queue", "max_body_bytes", "stall_seconds", "drain_seconds", "log_prompts"]),
        (serve, ["host", "port"]),
    ],
)
def test_the_command_has_the_defaults_of_the_library(function, shared):
    flags = {flag.name: flag.default for flag in typer.main.get_command(app).commands["serve"].params}
    library = defaults_of(function)
    assert {name: flags[name] for name in shared} == {name: library[name] for name in shared}
