"""Embedders and rerankers with tiny random weights, against transformers."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

import runtime_core
from runtime_core import LLM, ModelError, OptionError, PromptError, PromptTooLong, UnsupportedError
from runtime_core.cli import main
from tests.support.embedders import (
    LONGEST,
    QUERY,
    TEXTS,
    WORDS,
    reference_scores,
    reference_states,
    save_backbone,
    save_embedder,
    save_reranker,
    through_dense,
    unit,
    write_json,
)
from tests.support.tiny import edit_json

MEAN = {"pooling_mode_mean_tokens": True}
EMBEDDERS = {  # the backbone, its pooling as stated and as computed, and its dense layers
    "BERT": ("bert", MEAN, lambda x: x.mean(0), [(48, "Tanh", True)]),
    "XLM-RoBERTa": ("xlm-roberta", {"pooling_mode": "cls"}, lambda x: x[0], []),
    "Qwen3": ("qwen3", {"pooling_mode_lasttoken": True}, lambda x: x[-1], []),
    "EmbeddingGemma": ("gemma3_text", MEAN, lambda x: x.mean(0), [(96, "Identity", False), (64, "Identity", False)]),
}
TOO_LONG = " ".join(WORDS[:150])
CLOSE = {"atol": 3e-4, "rtol": 0}


@pytest.fixture(scope="module", params=EMBEDDERS)
def embedder(request, tmp_path_factory):
    model_type, pooling, pool, dense = EMBEDDERS[request.param]
    folder = save_embedder(tmp_path_factory.mktemp("embedder"), model_type, pooling, dense=dense)
    return folder, through_dense(folder, np.array([pool(each) for each in reference_states(folder, TEXTS)]))


@pytest.fixture(scope="module", params=["bert", "xlm-roberta", "qwen3"])
def reranker(request, tmp_path_factory):
    folder = save_reranker(tmp_path_factory.mktemp("reranker"), request.param)
    return folder, reference_scores(folder, QUERY, TEXTS)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert"), "bert", MEAN, prompts={"query": "The question: "})


@pytest.fixture
def bert_copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


@pytest.fixture(scope="module")
def loaded(bert):
    with LLM(bert, device="numpy", threads=1) as llm:
        yield llm


def test_vectors_equal_the_reference_even_if_steps_are_shorter_than_texts(embedder, exact, caplog):
    (folder, expected), texts = embedder, TEXTS
    with LLM(folder, **exact, max_step_tokens=24) as llm:
        assert llm.task == "embed"
        if llm.ctx_size < LONGEST:  # OpenVINO's steps are no longer than a two-way window
            assert (llm.device, llm.ctx_size) == ("openvino:CPU", 7)
            assert "takes texts of only 7 tokens" in caplog.text
            texts, expected = TEXTS[:1], expected[:1]
        vectors = llm.embed(texts, normalize=False)
    assert vectors.dtype == np.float32
    assert_allclose(vectors, expected, **CLOSE)


def test_scores_equal_the_reference(reranker, exact):
    folder, expected = reranker
    with LLM(folder, **exact) as llm:
        assert llm.task == "rerank"
        assert_allclose(llm.rerank(QUERY, TEXTS), expected, atol=1e-3)
        assert llm.rerank(QUERY, []).shape == (0,)


def test_a_long_pair_is_refused_or_cut(reranker):
    folder, _ = reranker
    with LLM(folder, device="numpy") as llm:
        with pytest.raises(PromptTooLong, match=rf"the query with document 1 has \d+ tokens.* holds {LONGEST}"):
            llm.rerank(QUERY, ["short", TOO_LONG])
        if not (folder / "modules.json").exists():
            documents = ["short", TOO_LONG, TOO_LONG + " and more", " ".join(WORDS[:20]), " ".join(WORDS[:140])]
            for query in (QUERY, TOO_LONG):
                expected = reference_scores(folder, query, documents, truncation=True, max_length=LONGEST)
                assert_allclose(llm.rerank(query, documents, truncate=True), expected, atol=1e-3)
            return
        counts = []
        score = llm.rerank(QUERY, ["1" * 500], truncate=True, progress=counts.append)  # each digit is a token
        llm.rerank(QUERY, ["1"], progress=counts.append)
        assert counts[0] == LONGEST
        assert_allclose(score, reference_scores(folder, QUERY, ["1" * (1 + LONGEST - counts[1])]), atol=1e-3)
        with pytest.raises(PromptTooLong, match="shorten the query"):
            llm.rerank(TOO_LONG, ["short"], truncate=True)


def test_a_model_may_be_split_across_devices(reranker):
    folder, expected = reranker
    with LLM(folder, device="numpy=1,numpy") as llm:
        assert_allclose(llm.rerank(QUERY, TEXTS), expected, atol=1e-3)


def test_texts_share_steps_and_do_not_affect_one_another(bert, backend):
    with LLM(bert, device=backend) as llm:
        alone = np.vstack([llm.embed([text]) for text in TEXTS])
        before = llm.stats()["steps"]["count"]
        assert_allclose(llm.embed(TEXTS), alone, atol=1e-5)
        assert llm.stats()["steps"]["count"] == before + 1
        orders = [np.random.default_rng(seed).integers(len(TEXTS), size=140 // (seed + 1)) for seed in range(4)]
        with ThreadPoolExecutor(4) as pool:
            for order, vectors in zip(
                orders, pool.map(llm.embed, [[TEXTS[n] for n in x] for x in orders]), strict=True
            ):
                assert_allclose(vectors, alone[order], atol=1e-5)
        assert llm.stats()["kv"]["used_blocks"] == 0


def test_weights_can_be_rounded_to_bf16_as_torch_rounds_them(bert, bert_copy, exact):
    weights = load_file(bert / "model.safetensors")
    matrices = [name for name in weights if re.search(r"(query|key|value|dense|word_embeddings)\.weight", name)]
    save_file(weights | {name: weights[name].bfloat16() for name in matrices}, bert_copy / "model.safetensors")
    with LLM(bert, quantize="bf16", **exact) as rounded, LLM(bert_copy, **exact) as stored:
        assert_allclose(rounded.embed(TEXTS), stored.embed(TEXTS), atol=1e-5)


def test_several_poolings_are_joined_and_may_leave_out_the_prompt(bert_copy):
    names = ["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    write_json(bert_copy / "1_Pooling/config.json", {"pooling_mode": names, "include_prompt": False})
    edit_json(bert_copy / "config_sentence_transformers.json", default_prompt_name="query")
    prompt, whole = reference_states(bert_copy, ["The question: ", f"The question: {TEXTS[4]}"])
    rows, weights = whole[len(prompt) - 1 :], np.arange(len(prompt), len(whole) + 1)
    expected = np.hstack([rows.max(0), rows.sum(0) / len(rows) ** 0.5, weights @ rows / weights.sum(), rows[-1]])
    with LLM(bert_copy, device="numpy") as llm:
        assert_allclose(llm.embed([TEXTS[4]], normalize=False)[0], expected, **CLOSE)


def test_options(loaded):
    plain, counts = loaded.embed(TEXTS, normalize=False), []
    assert_allclose(loaded.embed(iter(TEXTS), dimensions=10, progress=counts.append), unit(plain[:, :10]), atol=1e-6)
    ids = [loaded.tokenize(text, add_special=True) for text in TEXTS]
    assert counts == list(map(len, ids))
    assert_allclose(loaded.embed(ids), unit(plain), atol=1e-6)
    assert_allclose(loaded.embed(["why"], prompt_name="query"), loaded.embed(["The question: why"]), atol=1e-6)
    assert loaded.embed([]).shape == (0, 64)


def test_the_models_own_normalisation_and_length_apply(tmp_path):
    with LLM(save_embedder(tmp_path, "bert", MEAN, normalize=True, max_seq_length=20), device="numpy") as llm:
        (expected,) = reference_states(tmp_path, [TOO_LONG], truncation=True, max_length=20)
        vectors = llm.embed([TOO_LONG, TOO_LONG * 3000], normalize=False, truncate=True)
        assert_allclose(vectors, [unit(expected.mean(0))] * 2, **CLOSE)


def test_an_encoder_without_sentence_transformers_files_takes_the_mean(tmp_path):
    with LLM(save_backbone(tmp_path, "bert", "AutoModelForMaskedLM"), device="numpy") as llm:
        assert_allclose(llm.embed(TEXTS[3:4])[0], unit(reference_states(tmp_path, TEXTS[3:4])[0].mean(0)), **CLOSE)


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (["a", TOO_LONG], {}, PromptTooLong, rf"text 1 has \d\d\d tokens, but the context holds {LONGEST}.*truncate"),
        ([TOO_LONG * 3000], {}, PromptTooLong, r"has about \d{6,7} tokens"),
        ("one text", {}, PromptError, "give a list of texts"),
        ([None], {}, PromptError, "text 0 is not a str"),
        (["\ud800"], {}, PromptError, "not valid Unicode"),
        ([[7, 8]], {}, PromptError, r"begin with \[2\] and end with \[3\].*LangChain"),
        ([[2, 99_999, 3]], {}, PromptError, "99999 is not a token id"),
        (["a"], {"dimensions": 65}, OptionError, "from 1 to 64"),
        (["a"], {"prompt_name": "passage"}, OptionError, "choose from: query"),
        (["a"], {"truncate": "yes"}, OptionError, "True or False"),
    ],
    ids=range(10),
)
def test_bad_input_is_refused_before_any_step(loaded, texts, options, error, message):
    before = loaded.stats()["steps"]["count"]
    with pytest.raises(error, match=message):
        loaded.embed(texts, **options)
    assert loaded.stats()["steps"]["count"] == before


def test_an_interrupted_call_leaves_nothing_in_the_engine(loaded):
    def interrupt(tokens):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loaded.embed(TEXTS[-1:] * 500, progress=interrupt)
    stats = loaded.stats()
    assert (stats["requests"], stats["kv"]["used_blocks"]) == ({"running": 0, "waiting": 0}, 0)


def test_a_model_names_its_task_when_asked_for_another(loaded, bert, tiny):
    for ask in (loaded.generate, loaded.stream, loaded.submit, loaded.logits):
        with pytest.raises(PromptError, match="an embedding model, which cannot generate text; use embed"):
            ask([2, 3])
    with pytest.raises(PromptError, match="cannot rerank documents"):
        loaded.rerank("a", ["b"])
    with LLM(tiny, device="numpy") as llm, pytest.raises(PromptError, match="generative model, which cannot embed"):
        llm.embed(["a"])
    with pytest.raises(OptionError, match="takes no draft"):
        LLM(bert, draft="ngram")


def test_the_context_cannot_pass_the_positions(loaded, bert):
    with pytest.raises(OptionError, match=f"positions for {LONGEST} tokens"):
        LLM(bert, ctx_size=LONGEST + 1)
    with pytest.raises(OptionError, match=f"up to {LONGEST}"):
        loaded.reset(ctx_size=LONGEST + 1)


def module(kind, path=""):
    return {"type": kind if "." in kind else f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    ("file", "content", "error", "message"),
    [
        (
            "modules.json",
            [module("Transformer"), module("Pooling", "1_Pooling"), module("LSTM")],
            UnsupportedError,
            "LSTM",
        ),
        (
            "modules.json",
            [module("own.Transformer"), module("Pooling", "1_Pooling")],
            UnsupportedError,
            "own.Transformer",
        ),
        ("modules.json", [module("Transformer"), module("Pooling", "../other")], ModelError, "outside its folder"),
        ("modules.json", [module("Transformer"), module("Pooling", "gone")], ModelError, "config.json is missing"),
        ("modules.json", [3], ModelError, "should be a list of dict"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, UnsupportedError, "the pooling 'median'"),
        ("config.json", {"model_type": "mpnet"}, UnsupportedError, "the architecture 'mpnet'.*xlm-roberta"),
        ("config.json", {"position_embedding_type": "relative_key"}, UnsupportedError, "relative_key"),
        ("config.json", {"num_hidden_layers": 1}, UnsupportedError, "encoder.layer.1"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, ModelError, "one of its prompts"),
    ],
    ids=range(10),
)
def test_files_that_would_give_wrong_vectors_are_refused(bert_copy, file, content, error, message):
    if isinstance(content, dict):
        edit_json(bert_copy / file, **content)
    else:
        write_json(bert_copy / file, content)
    with pytest.raises(error, match=message):
        LLM(bert_copy, device="numpy")


def test_a_classifier_with_several_labels_is_no_reranker(tmp_path):
    with pytest.raises(UnsupportedError, match="a classifier with 3 labels"):
        LLM(save_backbone(tmp_path, "bert", "AutoModelForSequenceClassification", num_labels=3), device="numpy")


def test_inspect_describes_an_embedder(bert):
    report = runtime_core.inspect(bert)
    assert [report[key] for key in ("task", "pooling", "context", "supported")] == ["embed", "mean", LONGEST, True]


def test_saved_limits_on_a_vector_and_a_text_are_kept(bert_copy, loaded):
    """sentence-transformers saves these when it is given `truncate_dim` and `processing_kwargs`."""
    write_json(bert_copy / "config_sentence_transformers.json", {"truncate_dim": 8})
    keywords = {"max_length": 60, "truncation": True}
    edit_json(bert_copy / "sentence_bert_config.json", processing_kwargs={"text": keywords})
    edit_json(bert_copy / "tokenizer_config.json", truncation_side="left")
    with LLM(bert_copy, device="numpy") as llm:
        assert llm.ctx_size == 60
        assert_allclose(llm.embed([QUERY]), unit(loaded.embed([QUERY])[:, :8]), atol=1e-6)
        with pytest.raises(PromptTooLong, match="truncation_side is left"):
            llm.embed([TOO_LONG], truncate=True)
    edit_json(bert_copy / "sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}})
    with pytest.raises(UnsupportedError, match="add_special_tokens"):
        LLM(bert_copy, device="numpy")


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_the_command(end, loaded, bert, tmp_path, capsys):
    (tmp_path / "texts").write_text(end.join(TEXTS) + end, encoding="utf-8-sig", newline="")
    command = ["embed", str(bert), "--device", "numpy", "-p", "first", "-f", str(tmp_path / "texts")]
    expected = loaded.embed(["first", *TEXTS])
    assert main(command) == 0
    assert_allclose([json.loads(line) for line in capsys.readouterr().out.splitlines()], expected, atol=1e-6)
    assert main([*command, "-o", str(tmp_path / "out.npy"), "--dimensions", "8"]) == 0
    assert main([*command, "-o", str(tmp_path / "out.npy"), "-p", TOO_LONG]) == 1
    assert_allclose(np.load(tmp_path / "out.npy"), unit(expected[:, :8]), atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npy", "texts"]
    assert main([*command, "-o", str(tmp_path / "missing/out.npy")]) == 1
    assert "cannot write" in capsys.readouterr().err
