"""How each byte-level vocabulary cuts text into words before merging, by the name that a GGUF file gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before left
    whole_words: bool = False  # a piece that is a token is taken as it is, without merging
    adds_bos: bool = False  # where the file does not say


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp tells cases apart only within ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"

_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"

_DEEPSEEK_LEFT_OUT = r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68\x{10570}-\x{105bc}"
_DEEPSEEK_CASED = (
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_LEFT_OUT}\x{{10d50}}-\x{{10d85}}\x{{16e40}}-\x{{1df2a}}]]+"
)
_DEEPSEEK_MARKS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"  # llama.cpp has U+3000 as a space
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _like_gpt4(digits: int) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: int, word_ending: str = "") -> tuple[str]:
    """A pattern that also cuts words where lower case turns to upper."""
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{word_ending}|{_LEAD}{_UPPER}+{_LOWER}*{word_ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(_like_gpt4(3), whole_words=True, adds_bos=True),
    "smaug-bpe dbrx": PreTokenizer(_like_gpt4(3)),
    "glm4": PreTokenizer(_like_gpt4(3), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer(_like_gpt4(1)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken pixtral": PreTokenizer(_by_case(1), whole_words=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_by_case(3, f"(?:{_CONTRACTION})?")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-llm": PreTokenizer((r"[\r\n]", _DEEPSEEK_CASED, _DEEPSEEK_MARKS, r"\s+\z", _DEEPSEEK_CJK, r"\p{N}+")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "deepseek-v3": PreTokenizer((r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
