"""Batching, the prefix cache, failures and drafts on models with recurrent layers, against transformers."""

import json
import logging
from itertools import product

import numpy as np
import pytest

from runtime_core import LLM, DeviceError, OptionError, inspect
from runtime_core.drafts.drafters import DFlashDrafter, Eagle3Drafter, ModelDrafter, NgramDrafter
from runtime_core.drafts.drafters.base import DraftToken
from tests.support.capturing import Capturing
from tests.support.families import HYBRIDS, MAMBAS
from tests.support.head_files import CONFIGS, draft_tensors, save_folder
from tests.support.probe import Gate
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.sweeps import sweep
from tests.support.tiny import END, VOCAB_SIZE, random_tokens, save_tiny

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
PROMPTS = [random_tokens(150), random_tokens(9) * 3, [5], random_tokens(101, seed=1)]


class Hybrid:
    def __init__(self, folder, name, **changes):
        self.path = save_tiny(folder, **(HYBRIDS | MAMBAS)[name] | changes)
        self._reference = load_reference(folder)

    def check(self, prompts, results):
        """Each answer has the logprobs that transformers gives it, and is the greedy one."""
        for prompt, result in zip(prompts, results, strict=True):
            expected = log_softmax(reference_logits(self._reference, prompt + result.token_ids))[len(prompt) - 1 : -1]
            np.testing.assert_allclose([entry.logprob for entry in result.logprobs], expected.max(axis=1), atol=1e-3)

    def run(self, llm, prompts, **options):
        results = llm.generate_batch(prompts, **GREEDY | options)
        self.check(prompts, results)
        assert llm.stats()["kv"]["used_slots"] == 0
        return results


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Hybrid(tmp_path_factory.mktemp("qwen"), "Qwen3.5", num_hidden_layers=8)


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    return Hybrid(tmp_path_factory.mktemp("lfm2"), "LFM2")


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    return Hybrid(tmp_path_factory.mktemp("nemotron"), "Nemotron 3 Nano", hybrid_override_pattern="MEM*EM*E")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return Hybrid(tmp_path_factory.mktemp("granite"), "Granite 4 H MoE")


def save_head(folder, case):
    """A head that was made for a smaller vocabulary, with DFlash2's codebooks repeated to cover this one."""
    tensors = draft_tensors(case)
    tensors |= {name: np.resize(rows, (VOCAB_SIZE, 16)) for name, rows in tensors.items() if "codebook" in name}
    return save_folder(folder / case, CONFIGS[case], tensors)


def script_guesses(monkeypatch, drafter, prompts, results, rights):
    """Make the drafter's first so many guesses in a round right, and its others wrong. None means no guess."""
    wholes = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    guess = drafter.guess

    def guessing(self, sequences):
        guess(self, sequences)
        guesses = {}
        for each in sequences:
            whole = next(whole for whole in wholes if whole[: len(each.tokens)] == each.tokens)
            if (right := rights[len(each.tokens) % len(rights)]) is not None:
                guesses[each] = DraftToken(whole[each.length] ^ (len(each.draft) >= right), 1.0)
        return guesses

    monkeypatch.setattr(drafter, "guess", guessing)


@pytest.mark.parametrize("family", sweep(["qwen", "lfm2", "nemotron", "granite"], usually=["qwen", "lfm2"]))
def test_a_batch_of_prefills_saves_each_state_at_its_own_position(family, exact, request):
    model = request.getfixturevalue(family)
    with LLM(model.path, max_step_tokens=90, **exact) as llm:
        model.run(llm, PROMPTS)
        forks = [prompt[:-5] + random_tokens(30) for prompt in (PROMPTS[0], PROMPTS[3])]
        assert all(result.timings["cache_n"] >= 64 for result in model.run(llm, forks))
        model.run(llm, [[9], [7, 8]])  # in slots that have been used
        assert llm.stats()["graph_cache"]["compiles"] == 1


