"""Looks the continuation up in the prompt and the answer so far."""

from collections.abc import Container

from runtime_core.drafts.drafters.base import Drafter, DraftToken
from runtime_core.engine.sequence import Sequence

_LENGTHS, _LONGEST = (8, 4, 2, 1), 16


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._indexes: dict[Sequence, _Index] = {}

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        guesses = {}
        for sequence in sequences:
            tokens, draft = sequence.tokens, sequence.draft
            if found := self._indexes.setdefault(sequence, _Index()).find(tokens):
                place, matched = found[0] + len(draft), found[1] + len(draft)
                token = tokens[place] if place < len(tokens) else draft[place - len(tokens)]
                guesses[sequence] = DraftToken(token, matched**2 / (matched**2 + 20))
        return guesses

    def keep_only(self, running: Container[Sequence]) -> None:
        self._indexes = {sequence: index for sequence, index in self._indexes.items() if sequence in running}


class _Index:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # where the token after each run last stood
        self._indexed = 0

    def find(self, tokens: list[int]) -> tuple[int, int] | None:
        """The place after the longest earlier copy of the text's end, and that copy's length."""
        for place in range(self._indexed, len(tokens)):
            self._followers.update({tuple(tokens[place - n : place]): place for n in _LENGTHS if n <= place})
        self._indexed = len(tokens)
        for length in _LENGTHS:
            if length < len(tokens) and (place := self._followers.get(tuple(tokens[-length:]), 0)):
                while length < min(place, _LONGEST) and tokens[place - length - 1] == tokens[-length - 1]:
                    length += 1
                return place, length
        return None
