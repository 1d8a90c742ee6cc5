"""A model's own tokenizer and chat template."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import tokenizers

from runtime_core.errors import Error, PromptError
from runtime_core.formats import Checkpoint, GGUFVocabulary, JSONVocabulary, ModelSource, open_checkpoint
from runtime_core.formats.checkpoint import damaged
from runtime_core.options.answers import Tools
from runtime_core.text.gguf_pipeline import adds_bos, build_pipeline, refuse_unknown
from runtime_core.text.template import ChatTemplate, Message, TemplateSource

_LONG_TEXT = 100_000
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Frame(NamedTuple):
    """The special tokens around a text, or around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    last_type: int  # the token type from the last text on; earlier tokens have the type 0


class Tokenizer:
    """The tokenizer and the chat template of a model, from a file, a folder or a hub id. It loads no weights."""

    def __init__(self, model: ModelSource | Checkpoint, *, chat_template: TemplateSource | None = None) -> None:
        checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model)
        vocabulary = checkpoint.vocabulary()
        self._pipeline = _load_pipeline(vocabulary)
        self._added = self._pipeline.get_added_tokens_decoder()
        self._byte_level = _is_byte_level(self._pipeline)
        self._bytes: dict[int, bytes] = {}

        self._template = ChatTemplate(checkpoint, chat_template)
        special = checkpoint.special_tokens()
        bos, eos = (self._ids_of(special.get(name)) for name in ("bos_token", "eos_token"))
        self._bos = bos
        self._prefix: list[int] = []
        self._suffix: list[int] = []
        if self._pipeline.post_processor is None:  # otherwise the pipeline adds them itself
            stated = checkpoint.adds("bos")
            has_prefix = adds_bos(vocabulary, stated) if isinstance(vocabulary, GGUFVocabulary) else stated
            self._prefix = bos if has_prefix else []
            self._suffix = eos if checkpoint.adds("eos") else []
        self.end_tokens = frozenset(checkpoint.end_tokens()).union(eos)
        if len(harmony_ends := self._ids_of("<|return|>") + self._ids_of("<|call|>")) == 2:
            # In Harmony, <|end|> closes only one of an answer's messages. Some files also forget <|call|>.
            self.end_tokens = self.end_tokens.union(harmony_ends).difference(self._ids_of("<|end|>"))

    @cached_property
    def vocab_size(self) -> int:
        return int(self._pipeline.get_vocab_size())

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that was added to the vocabulary, special or not."""
        return {token: added.content for token, added in self._added.items()}

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text's first word is spelt with a space before it, which is then no part of the text."""
        return b"".join(map(self.token_bytes, self.encode("a"))).startswith(b" ")

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        """Return a text's token ids. `add_special` adds BOS if the model wants one and the text has none yet."""
        check_text(text)
        if len(text) > _LONG_TEXT:  # this call lets other threads run meanwhile, but starts threads of its own
            ids: list[int] = self._pipeline.encode_batch_fast([text], add_special_tokens=add_special)[0].ids
        else:
            ids = self._pipeline.encode(text, add_special_tokens=add_special).ids
        if add_special:
            ids = self._prefix + ids + self._suffix
            if self._bos and ids[:2] == 2 * self._bos and text.startswith(self._pipeline.id_to_token(ids[0]) or ""):
                return ids[1:]
        return ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, with no special tokens added."""
        if sum(len(check_text(text)) for text in texts) <= _LONG_TEXT:
            return [self.encode(text) for text in texts]
        return [each.ids for each in self._pipeline.encode_batch_fast(texts, add_special_tokens=False)]

    def frame(self, *, pair: bool = False) -> Frame:
        """Return the special tokens that the model expects around one text, or around a pair."""
        sample = self._pipeline.encode("a", "b" if pair else None)
        own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        between = [sample.ids[index] for index in range(own[0], own[-1]) if index not in own]
        before, after = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        return Frame(self._prefix + before, between, after + self._suffix, sample.type_ids[own[-1]])

    def decode(self, token_ids: Iterable[int], *, skip_special: bool = False) -> str:
        ids = check_token_ids(token_ids, self.vocab_size)
        return str(self._pipeline.decode(ids, skip_special_tokens=skip_special))

    def apply_chat_template(
        self, /, messages: Sequence[Message], *, tools: Tools | None = None, **arguments: Any
    ) -> str:
        """Render a conversation as a prompt, up to where the answer begins. `arguments` are template variables."""
        return self._template.render(messages, tools, arguments)

    def chat_template(self, *, with_tools: bool = False) -> str:
        """Return the chat template's source, or an empty string if the model has none."""
        return self._template.source(with_tools=with_tools)

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._pipeline.token_to_id(piece)
        return token

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """Return a token's bytes, which may be part of a character. A special token has none, unless `special`."""
        if special and token in self._added:
            return str(self._added[token].content).encode()
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def difference_from(self, other: "Tokenizer") -> str | None:
        """Describe the first token that the two tokenizers spell differently, or return None if they agree.

        Special tokens may have other names, and either vocabulary may be the longer one.
        """
        for token in range(min(self.vocab_size, other.vocab_size)):
            pieces = self._pipeline.id_to_token(token), other._pipeline.id_to_token(token)
            if pieces[0] == pieces[1] or any(piece is None or piece.startswith("[PAD") for piece in pieces):
                continue
            if self.token_bytes(token) != other.token_bytes(token):
                return f"token {token} is {pieces[1]!r:.40}, and not {pieces[0]!r:.40}"
        return None

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._pipeline.id_to_token(token)
        added = self._added.get(token)
        if piece is None or (added and added.special):  # None: the model's head is padded beyond the vocabulary
            return b""
        if self._byte_level:
            literal = added or not all(character in _BYTE_OF for character in piece)
            return piece.encode() if literal else bytes(_BYTE_OF[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders drop the space before a text's first token, so ask what a second one adds.
        once = self._pipeline.decode([token])
        twice = self._pipeline.decode([token, token])
        return str(twice[len(once) :]).encode()

    def _ids_of(self, piece: str | None) -> list[int]:
        token = self.token_id(piece) if piece else None
        return [] if token is None else [token]


def check_vocabulary(checkpoint: Checkpoint) -> None:
    """Raise at once if the vocabulary is missing or of an unknown kind. Building a `Tokenizer` takes far longer."""
    if isinstance(vocabulary := checkpoint.vocabulary(), GGUFVocabulary):
        refuse_unknown(vocabulary)


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise PromptError(f"the text is {text!r:.60}", remedy="give a str")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"character {error.start} of the text is not valid Unicode", remedy="give it as UTF-8"
        ) from None
    return text


def check_token_ids(token_ids: Iterable[object], vocab_size: int) -> list[int]:
    if isinstance(token_ids, str | bytes | dict | set) or not isinstance(token_ids, Iterable):
        raise PromptError(f"{token_ids!r:.60} is not a list of token ids", remedy="give whole numbers in a list")
    checked = []
    for token in token_ids:
        if isinstance(token, bool) or not isinstance(token, int | Integral) or not 0 <= int(token) < vocab_size:
            raise PromptError(
                f"{token!r:.60} is not a token id", remedy=f"use whole numbers from 0 to {vocab_size - 1}"
            )
        checked.append(int(token))
    return checked


def _load_pipeline(vocabulary: GGUFVocabulary | JSONVocabulary) -> tokenizers.Tokenizer:
    try:
        if isinstance(vocabulary, GGUFVocabulary):
            return build_pipeline(vocabulary)
        pipeline = tokenizers.Tokenizer.from_str(vocabulary.text)
        _add_missing_tokens(pipeline, vocabulary)
    except Error:
        raise
    except Exception as error:  # the library raises no narrower class
        raise damaged(vocabulary.path, f"its vocabulary cannot be loaded ({error!s:.200})") from error
    pipeline.no_truncation()  # some files carry the settings of their training run
    pipeline.no_padding()
    return pipeline


def _add_missing_tokens(pipeline: tokenizers.Tokenizer, vocabulary: JSONVocabulary) -> None:
    """As in transformers, a token that only `tokenizer_config.json` lists takes the next free id."""
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    for _, token in sorted(vocabulary.added_tokens.items()):
        if token["content"] not in known:
            flags = {name: value for name, value in token.items() if name in _TOKEN_FLAGS}
            pipeline.add_tokens([tokenizers.AddedToken(token["content"], **flags)])


def _is_byte_level(pipeline: tokenizers.Tokenizer) -> bool:
    decoder = pipeline.decoder
    return decoder is not None and decoder.decode(["a", "\u0120"]) == "a "
