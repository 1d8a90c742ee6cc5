"""The routes for embeddings and reranking."""

import logging
import threading

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose

from runtime_core import LLM
from tests.support.embedders import QUERY, TEXTS, WORDS, save_backbone, save_reranker
from tests.support.servers import in_a_thread, until

TOO_LONG = " ".join(WORDS[:150])


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_backbone(tmp_path_factory.mktemp("embedder"), "bert")
    with LLM(folder, device="numpy", threads=1) as llm, in_a_thread(llm, name="tiny") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_reranker(tmp_path_factory.mktemp("reranker"), "bert")
    with LLM(folder, device="numpy", threads=1) as llm, in_a_thread(llm) as server:
        yield server


def test_openais_client_gets_the_librarys_vectors(embedder):
    llm = embedder.service.llm
    ids = [llm.tokenize(text, add_special=True) for text in TEXTS]
    cases = [(TEXTS, {}, ids), (TEXTS[2], {"encoding_format": "float"}, ids[2:3]), (ids[3], {}, ids[3:4])]
    with embedder.client() as client:
        for given, options, tokens in [*cases, (ids, {"dimensions": 8}, ids)]:
            reply = client.embeddings.create(model="any", input=given, **options)
            expected = llm.embed(tokens, dimensions=options.get("dimensions"))
            assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
            assert [each.index for each in reply.data] == list(range(len(tokens)))
            assert (reply.model, reply.usage.prompt_tokens) == ("tiny", sum(map(len, tokens)))
        with pytest.raises(openai.BadRequestError, match="an embedding model, which cannot generate"):
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/v3/rerank", "/v3/v1/rerank", "/rerank"])
def test_documents_come_back_best_first(reranker, path):
    logits = reranker.service.llm.rerank(QUERY, TEXTS)
    best = np.argsort(-logits)[:3].tolist()
    documents = [*TEXTS[:3], *({"text": text} for text in TEXTS[3:])]
    body = {"model": "any", "query": QUERY, "documents": documents, "top_n": 3, "return_documents": True}
    results = reranker.ask(path, body).json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(n, TEXTS[n]) for n in best]
    assert_allclose([each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[best])), atol=1e-6)


@pytest.mark.parametrize("asking", [{"truncate": True}, {"truncate_prompt_tokens": -1}, {"max_tokens_per_doc": 4000}])
def test_a_long_text_is_cut_only_on_request(embedder, reranker, asking):
    pair = {"query": "a", "documents": [TOO_LONG]}
    for server, path, body in [(embedder, "/v3/embeddings", {"input": TOO_LONG}), (reranker, "/v1/rerank", pair)]:
        assert server.ask(path, body).json()["error"]["code"] == "context_length_exceeded"
        assert server.ask(path, body | asking).json()["usage"]["total_tokens"] == 128


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "at least 1"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2049 texts"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": ["a", TOO_LONG], "truncate_prompt_tokens": 5}, "cut text 1 at 5 tokens"),
        ("/v1/embeddings", {"input": "a", "normalized": False}, "normalized is not supported"),
        ("/v1/embeddings", {"input": "a", "task": "retrieval.query"}, "send prompt_name"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents.0"),
    ],
)
def test_a_bad_request_is_told_why(embedder, path, body, message):
    reply = embedder.ask(path, body)
    assert reply.status == 400
    assert message in reply.json()["error"]["message"]


def test_a_limit_that_cuts_nothing_is_met_and_a_document_comes_back_whole(reranker):
    documents = [{"text": text, "id": index} for index, text in enumerate(TEXTS[:3])]
    body = {"query": QUERY, "documents": documents, "max_tokens_per_doc": 100, "top_k": 1, "return_documents": True}
    (best,) = reranker.ask("/v2/rerank", body).json()["results"]
    assert best["document"] == documents[best["index"]]


def test_texts_are_counted_and_logged_like_prompts(embedder, caplog):
    with caplog.at_level(logging.INFO), in_a_thread(embedder.service.llm, log_prompts=True) as server:
        tokens = server.ask("/v1/embeddings", {"input": [QUERY]}).json()["usage"]["total_tokens"]
        server.ask("/v1/embeddings", {"input": TOO_LONG})
        metrics = server.ask("/metrics").text
    assert f'runtime_core_tokens_total{{kind="prompt",model="model"}} {tokens}.0' in metrics
    assert 'runtime_core_unfinished_total{cause="400",model="model"} 1.0' in metrics
    assert f"prompts: {[QUERY]!a}" in caplog.messages


def test_the_work_ends_when_the_client_leaves(embedder, monkeypatch):
    llm, ended, done = embedder.service.llm, threading.Event(), []
    embed = llm.embed

    def slowly(texts, *, progress, **options):
        try:
            return embed(texts, progress=lambda count: (done.append(ended.wait(0.02)), progress(count)), **options)
        finally:
            ended.set()

    monkeypatch.setattr(llm, "embed", slowly)
    connection = embedder.send("/v1/embeddings", {"input": ["a"] * 2000})
    until(lambda: done)
    connection.close()
    until(ended.is_set)
    assert len(done) < 1000
