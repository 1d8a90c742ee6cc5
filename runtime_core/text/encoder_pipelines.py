"""The `tokenizers` pipelines for the GGUF vocabularies of encoders: BERT's WordPiece and XLM-RoBERTa's Unigram."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from runtime_core.formats import GGUFVocabulary
from runtime_core.formats.checkpoint import damaged

_NORMAL = 1  # a token's type
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def wordpiece(vocabulary: GGUFVocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """GGUF marks the pieces that begin a word, where WordPiece marks those that continue one."""

    def respelt(piece: str, token: int) -> str:
        if piece.startswith(_SPACE):
            return piece[1:]
        return f"##{piece}" if vocabulary.token_types[token] == _NORMAL else piece

    pieces = {respelt(piece, token): token for piece, token in ids.items()}
    unknown = vocabulary.tokens[_token(vocabulary, vocabulary.unknown, "[UNK]")]
    pipeline = tokenizers.Tokenizer(models.WordPiece(pieces, unk_token=unknown))
    pipeline.normalizer = normalizers.BertNormalizer(
        lowercase=vocabulary.lowercase, strip_accents=vocabulary.strip_accents
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    return _framed(pipeline, vocabulary, "[CLS]", "[SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1")


def unigram(vocabulary: GGUFVocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    scored = list(zip(vocabulary.tokens, vocabulary.scores, strict=True))
    pipeline = tokenizers.Tokenizer(models.Unigram(scored, _token(vocabulary, vocabulary.unknown, "<unk>")))
    if vocabulary.character_map:
        pipeline.normalizer = normalizers.Precompiled(vocabulary.character_map)
    # Every word gets its space, as in XLM-RoBERTa's own tokenizer. Converters often state `add_space_prefix` wrongly.
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    pipeline.decoder = decoders.Metaspace()
    return _framed(pipeline, vocabulary, "<s>", "</s>", pair="<s> $A </s> </s> $B </s>")


def _framed(
    pipeline: tokenizers.Tokenizer, vocabulary: GGUFVocabulary, first: str, separator: str, *, pair: str
) -> tokenizers.Tokenizer:
    stated = {first: vocabulary.first, separator: vocabulary.separator}
    special = [(name, _token(vocabulary, token, name)) for name, token in stated.items()]
    pipeline.post_processor = processors.TemplateProcessing(f"{first} $A {separator}", pair, special)
    return pipeline


def _token(vocabulary: GGUFVocabulary, stated: int | None, usual: str) -> int:
    """The id of a special token, by its usual text if the file does not state it."""
    if stated is not None:
        return stated
    if usual not in vocabulary.tokens:
        raise damaged(vocabulary.path, f"its vocabulary lacks {usual}")
    return vocabulary.tokens.index(usual)
