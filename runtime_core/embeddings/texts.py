"""Turns texts, and pairs of a query and a document, into tokens that fit the context."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from runtime_core.embeddings.recipe import Recipe
from runtime_core.errors import PromptError, PromptTooLong, UnsupportedError
from runtime_core.text import Tokenizer
from runtime_core.text.tokenizer import check_token_ids

_QUERY, _DOCUMENT = "{query}", "{document}"  # as in a GGUF reranker's template
_OTHER_IDS = (
    "send text, or this model's own ids with its special tokens (for LangChain: check_embedding_ctx_length=False)"
)


class Text(NamedTuple):
    tokens: list[int]
    prompt_length: int = 0  # the first tokens, up to the prompt's end
    second_type: int = 0  # how many of the last tokens have the second token type


class TextEncoder:
    """Encodes one call's texts. One that is too long is cut at its end if `truncate`, and otherwise refused."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe, *, vocab_size: int, context: int, truncate: bool) -> None:
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._vocab_size = vocab_size
        self._context = context
        self._truncate = truncate
        self._has_estimates = False

    def texts(self, texts: Sequence[Any], prompt: str) -> list[Text]:
        """Encode texts, each after the prompt. Token ids are taken as they are."""
        before, _, after, _ = self._tokenizer.frame()
        bodies = iter(self._encode(prompt + text for text in texts if isinstance(text, str)))
        prompt_length = len(before) + self._encode([prompt])[0].length if prompt else 0
        encoded = []
        for index, text in enumerate(texts):
            is_text = isinstance(text, str)
            body = next(bodies) if is_text else _Tokens(self._unframed(index, text, before, after))
            room = self._room(f"text {index}", body.length, len(before) + len(after))
            if not (tokens := before + body.ids[:room] + after):
                raise PromptError(f"text {index} is empty", remedy="give at least one token")
            encoded.append(Text(tokens, prompt_length if is_text else 0))
        return encoded

    def pairs(self, query: str, documents: Sequence[str]) -> list[Text]:
        """Join the query to each document with special tokens, for an encoder. The longer of the two is cut first."""
        before, between, after, last_type = self._tokenizer.frame(pair=True)
        first, *seconds = self._encode([self._recipe.default_prompt + query, *documents])
        encoded = []
        for index, second in enumerate(seconds):
            special = len(before) + len(between) + len(after)
            room = self._room(f"the query with document {index}", first.length + second.length, special)
            half = room // 2 if first.length <= second.length else room - room // 2
            start = first.ids[: max(half, room - second.length)]
            end = second.ids[: room - len(start)] + after
            encoded.append(Text(before + start + between + end, second_type=len(end) if last_type else 0))
        return encoded

    def prompts(self, query: str, documents: Sequence[str], template: tuple[str, str, str]) -> list[Text]:
        """Put the query and each document into a decoder's prompt. Only the document is ever cut."""
        start, middle, end = template
        opening, ending = self._encode([start + query + middle, end])
        encoded = []
        # The prompt is encoded whole, since a token may span the edge of a text.
        for index, whole in enumerate(self._encode(start + query + middle + each + end for each in documents)):
            fixed = opening.length + ending.length
            room = self._room(f"the query with document {index}", whole.length - fixed, fixed)
            fits = whole.length <= self._context
            encoded.append(Text(whole.ids if fits else whole.ids[: opening.length + room] + ending.ids))
        return encoded

    def _encode(self, texts: Iterable[str]) -> list["_Tokens"]:
        """Tokenize texts. Of one that is far too long only the start is read, since megabytes take seconds."""
        texts = [text.lower() for text in texts] if self._recipe.lowercase else list(texts)
        size = max(2**16, 16 * self._context)
        encoded = []
        for text, ids in zip(texts, self._tokenizer.encode_batch([text[:size] for text in texts]), strict=True):
            read = size
            while read < len(text) and len(ids) <= 2 * self._context:
                read *= 4
                ids = self._tokenizer.encode(text[:read])
            self._has_estimates |= read < len(text)
            encoded.append(_Tokens(ids, unread=max(0, len(ids) * (len(text) - read) // read)))
        return encoded

    def _unframed(self, index: int, token_ids: Any, before: list[int], after: list[int]) -> list[int]:
        """The ids between the special tokens. Ids without those are most likely another tokenizer's."""
        try:
            tokens = check_token_ids(token_ids, self._vocab_size)
        except PromptError as error:
            raise PromptError(f"text {index} is not a str, and {error.cause}", remedy=_OTHER_IDS) from None
        body = tokens[len(before) : len(tokens) - len(after)]
        if before + body + after != tokens:
            raise PromptError(
                f"the ids of text {index} should begin with {before} and end with {after}", remedy=_OTHER_IDS
            )
        return body

    def _room(self, what: str, count: int, fixed: int) -> int:
        """How many tokens fit beside the `fixed` ones. Raises if `count` do not, and cannot be cut."""
        room = self._context - fixed
        if count > room and (room < 1 or not self._truncate or self._recipe.cuts_start):
            about = "about " if self._has_estimates else ""
            remedy = "shorten it, or ask for truncation with truncate (--truncate)"
            if self._recipe.cuts_start:
                remedy = "shorten it, since the model's truncation_side is left, and only a text's end can be cut"
            raise PromptTooLong(
                f"{what} has {about}{count + fixed} tokens, but the context holds {self._context}",
                remedy=remedy if room > 0 else "shorten the query, or raise ctx_size (--ctx-size)",
            )
        return room


class _Tokens(NamedTuple):
    ids: list[int]
    unread: int = 0  # an estimate of how many more there are

    @property
    def length(self) -> int:
        return len(self.ids) + self.unread


def pair_template(tokenizer: Tokenizer, recipe: Recipe) -> tuple[str, str, str]:
    """The text before, between and after the query and the document in a decoder's prompt.

    As in sentence-transformers, the chat template gets the two as messages, and the model's prompt as a system message.
    """
    text = recipe.pair_template or ""
    if not text and tokenizer.chat_template():
        contents = {"system": recipe.default_prompt, "query": _QUERY, "document": _DOCUMENT}
        messages = [{"role": role, "content": content} for role, content in contents.items() if content]
        text = tokenizer.apply_chat_template(messages, **recipe.template_arguments)
    start, _, rest = text.partition(_QUERY)
    middle, found, end = rest.partition(_DOCUMENT)
    if not found or _QUERY in rest or _DOCUMENT in start + end:
        raise UnsupportedError(
            "the reranker has no template that shows the query once, and then the document",
            remedy='give one for the roles "query" and "document" with chat_template (--chat-template)',
        )
    return start, middle, end
