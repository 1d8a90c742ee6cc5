"""Fill in the middle (FIM): the prompt with which a code model writes what lies between two texts."""

from collections.abc import Sequence

from runtime_core import LLM
from runtime_core.server.failures import Failure
from runtime_core.server.routes.bodies import Body

# The tokens that begin the prefix, the suffix and the middle, as each family spells them.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = (*_REPOSITORY, *_FILE, "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>")


class OtherFile(Body):
    filename: str = "tmp"
    text: str


def infill_prompt(llm: LLM, prefix: str, suffix: str, others: Sequence[OtherFile] = ()) -> list[int]:
    """Return the prompt. As in llama-server, other files come first, marked as a repository if the model can."""
    markers = next((found for names in _SPELLINGS if len(found := _tokens(llm, names)) == 3), None)
    if markers is None:
        raise Failure(400, "the model has no tokens for filling in the middle", remedy="use a code model that has")
    if sum(map(len, (prefix, suffix, *(other.text + other.filename for other in others)))) > max(
        2**16, 16 * llm.ctx_size
    ):
        cause = f"the texts are far longer than the context of {llm.ctx_size} tokens"
        raise Failure(400, cause, remedy="send less", code="context_length_exceeded")
    tokens = llm.tokenize("", add_special=True)
    repository, file = _tokens(llm, _REPOSITORY)[:1], _tokens(llm, _FILE)[:1]
    if others and repository:
        tokens += repository + llm.tokenize("project\n")
    for other in others:
        tokens += file + llm.tokenize(f"{other.filename}\n{other.text}" if file else f"{other.text}\n\n")
    if others and file:
        tokens += file + llm.tokenize("current\n")
    return [*tokens, markers[0], *llm.tokenize(prefix), markers[1], *llm.tokenize(suffix), markers[2]]


def infill_stops(llm: LLM, given: Sequence[str] | None) -> list[str]:
    """The request's stop strings, and the tokens with which a model would go on to another file."""
    return [*(given or ()), *(name for name in _ENDS if _tokens(llm, [name]))]


def _tokens(llm: LLM, names: Sequence[str]) -> list[int]:
    return [token for name in names if (token := llm.tokenizer.token_id(name)) is not None]
