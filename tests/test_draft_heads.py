"""EAGLE-3 and DFlash: their own logits, and how they live in the target's KV blocks."""

import numpy as np
import pytest

from runtime_core import LLM, DeviceError, ModelError, UnsupportedError, inspect
from runtime_core.scheduler.kv_capacity import KVCapacity
from tests.support.head_files import CONFIGS, GGUF_KEYS, WIDTH, draft_tensors, save_folder, save_target
from tests.support.heads import TEXT, assert_matches, save_draft
from tests.support.processes import python
from tests.support.sweeps import sweep
from tests.test_hub import COMMIT, hub  # noqa: F401

BOTH = ["eagle3", "dflash2"]
GREEDY = {"max_tokens": 70, "temperature": 0}
PROMPTS = [TEXT[:1], TEXT[:33], TEXT[5:]]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("heads") / "target")


@pytest.fixture(scope="module")
def plain(target):
    with LLM(target, device="numpy") as llm:
        return [result.token_ids for result in llm.generate_batch(PROMPTS, **GREEDY)]


@pytest.mark.parametrize(("case", "container"), [(c, "folder") for c in CONFIGS] + [(c, "gguf") for c in GGUF_KEYS])
def test_every_layout_gives_its_authors_logits(case, container, target, tmp_path):
    draft = save_draft(tmp_path, case, container)
    assert (inspect(draft)["draft_strategy"], inspect(draft)["supported"]) == (case[:6], True)
    with LLM(target, draft=draft, device="numpy") as llm:
        assert_matches(llm, case, 1e-4)


@pytest.mark.parametrize("case", BOTH)
def test_on_every_backend(case, target, exact, plain, tmp_path):
    with LLM(target, draft=save_draft(tmp_path, case), **exact) as llm:
        assert_matches(llm, case, 1e-4)
        for length in ({}, {"num_assistant_tokens": 4}):
            assert [result.token_ids for result in llm.generate_batch(PROMPTS, **GREEDY, **length)] == plain
        assert llm.stats()["draft"]["drafted"] > 500


@pytest.mark.parametrize("case", BOTH)
def test_in_small_steps_across_a_split_and_on_a_device_with_other_blocks(case, target, probe, tmp_path):
    options = {"device": "numpy=3,probe", "draft_device": "numpy", "max_step_tokens": 14}
    with LLM(target, draft=save_draft(tmp_path, case), **options) as llm:
        assert_matches(llm, case, 1e-4)


@pytest.mark.parametrize("case", BOTH)
@pytest.mark.parametrize("max_step_tokens", sweep([1, 3, 512], usually=[3, 512]))
def test_scarce_memory_and_the_end_of_the_context(case, max_step_tokens, target, plain, tmp_path):
    options = {"ctx_size": 120, "kv_cache_bytes": 550_000, "max_step_tokens": max_step_tokens}
    with LLM(target, draft=save_draft(tmp_path, case), device="numpy", **options) as llm:
        results = llm.generate_batch(PROMPTS, **GREEDY, num_assistant_tokens=9)
        assert [result.token_ids for result in results] == [*plain[:2], plain[2][:35]]
        assert llm.stats()["pool"]["peak_bytes"] <= 550_000


@pytest.mark.parametrize("case", BOTH)
def test_a_draft_that_is_not_in_use_keeps_up_in_few_steps_and_the_prefix_cache_works(case, target, tmp_path):
    with LLM(target, draft=save_draft(tmp_path, case), device="numpy") as llm:
        answer = llm.generate(TEXT[:10], max_tokens=103, num_assistant_tokens=0).token_ids
        assert llm.stats()["draft"]["steps"] <= 4
        assert llm.generate(TEXT[:10] + answer, max_tokens=1).timings["cache_n"] == 112


def test_a_request_that_is_preempted_and_at_once_readmitted_spoils_no_shared_block(
    target, probe, tmp_path, monkeypatch
):
    """The second is preempted in mid-prompt, and comes back on the first one's blocks with one token to go."""
    monkeypatch.setattr(KVCapacity, "most_blocks", lambda self, context: {"full": 9})
    options = {"device": "numpy", "draft_device": "probe", "ctx_size": 128, "max_step_tokens": 80}
    with LLM(target, draft=save_draft(tmp_path, "dflash"), **options) as llm:
        llm.generate_batch([TEXT[:64], TEXT[:49]], max_tokens=4, temperature=0, num_assistant_tokens=2)
    guessed = [position for step in probe.steps for position in step.positions[step.rows]]
    assert 48 < min(guessed) < 64


