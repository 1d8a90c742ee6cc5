"""An answer as a list of parts, each of which opens, grows and closes. Responses and Messages see it so."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from runtime_core import Chunk, Reply, Result, ToolCall
from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json, ResponseFormatter
from runtime_core.server.routes.bodies import Chat, GenerationBody, TranslatedBody

log = logging.getLogger(__name__)

Kind = Literal["thinking", "text", "call"]
B = TypeVar("B", bound=GenerationBody)


@dataclass
class Part:
    kind: Kind
    index: int
    call: ToolCall | None = None  # its id and its name
    text: str = ""  # so far; of a call, its arguments
    is_cut: bool = False  # whether the answer ran out of tokens in it


class PartsFormatter(ResponseFormatter):
    """Turns a single answer's pieces into the events of its parts."""

    names_events = True

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._has_begun = False

    @abstractmethod
    def _first_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def _opened(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, part: Part, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _closed(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def _body(self, result: Result) -> Json:
        """The finished answer, whose `parts` are complete."""

    def whole(self, results: list[Result]) -> Json:
        for chunk in self.requests[0]:  # and not the result, which has lost the order of its parts
            list(self._events_of(chunk))
        return self._body(results[0])

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._first_events()
        yield from self._events_of(chunk)

    def _events_of(self, answer: Chunk) -> Iterator[Json]:
        piece = answer.reply or Reply()
        pieces: list[tuple[Kind, str, ToolCall | None]] = [
            ("thinking", piece.reasoning, None),
            ("text", piece.content, None),
        ]
        pieces += [("call", call.arguments, call if call.name else None) for call in piece.tool_calls]
        for kind, text, new_call in pieces:
            if new_call or (text and not (self.parts and self.parts[-1].kind == kind)):
                if self.parts:
                    yield from self._closed(self.parts[-1])
                self.parts.append(Part(kind, len(self.parts), new_call))
                yield from self._opened(self.parts[-1])
            if text:
                self.parts[-1].text += text
                yield from self._grown(self.parts[-1], text)
        if answer.finish_reason and self.parts:
            self.parts[-1].is_cut = answer.finish_reason == "length"
            yield from self._closed(self.parts[-1])


def as_chat(body: TranslatedBody, **fields: Any) -> Chat:
    """The request for a chat completion that another API's request stands for."""
    return translated(Chat, body, **fields)


def translated(kind: type[B], body: TranslatedBody, **fields: Any) -> B:
    """A request of this `kind`, with the sampling options in `body` and those of the `fields` that are not None."""
    try:
        return kind.model_validate(
            body.chat_options() | {name: value for name, value in fields.items() if value is not None}
        )
    except ValidationError as error:
        located = [{**entry, "loc": ("body", *entry["loc"])} for entry in error.errors()]
        raise Failure.from_error(RequestValidationError(located)) from None


@lru_cache(maxsize=64)  # so that a client which sends it in every turn is warned once
def warn_of_hosted_tool(kind: str) -> None:
    log.warning("a tool of the type %.60a is left out, since this server runs no tool itself", kind)


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def as_content(parts: Iterable[str | Json]) -> str | list[Json]:
    """A chat message's content, from texts and from the results of `image_part`."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def unreadable(what: str, given: object) -> Failure:
    """The failure for a part of a conversation that is malformed, or that no model here can read."""
    kind = given.get("type") if isinstance(given, dict) else None
    described = f"of the type {kind!r:.40}" if kind else f"{given!r:.60}"
    remedy = "send text, images in base64, calls and their results"
    return Failure(400, f"{what} {described} is malformed or not supported", remedy=remedy)
