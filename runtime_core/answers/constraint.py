"""Constrained decoding: asks llguidance which tokens a grammar allows next."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from runtime_core.answers.compiler import cannot_enforce

if TYPE_CHECKING:
    import llguidance


class Vocabulary:
    """A model's tokens, with the attributes that `llguidance.TokenizerWrapper` reads.

    llguidance wants exactly one end token, and a model may have several or none. So an extra id after the model's last
    token stands for all of them.
    """

    bos_token_id = None

    def __init__(self, spellings: list[bytes], encode: Callable[[str], list[int]]) -> None:
        import llguidance  # only a constrained request needs it

        self._encode = encode
        self.eos_token_id = len(spellings)
        self.special_token_ids = [token for token, spelling in enumerate([*spellings, b""]) if not spelling]
        self.tokens = [spelling or b"<%d>" % token for token, spelling in enumerate([*spellings, b""])]
        self._spellings = spellings
        self.native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that the grammar forces. If the tokenizer would alter it, take the longest matching tokens."""
        tokens = self._encode(text.decode(errors="replace"))
        if b"".join(self._spellings[token] for token in tokens if token < self.eos_token_id) == text:
            return tokens
        tokens = []
        while end := next((end for end in range(min(len(text), 32), 0, -1) if text[:end] in self._ids), 0):
            tokens.append(self._ids[text[:end]])
            text = text[end:]
        return tokens

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in enumerate(self._spellings)}


class Constraint:
    """Follows one request's answer through its grammar."""

    allowed: NDArray[np.bool_]  # for each token of the vocabulary, whether it may come next

    def __init__(self, vocabulary: Vocabulary, matcher: "llguidance.LLMatcher", end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._size = vocabulary.eos_token_id
        self._ends = [end for end in end_tokens if end < self._size]
        self._update_allowed()

    def completed_by(self, token: int) -> bool:
        """Advance by `token`, and return whether the grammar now allows nothing but an end token."""
        self._matcher.consume_token(token)
        return not self._update_allowed()

    def _update_allowed(self) -> bool:
        """Compute `allowed`, and return whether it holds any token other than an end token."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise cannot_enforce("the answer's form", self._matcher.get_error())
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        self.allowed = allowed[: self._size]
        goes_on = bool(self.allowed.any())
        self.allowed[self._ends] = allowed[self._size]
        return goes_on
