"""Turns a conversation and its options into a prompt, and into the layout and the grammar of the answer."""

import re
import threading
from collections.abc import Sequence

from runtime_core.answers import history
from runtime_core.answers.constraint import Constraint, Vocabulary
from runtime_core.answers.forms import HERMES, MARKERS, Layout, thinking_tags, tool_call_format
from runtime_core.answers.grammar import write_grammar
from runtime_core.options.answers import AnswerOptions
from runtime_core.text import Message, Tokenizer
from runtime_core.text.template import check_messages


class ChatPreprocessor:
    """Prepares the requests of one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._markers = {token: text.encode() for text in MARKERS if (token := tokenizer.token_id(text)) is not None}
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()

    def spell(self, token: int) -> bytes:
        """Like `Tokenizer.token_bytes`, but a thinking tag or a call's marker shows even if it is a special token."""
        return self._markers.get(token) or self._tokenizer.token_bytes(token)

    def chat(self, conversation: Sequence[Message], options: AnswerOptions) -> tuple[str, Layout]:
        """Return the prompt for a conversation, and the layout of its answer."""
        messages = check_messages(conversation)
        functions = options.functions()
        tools = options.tools if functions else None
        template = self._tokenizer.chat_template(with_tools=bool(tools))
        form = tool_call_format(template)
        tags = thinking_tags(template)
        if "tool_calls" in template:
            messages = history.with_native_calls(messages, form)
        else:
            messages = history.with_calls_as_text(messages, knows_results=bool(re.search("[\"']tool[\"']", template)))
        if tools and not re.search(r"\btools\b", template):
            messages = history.with_tool_instructions(messages, tools)
            tools = None
            form = HERMES  # the form that the instructions teach
        tools = tools and list(map(history.with_optional_fields, tools))
        prompt = self._tokenizer.apply_chat_template(messages, tools=tools, **options.chat_template_kwargs)
        several = bool(tools) if options.parallel_tool_calls is None else options.parallel_tool_calls
        return prompt, Layout(
            tags=tags,
            in_thought=prompt.rstrip().endswith(tags[0]),
            may_think=tags[1] in template and not prompt.rstrip().endswith(tags[1]),
            form=form,
            names=tuple(function.name for function in functions),
            several_calls=several and bool(form.separator) and isinstance(options.tool_choice, str),
            must_call=options.must_call,
            must_be_json=options.response_format is not None,
        )

    def constraint(
        self, layout: Layout | None, options: AnswerOptions, end_tokens: frozenset[int]
    ) -> Constraint | None:
        """Return a request's constraint, or None if its answer is free text. `layout` is None outside a chat."""
        functions = options.functions()
        schema = options.response_format
        if not functions and schema is None:
            return None
        grammar = write_grammar(layout or Layout(must_be_json=True), functions, schema)
        with self._lock:
            if not self._vocabulary:
                ends = self._tokenizer.end_tokens
                spellings = [b"" if token in ends else self.spell(token) for token in range(self._vocab_size)]
                self._vocabulary = Vocabulary(spellings, self._tokenizer.encode)
        return Constraint(self._vocabulary, grammar, end_tokens)
