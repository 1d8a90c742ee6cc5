"""Builds a `tokenizers` pipeline that gives llama.cpp's ids for a GGUF vocabulary."""

import contextlib
import gc
import itertools
import re
from collections.abc import Iterator

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from runtime_core.errors import UnsupportedError
from runtime_core.formats import GGUFVocabulary
from runtime_core.text.encoder_pipelines import unigram, wordpiece
from runtime_core.text.pre_tokenizers import PRE_TOKENIZERS

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def adds_bos(vocabulary: GGUFVocabulary, stated: bool | None) -> bool:
    """Return whether raw text gets BOS, given what the file says of that."""
    if vocabulary.kind == "gemma4":  # its first files say no by mistake
        return True
    if stated is not None:
        return stated
    return vocabulary.kind == "llama" or PRE_TOKENIZERS[vocabulary.pre_tokenizer or ""].adds_bos


def refuse_unknown(vocabulary: GGUFVocabulary) -> None:
    """Raise `UnsupportedError` for a kind of vocabulary or a pre-tokenizer that is not implemented."""
    if vocabulary.kind not in _BUILDERS:
        raise _unsupported(vocabulary, f"a vocabulary of the kind {vocabulary.kind!r:.60}", ", ".join(_BUILDERS))
    if vocabulary.kind == "gpt2" and (name := vocabulary.pre_tokenizer) not in PRE_TOKENIZERS:
        what = f"the pre-tokenizer {name!r:.60}" if name else "a vocabulary that names no pre-tokenizer"
        raise _unsupported(vocabulary, what, ", ".join(PRE_TOKENIZERS))


def build_pipeline(vocabulary: GGUFVocabulary) -> tokenizers.Tokenizer:
    refuse_unknown(vocabulary)
    ids = dict(zip(vocabulary.tokens, itertools.count()))
    with _without_collections():
        pipeline = _BUILDERS[vocabulary.kind](vocabulary, ids)
    # Phi-3's special tokens swallow the space after them. No key says so, and llama.cpp goes by the model's name.
    strips = re.search("phi-?3", vocabulary.model_name.lower()) is not None
    pipeline.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=kind != _USER_DEFINED, rstrip=strips and token not in _KEEP_SPACE_AFTER
            )
            for token, kind in zip(vocabulary.tokens, vocabulary.token_types, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    return pipeline


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, whose passes over a tuple for each merge take a quarter of the tokenizer's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _byte_level(vocabulary: GGUFVocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    rules = PRE_TOKENIZERS[vocabulary.pre_tokenizer or ""]
    pipeline = tokenizers.Tokenizer(models.BPE(ids, _listed_merges(vocabulary), ignore_merges=rules.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _sentencepiece(vocabulary: GGUFVocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    # SentencePiece joins the pair that makes the best-scoring token, which is BPE with merges in that order.
    by_score = sorted(ids, key=lambda token: -vocabulary.scores[ids[token]])
    splits = ((token[:cut], token[cut:]) for token in by_score for cut in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    return _with_byte_fallback(vocabulary, ids, merges, adds_space=vocabulary.add_space_prefix)


def _gemma4(vocabulary: GGUFVocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece's spelling with listed merges, which never cross the end of a line."""
    pipeline = _with_byte_fallback(vocabulary, ids, _listed_merges(vocabulary), adds_space=False)
    pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return pipeline


def _listed_merges(vocabulary: GGUFVocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]


def _with_byte_fallback(
    vocabulary: GGUFVocabulary, ids: dict[str, int], merges: list[tuple[str, str]], *, adds_space: bool
) -> tokenizers.Tokenizer:
    unknown = None if vocabulary.unknown is None else vocabulary.tokens[vocabulary.unknown]
    pipeline = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
    pipeline.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    unprefix = [decoders.Strip(" ", left=1)] if adds_space else []
    pipeline.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    )
    return pipeline


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4, "bert": wordpiece, "t5": unigram}


def _unsupported(vocabulary: GGUFVocabulary, what: str, known: str) -> UnsupportedError:
    return UnsupportedError(
        f"{vocabulary.path} has {what}, which is not supported",
        remedy=f"use the model's safetensors folder, or one of: {known}",
    )
