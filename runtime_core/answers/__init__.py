"""The shape of an answer: JSON, thinking and tool calls, held to it by a grammar and read back from its text."""

from runtime_core.answers.constraint import Constraint
from runtime_core.answers.preprocessor import ChatPreprocessor
from runtime_core.answers.reader import Reply, ReplyReader, ToolCall
from runtime_core.options.answers import AnswerOptions

Shaper, Wishes = ChatPreprocessor, AnswerOptions  # their names in the first release

__all__ = ["AnswerOptions", "ChatPreprocessor", "Constraint", "Reply", "ReplyReader", "Shaper", "ToolCall", "Wishes"]
