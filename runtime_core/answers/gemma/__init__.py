"""Gemma 4's form of an answer.

It thinks between `<|channel>thought` and `<channel|>`, and a call is `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`.
The values are like JSON, but keys are bare, and a string stands between two `<|"|>` with no escapes.
"""

from runtime_core.answers.forms import GEMMA4

QUOTE = GEMMA4.quote
KEY_QUOTES = (QUOTE, '"', "'")  # the template writes none, and the model does where a key is no identifier
CALL = f"{GEMMA4.marker}call:"
