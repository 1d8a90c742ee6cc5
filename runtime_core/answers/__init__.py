"""Structured answers: JSON, thinking and tool calls. A grammar enforces their form, and a reader parses the text."""

from runtime_core.answers.constraint import Constraint
from runtime_core.answers.preprocessor import ChatPreprocessor
from runtime_core.answers.reader import ReplyReader
from runtime_core.answers.reply import Reply, ToolCall
from runtime_core.options.answers import AnswerOptions

# The names in the first release.
Shaper = ChatPreprocessor
Wishes = AnswerOptions

__all__ = ["AnswerOptions", "ChatPreprocessor", "Constraint", "Reply", "ReplyReader", "Shaper", "ToolCall", "Wishes"]
