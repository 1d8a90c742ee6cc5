"""Turns a prompt and its options into a sequence for the engine. It runs on the caller's thread, as in vLLM."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_core.answers import ChatPreprocessor, Reply, ReplyReader
from runtime_core.engine import Generation, Scoring
from runtime_core.engine.sequence import Sequence as EngineSequence
from runtime_core.engine.sequence import Span
from runtime_core.errors import OptionError, PromptError, PromptTooLong
from runtime_core.options import checks
from runtime_core.options.generation import Options, adapter_scales
from runtime_core.text import TextStream, Tokenizer
from runtime_core.text.images import take_images
from runtime_core.text.tokenizer import check_token_ids
from runtime_core.vision import Vision


@dataclass(kw_only=True)
class InputProcessor:
    """Checks everything about a request before the engine sees it."""

    tokenizer: Tokenizer
    chats: ChatPreprocessor
    vision: Vision
    vocab_size: int
    sampling_defaults: Mapping[str, Any]
    adapters: Mapping[str, float]
    speculates: bool
    longest_draft: int  # 0 if there is no limit
    candidates: int = 0  # how many of the best logits the device can return
    ctx_size: int = 0

    def generation(
        self, prompt: Any, given: Mapping[str, Any], cancel: Callable[[EngineSequence], None], *, chat: bool
    ) -> Generation:
        options = Options.settle(given, self.sampling_defaults, self.vocab_size)
        self._check_draft_length(options)
        lora = adapter_scales(options.lora, self.adapters)
        layout = None
        spans: list[Span] = []
        if chat or (isinstance(prompt, list | tuple) and any(isinstance(item, Mapping | Reply) for item in prompt[:1])):
            messages, images = take_images(prompt)
            prompt, layout = self.chats.chat(messages, options)
            if images:
                encode = functools.partial(self._tokenize, add_special=False)
                parts = self.vision.parts(prompt, images, self.ctx_size)
                prompt, spans = self.vision.tokens(parts, self.tokenizer, encode)
        elif options.tools or options.chat_template_kwargs or options.continue_final_message:
            cause = "continue_final_message, tools and chat_template_kwargs need the chat template"
            raise OptionError(cause, remedy="give a list of messages")
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, add_special=not layout)  # a template writes any BOS itself
        tokens = self._check_prompt(prompt)
        end_tokens = frozenset() if options.ignore_eos else self.tokenizer.end_tokens
        constraint = self.chats.constraint(layout, options, end_tokens)
        spell = self.chats.spell if layout or constraint else self.tokenizer.token_bytes
        trims_start = bool(layout) and self.tokenizer.adds_space and not options.continue_final_message
        generation = Generation(
            tokens,
            options,
            text=TextStream(self._showing_stops(spell, options.stop), options.stop, trim_start=trims_start),
            end_tokens=end_tokens,
            vocab_size=self.vocab_size,
            cancel=cancel,
            candidates=self.candidates,
            spans=spans,
            speculates=self.speculates,
            constraint=constraint,
            reader=ReplyReader(layout) if layout else None,
        )
        generation.lora = lora
        return generation

    def scoring(self, token_ids: Iterable[object], last: int | None, lora: object) -> Scoring:
        tokens = self._check_prompt(token_ids)
        rows = len(tokens) if last is None else checks.integer("last", last, least=1, most=len(tokens))
        scoring = Scoring(tokens, last=rows, width=self.vocab_size)
        scoring.lora = adapter_scales(Options.settle({"lora": lora}, {}, self.vocab_size).lora, self.adapters)
        return scoring

    def chat_prompt(self, conversation: Any, given: Mapping[str, Any]) -> str:
        messages, images = take_images(conversation)
        prompt, _ = self.chats.chat(messages, Options.settle(given, {}, self.vocab_size))
        return self.vision.text(self.vision.parts(prompt, images, self.ctx_size), self.tokenizer) if images else prompt

    def _check_draft_length(self, options: Options) -> None:
        if not self.speculates and (options.num_assistant_tokens or options.assistant_confidence_threshold):
            raise OptionError(
                "the request fixes a draft's length, and there is no draft", remedy="load one with draft (--draft)"
            )
        if 0 < self.longest_draft < (options.num_assistant_tokens or 0):
            cause = f"num_assistant_tokens is {options.num_assistant_tokens}, and the model or its draft is recurrent"
            raise OptionError(cause, remedy=f"ask for at most {self.longest_draft}")

    def _showing_stops(self, spell: Callable[[int], bytes], stops: Sequence[str]) -> Callable[[int], bytes]:
        """A special token has no text, unless that text is a stop string."""
        tokens = (self.tokenizer.token_id(text) for text in stops if text.isprintable())
        hidden = {token for token in tokens if token is not None and not spell(token)}
        if not hidden:
            return spell
        return lambda token: self.tokenizer.token_bytes(token, special=True) if token in hidden else spell(token)

    def _tokenize(self, text: str, *, add_special: bool) -> list[int]:
        """Tokenize a prompt. One that is far too long is refused from its start alone, since megabytes take seconds."""
        size = max(2**16, 8 * self.ctx_size)
        while size < len(text):
            if (count := len(self.tokenizer.encode(text[:size], add_special=False))) > 2 * self.ctx_size:
                raise self._too_long(f"about {count * len(text) // size}")
            size *= 4
        return self.tokenizer.encode(text, add_special=add_special)

    def _check_prompt(self, token_ids: Iterable[object]) -> list[int]:
        if isinstance(token_ids, list) and len(token_ids) > self.ctx_size:  # before the slow check of each id
            raise self._too_long(len(token_ids))
        tokens = check_token_ids(token_ids, self.vocab_size)
        if not tokens:
            raise PromptError("the prompt is empty", remedy="give at least one token")
        if len(tokens) > self.ctx_size:
            raise self._too_long(len(tokens))
        return tokens

    def _too_long(self, count: int | str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {count} tokens, but the context holds {self.ctx_size}",
            remedy="shorten the prompt or raise ctx_size (--ctx-size)",
        )