def test_a_chat_whose_template_drops_thinking_goes_on_from_its_last_prompt(qwen):
    template = (
        "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
        "<|turn|>assistant\n<think>\n"
    )
    messages, known = [], 0
    with LLM(qwen.path, device="numpy", chat_template=template) as llm:
        for turn in range(8):
            messages.append({"role": "user", "content": f"{turn}: " + "the river and the sea " * 3})
            prompt = llm.tokenize(llm.apply_chat_template(messages))
            result = llm.chat(messages, **GREEDY)
            assert result.timings["prompt_n"] <= len(prompt) - known + 64
            messages.append({"role": "assistant", "content": "Yes."})
            known = len(prompt)
    qwen.check([prompt], [result])


def test_agents_share_the_state_after_their_system_prompt(qwen):
    prompts = [[*random_tokens(200), END, *random_tokens(50, seed)] for seed in range(2)]
    with LLM(qwen.path, device="numpy") as llm:
        results = [llm.generate(prompt, **GREEDY | {"ignore_eos": False}) for prompt in prompts]
    assert results[1].timings["cache_n"] == 192
    qwen.check(prompts, results)


DRAFTERS = {"ngram": NgramDrafter, "itself": ModelDrafter, "eagle3": Eagle3Drafter, "dflash2": DFlashDrafter}
ROLLBACKS = [*product(["qwen", "nemotron"], DRAFTERS), ("granite", "ngram")]


@pytest.mark.parametrize(("family", "draft"), sweep(ROLLBACKS, usually=ROLLBACKS[:4]))
def test_rollback_after_any_number_of_right_guesses(family, draft, exact, monkeypatch, request, tmp_path):
    """Rounds with no draft follow some with accepted ones, and the answers are then continued from their states."""
    model = request.getfixturevalue(family)
    source = {"ngram": draft, "itself": model.path}.get(draft) or save_head(tmp_path, draft)
    prompts = PROMPTS[1:]
    with LLM(model.path, draft=source, **exact) as llm:
        plain = llm.generate_batch(prompts, **GREEDY | {"max_tokens": 45, "num_assistant_tokens": 0})
        llm.reset()
        with monkeypatch.context() as patch:
            script_guesses(patch, DRAFTERS[draft], prompts, plain, rights=[2, 3, None, 0, 1, None, 3])
            results = model.run(llm, prompts, max_tokens=45, num_assistant_tokens=3)
        assert all(0 < each.timings["draft_n_accepted"] < each.timings["draft_n"] for each in results)
        continued = [prompt + result.token_ids + [5] for prompt, result in zip(prompts, results, strict=True)]
        assert model.run(llm, continued, max_tokens=3)[2].timings["cache_n"] >= 64


def test_a_hybrid_draft_takes_back_its_own_wrong_guesses(qwen, monkeypatch):
    """The draft is the model, so its every first guess is right unless its state has seen a wrong token."""
    guess, firsts = ModelDrafter.guess, []

    def spoiling(self, sequences):
        guesses = guess(self, sequences)
        firsts.extend((each, len(each.tokens), found.token) for each, found in guesses.items() if not each.draft)
        wrong = {each for each in guesses if len(each.draft) == len(each.tokens) % 5}
        return {each: found._replace(token=found.token ^ (each in wrong)) for each, found in guesses.items()}

    monkeypatch.setattr(ModelDrafter, "guess", spoiling)
    with LLM(qwen.path, draft=qwen.path, device="numpy") as llm:
        qwen.run(llm, PROMPTS, max_tokens=40, num_assistant_tokens=4)
    assert len(firsts) > 30
    assert all(sequence.tokens[position] == token for sequence, position, token in firsts)


def test_a_hybrid_draft_goes_on_from_its_own_saved_state(qwen, monkeypatch):
    run, starts = ModelDrafter._run, []
    with LLM(qwen.path, draft=qwen.path, device="numpy") as llm:
        qwen.run(llm, [PROMPTS[0]], num_assistant_tokens=2)
        monkeypatch.setattr(ModelDrafter, "_run", lambda *args: starts.append(args[1][0][0].computed) or run(*args))
        qwen.run(llm, [PROMPTS[0][:-5] + random_tokens(30)], num_assistant_tokens=2)
    assert starts[0] == 128


