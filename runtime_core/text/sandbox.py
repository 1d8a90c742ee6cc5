"""Jinja as transformers sets it up for chat templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runtime_core.errors import PromptError


def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_reject, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson`, which escapes HTML and sorts keys. No model was trained on such JSON."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _reject(reason: object) -> NoReturn:
    raise PromptError(f"the model's chat template rejects the conversation: {reason}")
