"""The n-gram drafter, also known as prompt lookup. It needs no model."""

from collections.abc import Container

from runtime_core.drafts.drafters.base import Drafter, DraftToken
from runtime_core.engine.sequence import Sequence

_NGRAM_LENGTHS = (8, 4, 2, 1)  # of the n-grams that are indexed
_MAX_MATCH = 16  # a match is measured up to this length


class NgramDrafter(Drafter):
    """Finds an earlier copy of a sequence's last tokens in its prompt or answer, and guesses what followed there."""

    def __init__(self) -> None:
        self._indexes: dict[Sequence, _NgramIndex] = {}

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        guesses = {}
        for sequence in sequences:
            tokens, draft = sequence.tokens, sequence.draft
            if found := self._indexes.setdefault(sequence, _NgramIndex()).find(tokens):
                position, matched = found
                position += len(draft)  # the draft so far was copied from there, and so extends the match
                matched += len(draft)
                token = tokens[position] if position < len(tokens) else draft[position - len(tokens)]
                guesses[sequence] = DraftToken(token, confidence=matched**2 / (matched**2 + 20))
        return guesses

    def keep_only(self, running: Container[Sequence]) -> None:
        self._indexes = {sequence: index for sequence, index in self._indexes.items() if sequence in running}


class _NgramIndex:
    """The n-grams of one sequence, which is indexed as it grows."""

    def __init__(self) -> None:
        self._next_positions: dict[tuple[int, ...], int] = {}  # the position after each n-gram's latest copy
        self._indexed = 0

    def find(self, tokens: list[int]) -> tuple[int, int] | None:
        """Find the longest indexed n-gram that ends the text and also occurs earlier, or return None.

        Returns the position after its latest earlier copy, and the number of tokens for which that copy matches.
        """
        for position in range(self._indexed, len(tokens)):
            for length in _NGRAM_LENGTHS:
                if length <= position:
                    self._next_positions[tuple(tokens[position - length : position])] = position
        self._indexed = len(tokens)
        for length in _NGRAM_LENGTHS:
            if length < len(tokens) and (position := self._next_positions.get(tuple(tokens[-length:]), 0)):
                while length < min(position, _MAX_MATCH) and tokens[position - length - 1] == tokens[-length - 1]:
                    length += 1
                return position, length
        return None
