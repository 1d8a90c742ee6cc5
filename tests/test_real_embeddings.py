"""Real embedders and a real reranker, from the hub, against transformers."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from runtime_core import LLM
from tests.support.embedders import QUERY, TEXTS, reference_scores, reference_states, unit
from tests.support.fixtures import EXACT
from tests.support.reference import PASSAGE
from tests.support.sweeps import sweep

LENGTHS = {
    "sentence-transformers/all-MiniLM-L6-v2": 256,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": 128,
    "intfloat/e5-small-v2": 512,
    "FacebookAI/xlm-roberta-base": 512,
}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LONG = [*TEXTS, PASSAGE * 3]


def folder_of(model):
    return Path(
        huggingface_hub.snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
    )


@pytest.mark.parametrize("model", sweep(LENGTHS, usually=["sentence-transformers/all-MiniLM-L6-v2"]))
def test_vectors_point_the_same_way(model):
    """`cpu` may multiply in BF16 by default, so it must keep a margin, and be exact when asked."""
    states = reference_states(folder_of(model), LONG, truncation=True, max_length=LENGTHS[model])
    expected = unit(np.array([each.mean(0) for each in states]))
    with LLM(model) as llm:
        assert llm.ctx_size == LENGTHS[model]
        cosine = (llm.embed(LONG, truncate=True) * expected).sum(1).min()
        on_cpu = llm.device.startswith("cpu")
    assert cosine > (0.9999 if on_cpu else 0.9995)
    if on_cpu:
        with LLM(model, backend_options=EXACT["cpu"]) as llm:
            assert abs(llm.embed(LONG, truncate=True) - expected).max() < 1e-5


def test_scores_are_the_same():
    with LLM(RERANKER) as llm:
        scores = llm.rerank(QUERY, LONG, truncate=True)
    assert (
        abs(scores - reference_scores(folder_of(RERANKER), QUERY, LONG, truncation=True, max_length=512)).max() < 0.02
    )
