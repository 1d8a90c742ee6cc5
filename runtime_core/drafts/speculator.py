"""Decides how many tokens each sequence drafts: one more while that is likely to save more time than it costs."""

import time
from dataclasses import dataclass, field

import numpy as np

from runtime_core.drafts.drafters.base import Drafter, DraftToken
from runtime_core.drafts.estimates import AcceptanceRates, StepCosts
from runtime_core.engine.batch_scheduler import Batch
from runtime_core.engine.generation import Generation
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.engine.sequence import Sequence
from runtime_core.graph import Outputs
from runtime_core.scheduler.kv_groups import ByGroup

_LONGEST = 15  # unless a request asks for more
_TRIAL_SHARE = 0.02  # of the time, for guesses that are not expected to pay, to see whether that has changed


@dataclass
class _Record:
    odds: AcceptanceRates
    guesses: list[DraftToken] = field(default_factory=list)  # of this round; the last may not be worth verifying
    verified: int = 0
    start: int = 0  # the place of the first
    survival: float = 1  # the chance that all of them are right
    wait: float = 0  # seconds of decoding until the next trial


class Speculator:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self._costs, self._odds = drafter, StepCosts(), AcceptanceRates()
        self.reads = drafter.reads
        self.lookahead = drafter.lookahead
        self._records: dict[Generation, _Record] = {}
        self._round: list[Generation] = []
        self._tokens, self._guessing, self._wait = 0, 0.0, 0.0
        self._drafted = self._accepted = 0

    def extend(self, batch: Batch, blocks: BlockManager, most_tokens: int) -> Batch:
        """The batch with its drafts. A step that has a prompt in it is long already, and gets none."""
        decoding = [each for each, _ in batch if isinstance(each, Generation) and each.is_decoding]
        self._round, self._guessing = decoding if len(decoding) == len(batch) else [], 0
        for sequence in self._round:
            record = self._records[sequence] = self._records.get(sequence) or self._new_record()
            record.guesses, record.start, record.survival, record.verified = [], len(sequence.tokens), 1, 0
        active, spare = self._round, most_tokens - len(batch)
        while active := [each for each in active if self._wants_a_guess(each, sharers=len(active))][:spare]:
            active = [each for each, guess in self._guess(active, blocks).items() if self._adopt(each, guess, blocks)]
            spare -= len(active)
            self._drafted += len(active)
        self._tokens = most_tokens - spare
        return [(sequence, count + len(sequence.draft)) for sequence, count in batch]

    def observe(self, batch: Batch, past_lengths: list[int], outputs: Outputs) -> dict[Sequence, int]:
        """Show the drafter the hidden states of the tokens that were kept."""
        if not self.reads:
            return {}
        states = np.stack([outputs[name] for name in self.reads])
        with_draft_kv = {}
        start = 0
        for (sequence, count), past in zip(batch, past_lengths, strict=True):
            if sequence.tables:  # otherwise it has failed
                kept = sequence.computed - past
                with_draft_kv[sequence] = self.drafter.observe(sequence, states[:, start : start + kept])
            start += count
        return with_draft_kv

    def learn(self, seconds: float) -> None:
        """After the step, which took that long. Its last token also shows whether an unverified guess was right."""
        emitted = 0
        for sequence in self._round:
            record = self._records[sequence]
            new = sequence.tokens[record.start :]
            for index, (guess, token) in enumerate(zip(record.guesses, new, strict=False)):
                record.odds.record(guess.confidence, guess.token == token)
                self._accepted += guess.token == token and index < record.verified
            emitted += len(new)
            saved = max(0, len(new) - 1) * self._costs.per_token_emitted if self._costs.known else 0
            record.wait = self._wait = record.wait - seconds - saved / _TRIAL_SHARE  # a trial that paid was free
        if emitted:
            self._costs.record(tokens=self._tokens, seconds=seconds, emitted=emitted, guessing=self._guessing)
        self._round = []

    def keep_only(self, running: set[Sequence]) -> None:
        self._records = {sequence: record for sequence, record in self._records.items() if sequence in running}
        self.drafter.keep_only(running)

    def stats(self) -> dict[str, int]:
        return {"drafted": self._drafted, "accepted": self._accepted, **self.drafter.stats()}

    def reset(self, context: int, tokens: ByGroup) -> None:
        self.drafter.reset(context, tokens)

    def close(self) -> None:
        self.drafter.close()

    def _new_record(self) -> _Record:
        """It goes on from the last, or each request would pay for a trial and the draft's pass over its prompt."""
        return _Record(AcceptanceRates(self._odds), wait=self._wait)

    def _wants_a_guess(self, sequence: Generation, *, sharers: int) -> bool:
        options, record, costs = sequence.options, self._records[sequence], self._costs
        longest = _LONGEST if options.num_assistant_tokens is None else options.num_assistant_tokens
        if len(sequence.draft) >= min(longest, sequence.draft_room):
            return False
        if options.num_assistant_tokens or options.assistant_confidence_threshold is not None:
            return True
        if not costs.known or self._is_made(sequence):
            return costs.known
        saving = record.odds.worth_of_guesses(
            self.drafter.run_length, gain=record.survival * costs.per_token_emitted, cost=costs.per_token_verified
        )
        return saving > costs.guessing / sharers or (not record.guesses and record.wait <= 0)

    def _is_made(self, sequence: Generation) -> bool:
        """Whether its next guess came with the first."""
        return self.drafter.run_length > 1 and bool(sequence.draft)

    def _guess(self, sequences: list[Generation], blocks: BlockManager) -> dict[Generation, DraftToken]:
        free = self._is_made(sequences[0])
        for sequence in sequences if self.drafter.run_length > 1 and not free else ():
            blocks.reserve(sequence, min(self.drafter.run_length, sequence.draft_room))  # or it makes fewer
        started = time.perf_counter()
        guesses = self.drafter.guess(list(sequences))
        seconds = time.perf_counter() - started
        if not self.drafter.catching_up:
            self._guessing += seconds
        if not (free or self.drafter.catching_up):
            self._costs.record_guessing(seconds)
        for sequence in () if free else sequences:
            self._records[sequence].wait = seconds / _TRIAL_SHARE
        return {sequence: guesses[sequence] for sequence in sequences if sequence in guesses}

    def _adopt(self, sequence: Generation, guess: DraftToken, blocks: BlockManager) -> bool:
        options, record, costs = sequence.options, self._records[sequence], self._costs
        record.guesses.append(guess)
        record.survival *= record.odds.of(guess.confidence)
        if options.assistant_confidence_threshold is not None:
            worth_it = guess.confidence >= options.assistant_confidence_threshold
        else:
            worth_it = (
                bool(options.num_assistant_tokens)
                or record.survival * costs.per_token_emitted > costs.per_token_verified
            )
        if not worth_it:
            return False
        record.wait += costs.per_token_verified / _TRIAL_SHARE
        sequence.draft.append(guess.token)
        if blocks.reserve(sequence):
            record.verified += 1
            return True
        sequence.draft.pop()
        return False
