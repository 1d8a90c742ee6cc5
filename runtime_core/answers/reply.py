"""An answer as its thinking, its content and its tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class ToolCall:
    """A call of a function, or in a stream the next piece of one."""

    index: int
    id: str = ""  # in a stream, only a call's first piece has the id and the name
    name: str = ""
    arguments: str = ""  # JSON text


@dataclass(kw_only=True)
class Reply:
    """An assistant's message, or in a stream the next piece of one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def joined(cls, pieces: Iterable["Reply"]) -> "Reply":
        whole = cls()
        for piece in pieces:
            whole.content += piece.content
            whole.reasoning += piece.reasoning
            for call in piece.tool_calls:
                if call.name:
                    whole.tool_calls.append(ToolCall(index=call.index, id=call.id, name=call.name))
                whole.tool_calls[call.index].arguments += call.arguments
        return whole

    def as_message(self) -> dict[str, Any]:
        """The reply in OpenAI's form. A conversation may also hold the reply itself."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}
