"""Chat templates, rendered as transformers renders them, in a sandbox."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime_core.errors import Error, OptionError, PromptError
from runtime_core.formats import Checkpoint
from runtime_core.formats.files import read_text
from runtime_core.options.answers import Tools, check_template_kwargs, check_tools
from runtime_core.text.images import IMAGE_MARK, as_parts, is_text

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]
TemplateSource = str | os.PathLike[str]

_WITHOUT_TEMPLATE = "send plain text instead, with `generate` or `run --raw`, or give a template with --chat-template"
_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"


class ChatTemplate:
    """The model's chat template, or the one that overrides it.

    A fault in an override is raised at once. One in the model's own template is raised only when the template is used,
    so that the model can still continue plain text.
    """

    def __init__(self, checkpoint: Checkpoint, override: TemplateSource | None = None) -> None:
        self._special_tokens = checkpoint.special_tokens()
        self._why_missing = "the model has no chat template"
        self._compiled: dict[str, jinja2.Template] = {}
        self._owner = "the model's" if override is None else "the given"
        if override is not None:
            self._override(override)
            return
        try:
            self._sources = checkpoint.chat_templates()
        except Error as error:
            self._sources = {}
            self._why_missing = str(error)

    def render(self, messages: Sequence[Message], tools: Tools | None, arguments: Mapping[str, Any]) -> str:
        tools = None if tools is None else check_tools("tools", tools)
        variables: dict[str, Any] = {**self._special_tokens, "add_generation_prompt": True, "documents": None}
        variables |= check_template_kwargs("chat_template_kwargs", arguments)
        variables |= {"messages": list(map(self._shaped, check_messages(messages))), "tools": tools}
        try:
            return self._template(self._name(with_tools=tools is not None)).render(variables)
        except Error:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise PromptError(
                f"{self._owner} chat template failed ({error!s:.200})", remedy=_WITHOUT_TEMPLATE
            ) from error

    def source(self, *, with_tools: bool) -> str:
        return self._sources.get(self._name(with_tools=with_tools), "")

    def _shaped(self, message: Message) -> Message:
        """Give a multimodal template a list of parts, where the message has images or the template takes only lists."""
        text = message.get("content")
        if not isinstance(text, str) or "image" not in self.source(with_tools=False):
            return message
        shows_images = message["role"] == "user" and IMAGE_MARK.search(text) and self._shows(as_parts("qzzq"))
        return {**message, "content": as_parts(text)} if shows_images or self._takes_only_parts else message

    @cached_property
    def _takes_only_parts(self) -> bool:
        return not self._shows("qzzq") and self._shows(as_parts("qzzq"))

    def _shows(self, content: object) -> bool:
        """Whether the template shows the text "qzzq" of a user's message with this content, and not as a list."""
        try:
            shown = self._template("default").render(
                self._special_tokens, messages=[{"role": "user", "content": content}]
            )
        except Exception:  # rendering the real messages will report it
            return False
        return "qzzq" in shown and "'qzzq'" not in shown

    def _name(self, *, with_tools: bool) -> str:
        return "tool_use" if with_tools and "tool_use" in self._sources else "default"

    def _override(self, source: TemplateSource) -> None:
        try:
            is_text = isinstance(source, str) and ("{{" in source or "{%" in source)
            self._sources = {"default": str(source) if is_text else read_text(Path(os.path.expanduser(source)))}
            self._template("default")
        except Exception as error:
            cause = error.cause if isinstance(error, Error) else f"{error!s:.200}"
            raise OptionError(
                f"chat_template cannot be used ({cause})", remedy="give Jinja text or a file of it"
            ) from error

    def _template(self, name: str) -> "jinja2.Template":
        if not self._sources.get(name):
            raise PromptError(self._why_missing, remedy=_WITHOUT_TEMPLATE)
        if name not in self._compiled:
            from runtime_core.text.sandbox import compile_template  # Jinja is slow to import, and only chat needs it

            self._compiled[name] = compile_template(self._sources[name])
        return self._compiled[name]


def check_messages(messages: object) -> list[Message]:
    """Check a conversation and return it, with each list of text parts joined. Most templates would print the list."""
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError(f"the conversation is {messages!r:.60}", remedy=f"give a list of messages such as {_EXAMPLE}")
    plain: list[Message] = []
    for index, message in enumerate(messages):
        match message:
            case {"role": str(), "content": list(parts)} if all(map(is_text, parts)):
                message = {**message, "content": "\n".join(part["text"] for part in parts)}
        match message:
            case {"role": str(), "content": str()} if isinstance(message.get("tool_calls"), list | None):
                plain.append(message)
            case {"role": str(), "tool_calls": list()} if message.get("content") is None:
                plain.append(message)
            case _:
                raise PromptError(
                    f"message {index} is {message!r:.80}", remedy=f"give a role and text, such as {_EXAMPLE}"
                )
    return plain
