"""Parses an answer's text, as it arrives, into thinking, content and tool calls."""

from runtime_core.answers.forms import GEMMA4, HARMONY, Layout
from runtime_core.answers.gemma.parser import GemmaParser
from runtime_core.answers.harmony.parser import HarmonyParser
from runtime_core.answers.marker_parser import MarkerParser
from runtime_core.answers.parser import Parser
from runtime_core.answers.reply import Reply

_PARSERS: dict[object, type[Parser]] = {HARMONY: HarmonyParser, GEMMA4: GemmaParser}


class ReplyReader:
    """Reads one answer with the parser of its form. However the text is cut, the pieces join to the same reply."""

    def __init__(self, layout: Layout) -> None:
        self._parser = _PARSERS.get(layout.form, MarkerParser)(layout)

    @property
    def has_called(self) -> bool:
        """Whether the answer has a tool call, and is not in the middle of one."""
        return self._parser.has_called

    def push(self, text: str, *, last: bool = False) -> Reply:
        """Take the next text, and return as much of the reply as is now certain."""
        return self._parser.push(text, last=last)
