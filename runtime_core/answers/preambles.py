"""Puts the text that an assistant wrote before its calls back there, for templates that drop or misplace it."""

import re
import secrets
from collections.abc import Callable

from runtime_core.text import Message

_NONCE = secrets.token_hex(8)  # so that no user's text is taken for a mark
_MARK = re.compile(rf"qz{_NONCE}p(\d+)zq")


class Preambles:
    """Takes each such text out of its message, and leaves a mark in the first call's name to find the place by."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def hidden(self, message: Message) -> Message:
        if not (message.get("tool_calls") and message["content"]):
            return message
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"qz{_NONCE}p{len(self._texts)}zq{first['function']['name']}"}
        self._texts[len(self._texts)] = message["content"]
        return {**message, "content": "", "tool_calls": [first | {"function": function}, *others]}

    def placed(self, prompt: str, *, before: str, written: Callable[[str], str] = str) -> str:
        """Return the prompt with each text `written` in front of the `before` that opens its call, and no marks."""
        first, *rest = _MARK.split(prompt)
        pieces = [first]
        for number, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
            if number in self._texts:  # the name may come again, with the call's result
                start = max(0, pieces[-1].rfind(before))
                pieces[-1] = pieces[-1][:start] + written(self._texts.pop(number)) + pieces[-1][start:]
            pieces.append(after)
        return "".join(pieces)
