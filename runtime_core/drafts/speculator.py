"""Decides how many tokens each sequence drafts: one more while that is likely to save more time than it costs.

A round is the drafting for one decode step, together with that step. A trial is a guess that is not expected to pay,
made now and then to find out whether the text has become easier.
"""

import time
from dataclasses import dataclass, field

import numpy as np

from runtime_core.drafts.drafters.base import Drafter, DraftToken
from runtime_core.drafts.estimates import DENSE_VERIFY_COST, AcceptanceRates, StepCosts
from runtime_core.engine.batch_scheduler import Batch
from runtime_core.engine.generation import Generation
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.engine.sequence import Sequence
from runtime_core.graph import Outputs
from runtime_core.scheduler.kv_groups import ByGroup

_MAX_DRAFT_TOKENS = 15  # unless the request gives `num_assistant_tokens`
_TRIAL_SHARE = 0.02  # the share of decoding time that trials may take


@dataclass
class _DraftState:
    """What the speculator knows of one sequence: its acceptance rates, and its guesses in the current round."""

    rates: AcceptanceRates
    guesses: list[DraftToken] = field(default_factory=list)  # the last one may have been left out of the draft
    drafted: int = 0  # how many of the guesses are in the draft, which the step verifies
    start: int = 0  # the position of the first guess
    chance_all_right: float = 1
    seconds_to_trial: float = 0  # of decoding, until the next trial is due


