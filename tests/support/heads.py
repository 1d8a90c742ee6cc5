"""Compares a draft head's own logits with those that record_heads.py got from `speculators` and `dflash`.

A wrong draft still gives right text, so the answer and the guesses follow a script: in each round two guesses are
right and the third is wrong.
"""

from pathlib import Path

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core.drafts.drafters import DFlashDrafter, Eagle3Drafter
from runtime_core.engine.generation import Generation
from tests.support.head_files import CONFIGS, VOCAB_SIZE, draft_tensors, save_folder, save_gguf, save_target

RECORDED = Path(__file__).with_suffix(".npz")
TEXT = [(37 * index**2 + 11 * index + 5) % VOCAB_SIZE for index in range(90)]
ANCHORS = (70, 73)  # after prefill, and after a partly rejected round
# DFlash2's selector scores its second guess 4.3688 for the token 174 and 4.3684 for 24, so 16 bits may give either.
NEAR_TIES = {"dflash2": (1, 24)}  # the guess's index, and the token that comes second


def save_draft(folder, case, container="folder"):
    if container == "gguf":
        return save_gguf(folder / f"{case}.gguf", case)
    return save_folder(folder / case, CONFIGS[case], draft_tensors(case))


def assert_heads_match_their_references(device, folder, tolerance):
    target = save_target(folder / "target")
    for case in ("eagle3", "dflash2"):
        with LLM(target, draft=save_draft(folder, case), device=device) as llm:
            assert_matches(llm, case, tolerance, near_tie=NEAR_TIES.get(case))


def assert_matches(llm, case, tolerance, *, near_tie=None):
    """Assert that the head's logits and guesses are the recorded ones. Only the guess in `near_tie` may differ.

    The prompt runs alone, and then in a batch, from a prefix cache that also has a prompt which differs just after a
    block's end.
    """
    prompt = TEXT[: ANCHORS[0]]
    recorded = np.load(RECORDED)
    right_picks = [recorded[f"{case} picks"].tolist()]
    if near_tie:
        index, runner_up = near_tie
        right_picks.append([*right_picks[0][:index], runner_up, *right_picks[0][index + 1 :]])
    other = [*prompt[:64], 0, 1, 2]
    for prompts, cleared in (([prompt], True), ([other], True), ([other, prompt], False)):
        if cleared:
            llm.reset()
        logits, picks = _follow_the_script(llm, prompts)
        if prompt in prompts:
            expected = recorded[f"{case} logits"]
            assert abs(np.stack(logits) - expected).max() < tolerance * abs(expected).max()
            assert picks in right_picks


def _follow_the_script(llm, prompts):
    drafter, rows, picks = Eagle3Drafter if llm.draft_strategy == "eagle3" else DFlashDrafter, [], []
    read, guess = drafter._read, drafter.guess

    def is_watched(sequence):
        return len(sequence.tokens) - 1 in ANCHORS and sequence.tokens == TEXT[: len(sequence.tokens)]

    def reading(self, sequence, outputs):
        rows.extend(outputs["logits"].copy() if is_watched(sequence) else [])
        return read(self, sequence, outputs)

    def guessing(self, sequences):
        guesses = guess(self, sequences)
        picks.extend(found.token for sequence, found in guesses.items() if is_watched(sequence))
        return {
            each: found._replace(token=TEXT[each.length] ^ (len(each.draft) == 2)) for each, found in guesses.items()
        }

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafter, "_read", reading)
        patch.setattr(drafter, "guess", guessing)
        patch.setattr(Generation, "_sample", lambda self, logits: TEXT[len(self.tokens)])
        llm.generate_batch(prompts, temperature=1, max_tokens=12, num_assistant_tokens=3)
    return rows, picks