def test_reset_switches_the_pool_of_the_drafts_device_too(target, probe, tmp_path):
    with LLM(target, draft=save_draft(tmp_path, "eagle3"), device="numpy", draft_device="probe") as llm:
        llm.reset(pool="priority")
        assert probe.pool.strategy == "priority"


@pytest.mark.parametrize("case", BOTH)
def test_a_head_that_fails_is_left_out_with_a_warning(case, target, plain, probe, tmp_path, caplog):
    def fail(step):
        if len(probe.steps) % 5 == 4:
            raise DeviceError("it caught fire", remedy="let it cool")

    probe.before_run = fail
    with LLM(target, draft=save_draft(tmp_path, case), device="numpy", draft_device="probe") as llm:
        assert [result.token_ids for result in llm.generate_batch(PROMPTS, **GREEDY, num_assistant_tokens=3)] == plain
    assert caplog.text.count("the draft failed (it caught fire)") == 1


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "message"),
    [
        ("eagle3", {}, {"fc.weight": np.ones((WIDTH, 96), np.float32)}, "for a width of 32, and the target has 64"),
        ("eagle3", {"vocab_size": 32000}, {}, "its vocabulary has 32000 tokens, and the target's 256"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, {}, "the target has 8 layers"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}}, {}, r"layers \[2, 4, 8\]"),
        ("eagle3", {}, {"d2t": np.full(64, 200)}, "its d2t names tokens outside"),
        ("eagle3", {}, {"d2t": np.zeros(63, np.int64)}, "d2t should be 64 integers"),
        ("dflash", {"num_target_layers": 36}, {}, "made for 36 layers, and the target has 8"),
        ("dflash", {"dflash_config": {"mask_token_id": 256}}, {}, "its mask token is 256"),
        ("dflash", {"dflash_config": {}}, {}, "lacks mask_token_id"),
        ("dflash", {}, {"extra.weight": np.ones((4, 4), np.float32)}, "has the tensor 'extra.weight'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(case, settings, tensors, message, target, tmp_path):
    draft = save_folder(tmp_path / "draft", CONFIGS[case] | settings, draft_tensors(case) | tensors)
    with pytest.raises(ModelError, match=message):
        LLM(target, draft=draft, device="numpy")


@pytest.mark.parametrize(
    ("settings", "tensors", "name"),
    [
        ({"rope_is_neox_style": False}, {}, "RoPE on adjacent pairs"),
        ({"architectures": ["DSparkDraftModel"], "dflash_config": None}, {"markov_w1.weight": np.ones(4)}, "DSpark"),
    ],
)
def test_an_extension_is_refused_by_name_and_inspect_says_so(settings, tensors, name, target, tmp_path):
    config = {key: value for key, value in (CONFIGS["dflash"] | settings).items() if value is not None}
    tensors = draft_tensors("dflash") | {key: values.astype(np.float32) for key, values in tensors.items()}
    report = inspect(draft := save_folder(tmp_path / "draft", config, tensors))
    assert (report["draft_strategy"], report["supported"]) == ("dflash", False)
    with pytest.raises(UnsupportedError, match=f"uses {name}, which is not supported"):
        LLM(target, draft=draft, device="numpy")


@pytest.mark.parametrize(
    ("settings", "weights", "error"),
    [
        ({}, "model.safetensors", ""),
        ({"vocab_size": 32000}, "model.safetensors", "does not fit the model"),
        ({}, "pytorch_model.bin", "has no safetensors weights"),
    ],
)
def test_a_head_on_the_hub_is_fetched_only_if_it_can_run(settings, weights, error, hub, target, tmp_path):  # noqa: F811
    hub.folder = save_folder(tmp_path / "served", CONFIGS["eagle3"] | settings, draft_tensors("eagle3"))
    (hub.folder / "model.safetensors").rename(hub.folder / weights)
    load = f"from runtime_core import LLM; LLM({str(target)!r}, draft='owner/tiny', device='numpy').close()"
    stderr = python("-c", load, status=1 if error else 0).stderr
    if error:
        assert error in stderr
    assert (f"GET /owner/tiny/resolve/{COMMIT}/{weights}" in hub.requests) == (not error)


def test_a_head_is_no_model_and_a_model_is_no_head(target, tmp_path):
    with pytest.raises(UnsupportedError, match="is a draft, and cannot answer alone"):
        LLM(save_draft(tmp_path, "dflash"))
    with pytest.raises(ModelError, match="lacks the tensor fc"):
        LLM(target, draft=target, draft_strategy="eagle3")
