"""Embedders and rerankers that llama.cpp's own converter made into GGUF. `nox -s llama_cpp` runs these."""

import os
import subprocess
import sys

import huggingface_hub
import pytest
import transformers
from numpy.testing import assert_allclose

from runtime_core import LLM, Tokenizer, UnsupportedError
from runtime_core.formats.gguf_file import read_gguf
from tests.support.embedders import QUERY, TEXTS, save_backbone, save_embedder, save_reranker
from tests.support.tiny import edit_json

SOURCE = os.environ.get("RUNTIME_CORE_TEST_LLAMA_CPP")
pytestmark = pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to llama.cpp's source")

# The converter knows a pre-tokenizer by a hash of its output, and has never seen our tiny ones.
CONVERT = """
import convert_hf_to_gguf, conversion.base, transformers
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
convert_hf_to_gguf.main()
"""
SPACIOUS = {"max_position_embeddings": 1024, "vocab_size": 400}
ODD = ["\uff21\ufb01 \xc9t\xe9\u3000\ud55c\uad6d\uc5b4 \U0001f999", " two  spaces\n\ttab ", "don't ##x [SEP] </s> 3.14"]


def converted(folder, tmp_path, *flags):
    path = tmp_path / "model.gguf"
    command = [sys.executable, "-c", CONVERT, folder, "--outtype", "f32", "--outfile", path, *flags]
    subprocess.run(command, cwd=SOURCE, check=True)
    return path


def assert_alike(folder, path, ask):
    with LLM(folder, device="numpy") as original, LLM(path, device="numpy") as llm:
        assert llm.task == original.task
        assert_allclose(ask(llm), ask(original), atol=1e-4)


def real(model, *files):
    return huggingface_hub.snapshot_download(model, allow_patterns=["*config.json", "tokenizer.json", *files])


def test_a_real_bert(tmp_path):
    folder = real("sentence-transformers/all-MiniLM-L6-v2", "modules.json", "model.safetensors")
    assert_alike(folder, converted(folder, tmp_path), lambda llm: llm.embed([*TEXTS, *ODD]))


def test_xlm_roberta_as_a_reranker_with_its_real_vocabulary(tmp_path):
    folder = save_backbone(
        tmp_path / "model", "xlm-roberta", "AutoModelForSequenceClassification", num_labels=1, vocab_size=250_002
    )
    for name in ("tokenizer.json", "sentencepiece.bpe.model"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(huggingface_hub.hf_hub_download("FacebookAI/xlm-roberta-base", name))
    path = converted(folder, tmp_path)
    ours, original = Tokenizer(path), Tokenizer(folder)
    assert list(map(ours.encode, [*TEXTS, *ODD])) == list(map(original.encode, [*TEXTS, *ODD]))
    assert_alike(folder, path, lambda llm: llm.rerank(QUERY, [*TEXTS, *ODD]))


def test_a_bert_reranker_is_refused_since_it_loses_its_pooler(tmp_path):
    with pytest.raises(UnsupportedError, match="lacks its pooler"):
        LLM(converted(save_reranker(tmp_path / "model", "bert"), tmp_path), device="numpy")


@pytest.mark.parametrize(
    ("model_type", "pooling", "dense"),
    [("qwen3", "lasttoken", []), ("gemma3_text", "mean", [(96, "Identity", False), (64, "Identity", False)])],
)
def test_decoders_as_embedders(model_type, pooling, dense, tmp_path):
    folder = save_embedder(tmp_path / "model", model_type, {"pooling_mode": pooling}, dense=dense)
    if model_type == "qwen3":  # as in Qwen3-Embedding's files
        edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    path = converted(folder, tmp_path, "--sentence-transformers-dense-modules")
    assert_alike(folder, path, lambda llm: llm.embed(TEXTS))


def test_qwen3_as_a_reranker(tmp_path):
    folder = save_backbone(tmp_path / "Qwen3-Reranker", "qwen3", "AutoModelForCausalLM", **SPACIOUS)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    path = converted(folder, tmp_path)
    template = read_gguf(path)[0]["tokenizer.chat_template.rerank"]
    with LLM(folder, device="numpy") as chat, LLM(path, device="numpy") as llm:
        logits = [chat.logits(chat.tokenize(template.format(query=QUERY, document=text)))[-1] for text in TEXTS]
        assert_allclose(llm.rerank(QUERY, TEXTS), [row[yes] - row[no] for row in logits], atol=1e-3)