def test_a_hybrid_drafts_for_a_dense_model(tiny, lfm2):
    with LLM(tiny, draft=lfm2.path, device="numpy") as llm:
        plain, drafted = (llm.generate(PROMPTS[0], **GREEDY, num_assistant_tokens=count) for count in (0, 16))
        assert (drafted.token_ids, drafted.timings["draft_n"] > 20) == (plain.token_ids, True)
        with pytest.raises(OptionError, match=r"num_assistant_tokens is 17.*at most 16"):
            llm.generate([5], num_assistant_tokens=17)


def test_a_prompt_as_long_as_a_verified_draft_replays_its_graph_and_keeps_its_state(qwen, install_plugin):
    install_plugin("capturing", **Capturing.plugin())
    with LLM(qwen.path, draft=qwen.path, device="capturing") as llm:
        misses = []
        for seed in range(4):
            qwen.run(llm, [random_tokens(4, seed)], num_assistant_tokens=3)
            misses.append(llm.stats()["graph_cache"]["misses"])
    assert misses[-1] == misses[-2]


def test_scarce_memory_preempts_and_evicts_under_drafts(qwen, caplog):
    caplog.set_level(logging.INFO, "runtime_core")
    budget = 2_300_000
    with LLM(qwen.path, draft=qwen.path, device="numpy", ctx_size=256, kv_cache_bytes=budget) as llm:
        for _ in range(2):
            results = qwen.run(llm, PROMPTS, max_tokens=100, num_assistant_tokens=3)
            assert all(each.timings["draft_n_accepted"] == each.timings["draft_n"] > 0 for each in results)
        assert llm.stats()["pool"]["peak_bytes"] <= budget
    assert "preempt" in caplog.text


def test_a_step_that_fails_after_writing_its_slots_is_run_again(qwen, probe, monkeypatch):
    with LLM(qwen.path, device="probe=5,numpy") as llm:
        scheduler = llm._worker.post(lambda engine: engine.scheduler).result()
        run = scheduler.run

        def failing(step):
            outputs = run(step)
            if len(step.past_lengths) > 1 and scheduler.steps % 3 == 0:
                raise DeviceError("a passing fault")
            return outputs

        monkeypatch.setattr(scheduler, "run", failing)
        qwen.run(llm, PROMPTS)


def test_a_cancelled_request_leaves_the_others_and_the_prefix_cache_right(qwen, probe):
    probe.before_run = gate = Gate(step=6)
    with LLM(qwen.path, device="probe") as llm:
        cancelled, kept = (llm.submit(prompt, **GREEDY | {"max_tokens": 40}) for prompt in (PROMPTS[0], PROMPTS[3]))
        assert gate.reached.wait(30)
        cancelled.cancel()
        gate.open.set()
        qwen.check([PROMPTS[3]], [kept.result()])
        assert qwen.run(llm, [PROMPTS[0]])[0].timings["cache_n"] == 128


def test_a_device_without_recurrent_operations_refuses_by_name(qwen, probe):
    probe.refuses = lambda node: type(node).__name__ == "GatedDelta"
    with pytest.raises(DeviceError, match=r"cannot run model\.layers\.0\.linear_attn \(GatedDelta"):
        LLM(qwen.path, device="probe")


def test_state_is_shown_and_counted(qwen, tmp_path):
    report, slot = inspect(qwen.path), 6 * 4 * (6 * 16 * 16 + 3 * 160)
    assert (report["recurrent_layers"], report["state_bytes_per_slot"]) == (6, slot)
    with LLM(qwen.path, device="numpy", trace=(trace := tmp_path / "trace.json")) as llm:
        llm.generate(PROMPTS[0], max_tokens=1)
        stats = llm.stats()
    assert [stats["kv"][f"{kind}_slots"] for kind in ("used", "cached", "total")] == [0, 1, 4]
    assert stats["pool"]["peak_bytes"] >= 5 * slot
    assert "recurrent state has 4 slots" in json.dumps(json.loads(trace.read_text()))
    with pytest.raises(OptionError, match=r"can hold \d+ tokens beside the 236.2 KiB that recurrent state needs"):
        LLM(qwen.path, device="numpy", ctx_size=256, kv_cache_bytes=5 * slot + 200_000)