class Speculator:
    """Implements the engine's `Speculation` over any `Drafter`."""

    def __init__(self, drafter: Drafter, verify_cost: float = DENSE_VERIFY_COST) -> None:
        self.drafter = drafter
        self.reads = drafter.reads
        self.lookahead = drafter.lookahead
        self._costs = StepCosts(verify_cost)
        self._shared_rates = AcceptanceRates()
        self._states: dict[Generation, _DraftState] = {}
        self._seconds_to_trial = 0.0  # of the latest sequence, which the next new one takes over
        self._round: list[Generation] = []
        self._round_tokens = 0
        self._round_drafting_seconds = 0.0
        self._drafted = 0
        self._accepted = 0

    def extend(self, batch: Batch, blocks: BlockManager, most_tokens: int) -> Batch:
        """Return the batch with its drafts. A step that has a prompt in it is long already, and gets none."""
        self._start_round(batch)
        drafting = self._round
        spare = most_tokens - len(batch)
        while drafting := [each for each in drafting if self._wants_a_guess(each, batch_size=len(drafting))][:spare]:
            guesses = self._guess(drafting, blocks)
            drafting = [each for each, guess in guesses.items() if self._add_to_draft(each, guess, blocks)]
            spare -= len(drafting)
            self._drafted += len(drafting)
        self._round_tokens = most_tokens - spare
        return [(sequence, count + len(sequence.draft)) for sequence, count in batch]

    def observe(self, batch: Batch, past_lengths: list[int], outputs: Outputs) -> dict[Sequence, int]:
        """Show a draft head the hidden states of the tokens that were kept.

        Returns, by sequence, the number of tokens that have draft KV. Other drafters read no states, and give `{}`.
        """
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
        """End the round, whose step took this long, and update the estimates.

        The step's last token also shows whether a guess that was left out of the draft would have been right.
        """
        emitted = 0
        for sequence in self._round:
            state = self._states[sequence]
            new_tokens = sequence.tokens[state.start :]
            for index, (guess, token) in enumerate(zip(state.guesses, new_tokens, strict=False)):
                right = guess.token == token
                state.rates.record(guess.confidence, right)
                self._accepted += right and index < state.drafted
            emitted += len(new_tokens)
            # Time that the draft saved brings the next trial forward, so a trial that paid for itself is free.
            saved = max(0, len(new_tokens) - 1) * self._costs.per_token_emitted if self._costs.known else 0
            state.seconds_to_trial = state.seconds_to_trial - seconds - saved / _TRIAL_SHARE
            self._seconds_to_trial = state.seconds_to_trial
        if emitted:
            drafting = self._round_drafting_seconds
            self._costs.record_step(
                tokens=self._round_tokens, seconds=seconds, emitted=emitted, drafting_seconds=drafting
            )
        self._round = []

    def keep_only(self, running: set[Sequence]) -> None:
        self._states = {sequence: state for sequence, state in self._states.items() if sequence in running}
        self.drafter.keep_only(running)

    def stats(self) -> dict[str, int]:
        return {"drafted": self._drafted, "accepted": self._accepted, **self.drafter.stats()}

    def reset(self, context: int, tokens: ByGroup) -> None:
        self.drafter.reset(context, tokens)

    def close(self) -> None:
        self.drafter.close()

    def _start_round(self, batch: Batch) -> None:
        decoding = [each for each, _ in batch if isinstance(each, Generation) and each.is_decoding]
        self._round = decoding if len(decoding) == len(batch) else []
        self._round_drafting_seconds = 0
        for sequence in self._round:
            if sequence not in self._states:
                # A new request goes on from the earlier ones. If it began afresh, each would pay for a trial, and so
                # for the draft's pass over its prompt.
                rates = AcceptanceRates(self._shared_rates)
                self._states[sequence] = _DraftState(rates, seconds_to_trial=self._seconds_to_trial)
            state = self._states[sequence]
            state.guesses = []
            state.drafted = 0
            state.start = len(sequence.tokens)
            state.chance_all_right = 1

    def _wants_a_guess(self, sequence: Generation, *, batch_size: int) -> bool:
        """Whether to ask the drafter for one more guess, in a pass whose cost `batch_size` sequences share."""
        options = sequence.options
        longest = _MAX_DRAFT_TOKENS if options.num_assistant_tokens is None else options.num_assistant_tokens
        if len(sequence.draft) >= min(longest, sequence.draft_room):
            return False
        if options.num_assistant_tokens or options.assistant_confidence_threshold is not None:
            return True
        costs = self._costs
        if not costs.known:
            return False
        if self._next_guess_is_free(sequence):
            return True
        state = self._states[sequence]
        gain = state.chance_all_right * costs.per_token_emitted
        saving = state.rates.expected_saving(self.drafter.run_length, gain=gain, cost=costs.per_token_verified)
        trial_is_due = not state.guesses and state.seconds_to_trial <= 0
        return saving > costs.per_draft_pass / batch_size or trial_is_due

    def _next_guess_is_free(self, sequence: Generation) -> bool:
        """Whether the drafter has already made the sequence's next guess, in the same pass as its first."""
        return self.drafter.run_length > 1 and bool(sequence.draft)

    def _guess(self, sequences: list[Generation], blocks: BlockManager) -> dict[Generation, DraftToken]:
        """Ask the drafter for each sequence's next token, and account for the time that it takes."""
        free = self._next_guess_is_free(sequences[0])
        if self.drafter.run_length > 1 and not free:
            for sequence in sequences:  # the pass writes KV ahead, and makes fewer guesses if there are no blocks
                blocks.reserve(sequence, min(self.drafter.run_length, sequence.draft_room))
        started = time.perf_counter()
        guesses = self.drafter.guess(list(sequences))
        seconds = time.perf_counter() - started
        if not self.drafter.catching_up:
            self._round_drafting_seconds += seconds
            if not free:
                self._costs.record_draft_pass(seconds)
        if not free:
            for sequence in sequences:
                self._states[sequence].seconds_to_trial = seconds / _TRIAL_SHARE
        return {sequence: guesses[sequence] for sequence in sequences if sequence in guesses}

    def _add_to_draft(self, sequence: Generation, guess: DraftToken, blocks: BlockManager) -> bool:
        """Append the guess to the sequence's draft if it is worth verifying and KV has room. Returns whether it did."""
        state = self._states[sequence]
        state.guesses.append(guess)
        state.chance_all_right *= state.rates.chance(guess.confidence)
        if not self._is_worth_verifying(sequence, guess):
            return False
        state.seconds_to_trial += self._costs.per_token_verified / _TRIAL_SHARE
        sequence.draft.append(guess.token)
        if blocks.reserve(sequence):
            state.drafted += 1
            return True
        sequence.draft.pop()
        return False

    def _is_worth_verifying(self, sequence: Generation, guess: DraftToken) -> bool:
        options = sequence.options
        if options.assistant_confidence_threshold is not None:
            return guess.confidence >= options.assistant_confidence_threshold
        if options.num_assistant_tokens:
            return True
        expected_gain = self._states[sequence].chance_all_right * self._costs.per_token_emitted
        return expected_gain > self._costs.per_token_verified
