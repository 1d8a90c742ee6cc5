"""Turns a conversation and its options into a prompt, and into the layout and the grammar of the answer."""

import re
import threading
from collections.abc import Sequence
from functools import cached_property

from runtime_core.answers.compiler import GrammarCompiler
from runtime_core.answers.constraint import Constraint, Vocabulary
from runtime_core.answers.forms import (
    HARMONY,
    HERMES,
    MARKERS,
    Layout,
    ToolCallFormat,
    has_its_own_format,
    known_format,
    thinking_tags,
)
from runtime_core.answers.harmony.prompt import opened
from runtime_core.answers.learning import learnt_format
from runtime_core.answers.prompt import plain_messages, render
from runtime_core.answers.reply import Reply
from runtime_core.answers.tagged import argument_types
from runtime_core.options.answers import AnswerOptions
from runtime_core.text import Message, Tokenizer

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class ChatPreprocessor:
    """Prepares the requests of one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, system_prompt: str = "") -> None:
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._vocab_size = vocab_size
        self._compiler = GrammarCompiler()
        self._indexed: Vocabulary | None = None
        self._lock = threading.Lock()

    def spell(self, token: int) -> bytes:
        """Like `Tokenizer.token_bytes`, but a thinking tag or a call's marker shows even if it is a special token."""
        return self._markers.get(token) or self._tokenizer.token_bytes(token)

    def chat(self, conversation: Sequence[Message | Reply], options: AnswerOptions) -> tuple[str, Layout]:
        """Return the prompt for a conversation, and the layout of its answer."""
        messages = plain_messages(conversation)
        if self._system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        functions = options.functions()
        tools = [tool for tool in options.tools or () if not tool.get("defer_loading")] if functions else None
        template = self._tokenizer.chat_template(with_tools=bool(tools))
        tags = thinking_tags(template)
        prompt, form, is_own_form = render(self._tokenizer, messages, tools or None, self._form, options)
        several = is_own_form if options.parallel_tool_calls is None else options.parallel_tool_calls
        begun = messages[-1]["content"] if options.continue_final_message else ""
        layout = Layout(
            tags=tags,
            in_thought=prompt.rstrip().endswith(tags[0])
            or (begun.lstrip().startswith(tags[0]) and tags[1] not in begun),
            may_think=tags[1] in template and not prompt.rstrip().endswith(tags[1]),
            form=form,
            names=tuple(function.name for function in functions),
            argument_types={each.name: argument_types(each.parameters) for each in functions if form.tags},
            several_calls=several and bool(form.separator) and not options.names_a_tool,
            must_call=options.must_call,
            must_be_json=options.response_format is not None,
        )
        return opened(prompt, layout, options) if form == HARMONY else (prompt, layout)

    def constraint(
        self, layout: Layout | None, options: AnswerOptions, end_tokens: frozenset[int]
    ) -> Constraint | None:
        """Return a request's constraint, or None if its answer is free text. `layout` is None outside a chat."""
        functions = options.functions()
        schema = options.response_format
        # gpt-oss would imitate the calls in its history, though it is no longer shown the tools.
        forbids_calls = options.tools and layout and layout.form == HARMONY
        if not (functions or forbids_calls or options.grammar) and schema is None:
            return None
        layout = layout or Layout(must_be_json=True)
        matcher = self._compiler.matcher(layout, functions, schema, options.grammar, lambda: self._vocabulary().native)
        return Constraint(self._vocabulary(), matcher, end_tokens)

    def _vocabulary(self) -> Vocabulary:
        with self._lock:
            if not self._indexed:
                ends = self._tokenizer.end_tokens
                spellings = [b"" if token in ends else self.spell(token) for token in range(self._vocab_size)]
                self._indexed = Vocabulary(spellings, self._tokenizer.encode)
            return self._indexed

    @cached_property
    def _form(self) -> ToolCallFormat | None:
        """The model's format of calls, or None if it has one that is unknown. Hermes' is the commonest."""
        tokenizer = self._tokenizer
        template = tokenizer.chat_template(with_tools=True)
        form = known_format(template, tokenizer.added_tokens.values())
        if not form and "tool_calls" in template:
            ends = [tokenizer.added_tokens.get(token, "") for token in tokenizer.end_tokens]
            form = learnt_format(tokenizer.apply_chat_template, ends)
        return form or (None if has_its_own_format(template, tokenizer.added_tokens.values()) else HERMES)

    @cached_property
    def _markers(self) -> dict[int, bytes]:
        form = self._form or HERMES
        texts = [form.marker, form.opening, form.head, form.tail, form.separator, form.closing, form.quote]
        texts += [*(form.tags or ()), *form.other_tokens]
        tokens = {self._tokenizer.token_id(tag): tag for tag in (*MARKERS, *_TAG.findall("".join(texts)))}
        ends = self._tokenizer.end_tokens
        return {token: tag.encode() for token, tag in tokens.items() if token is not None and token not in ends}
