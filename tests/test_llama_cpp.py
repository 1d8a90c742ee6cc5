"""Beside llama.cpp itself, on the same files. It takes ten minutes to compile, so `nox -s llama_cpp` runs these."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from functools import lru_cache

import gguf
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from runtime_core import LLM, Tokenizer
from runtime_core.formats.gguf_file import read_gguf
from runtime_core.text.pre_tokenizers import PRE_TOKENIZERS
from tests.support.adapters import save_adapter
from tests.support.convert import write_gguf
from tests.support.families import FAMILIES, GEMMA, HYBRIDS, LATEST_FAMILIES, MIXTURES, NEWER_FAMILIES, ONLY_IN_FOLDERS
from tests.support.mtp import add_head, first_chain, reference_chain
from tests.support.mxfp4 import round_to_mxfp4
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import VOCAB_SIZE, edit_json, random_tokens, save_tiny
from tests.test_tokenizer import CASES, VOCABULARIES

llama_cpp = pytest.importorskip("llama_cpp", reason="`nox -s llama_cpp` compiles llama.cpp and compares with it")

SOURCE = os.environ.get("RUNTIME_CORE_TEST_LLAMA_CPP")
# The converter knows a pre-tokenizer by a hash of its output, and has never seen our tiny one. Ours also lacks
# the special tokens of GLM, those that transformers adds for Qwen, and Gemma's kind of vocabulary.
CONVERT = """
import convert_hf_to_gguf, conversion.base, conversion.gemma, transformers
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
conversion.base.TextModel._set_vocab_glm = conversion.base.TextModel._set_vocab_gpt2
conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
convert_hf_to_gguf.main()
"""
TOKENS = random_tokens(150)
MODELS = FAMILIES | {name: ONLY_IN_FOLDERS[name] for name in ("Mistral with a window", "Phi-3 with a window")}
MODELS["YaRN with its own ramp"] = ONLY_IN_FOLDERS["YaRN with its own ramp"]
MODELS["Gemma 3 of 62 layers"] = GEMMA | {"num_hidden_layers": 62, "hidden_size": 256}
PIECES = [
    *" \t\n\r\xa0\u3000'/$`^~|<-\u2019\uff01\u0301",
    "  ",
    "'S",
    "'ll",
    "'Re",
    "12",
    "3456",
    "\u0663",
    "The",
    "aB",
]
PIECES += [
    "\xe9",
    "\xc9",
    "\u10d0",
    "\u65e5\u672c",
    "\u3042",
    "\ud55c",
    "\U0001f999",
    "<s>",
    "</s>",
    "<|endoftext|>",
    "<|end|>",
]
# Characters that are newer than either side's Unicode tables are letters to one and unassigned to the other.
CHARACTERS = st.characters(max_codepoint=0x1FAFF, exclude_categories=["Cs", "Cn"])
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(CHARACTERS, max_size=3), max_size=14).map("".join)


def convert(folder, path, *flags):
    command = [sys.executable, "-c", CONVERT, folder, "--outtype", "f32", "--outfile", path, *flags]
    subprocess.run(command, cwd=SOURCE, check=True)
    return path


def _make_it_as_published(name, folder):
    """The converter does not know all that today's transformers writes."""
    path = folder / "config.json"
    if name == "Phi-4-mini":  # the converter tells it from Phi-3 by this
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    elif name == "Gemma 4 12B":
        edit_json(path, architectures=["Gemma4UnifiedForConditionalGeneration"])
    elif name.startswith("Granite 4"):
        edit_json(path, layer_types=FAMILIES[name]["layer_types"])
    elif name == "Nemotron-H":  # it would take transformers' default number of experts for a mixture
        config = {key: value for key, value in json.loads(path.read_text()).items() if "expert" not in key}
        pattern = FAMILIES[name]["hybrid_override_pattern"]
        path.write_text(json.dumps(config | {"model_type": "unknown", "hybrid_override_pattern": pattern}))


@pytest.mark.parametrize("name", ["Llama 3", "Qwen3", "Phi-4-mini", "Gemma 3", "Qwen3.5", "LFM2"])
def test_an_adapter_from_its_converter(name, tmp_path):
    folder = save_tiny(tmp_path / "base", **FAMILIES[name])
    expected = reference_logits(save_adapter(folder, tmp_path / "adapter"), TOKENS)
    described = shutil.copytree(folder, tmp_path / "described")
    edit_json(described / "config.json", mtp_num_hidden_layers=1)  # the converter expects a Qwen3.5 to have that head
    command = [sys.executable, "convert_lora_to_gguf.py", tmp_path / "adapter", "--base", described]
    subprocess.run([*command, "--outfile", tmp_path / "adapter.gguf"], cwd=SOURCE, check=True)
    for base in (folder, write_gguf(folder, tmp_path / "base.gguf")):
        with LLM(base, device="numpy", ctx_size=256, lora={"a": tmp_path / "adapter.gguf"}) as llm:
            np.testing.assert_allclose(llm.logits(TOKENS, lora="a"), expected, atol=5e-4)


@pytest.mark.parametrize("name", MODELS)
def test_logits(name, tmp_path):
    path = write_gguf(save_tiny(tmp_path, **MODELS[name]), tmp_path / "model.gguf")
    peer = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, type_k=0, type_v=0, flash_attn=False, verbose=False)
    peer.eval(TOKENS)
    with LLM(path, device="numpy", ctx_size=256) as llm:
        # llama.cpp takes GELU from a table of float16.
        np.testing.assert_allclose(llm.logits(TOKENS), peer.scores[:150], atol=0.03 if "Gemma" in name else 1e-3)


@pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
@pytest.mark.parametrize("name", [*NEWER_FAMILIES, *MIXTURES, *HYBRIDS, *LATEST_FAMILIES])
def test_a_file_from_its_own_converter_gives_transformers_logits(name, tmp_path):
    folder, path = save_tiny(tmp_path / "model", **FAMILIES[name]), tmp_path / "model.gguf"
    expected = reference_logits(load_reference(folder), TOKENS)
    _make_it_as_published(name, folder)
    convert(folder, path, *["--no-mtp"] * (name in HYBRIDS and "Qwen" in name))
    with LLM(path, device="numpy", ctx_size=256) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=5e-4)


@pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE", "Qwen3-Next", "GLM-4.7-Flash"])
def test_an_mtp_head_from_its_own_converter(name, monkeypatch, tmp_path):
    add_head(folder := save_tiny(tmp_path / "model", **FAMILIES[name]))
    if name == "GLM-4.7-Flash":  # llama.cpp knows the published model's router by its sizes
        edit_json(folder / "config.json", scoring_func="sigmoid")
    path = convert(folder, tmp_path / "model.gguf")
    for draft in ("mtp", convert(folder, tmp_path / "mtp-model.gguf", "--mtp")):
        with LLM(path, draft=draft, device="numpy") as llm:
            logits, tokens, guesses = first_chain(llm, TOKENS[:70], monkeypatch)
        np.testing.assert_allclose(logits, _peers_chain(path, tokens, guesses), atol=1e-3)


@pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
def test_nemotrons_mtp_head_from_its_own_converter(monkeypatch, tmp_path):
    """Against transformers' layers, since llama.cpp ends this head with a LayerNorm, where vLLM has an RMSNorm."""
    head = add_head(folder := save_tiny(tmp_path / "model", **FAMILIES["Nemotron 3 Nano"]))
    with LLM(convert(folder, tmp_path / "model.gguf"), draft="mtp", device="numpy") as llm:
        logits, tokens, guesses = first_chain(llm, TOKENS[:70], monkeypatch)
    np.testing.assert_allclose(logits, reference_chain(folder, head, tokens, guesses), atol=1e-3)


@pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
def test_mxfp4_safetensors_give_what_their_conversion_gives(tmp_path):
    folder = save_tiny(tmp_path / "model", **FAMILIES["gpt-oss"])
    expected = reference_logits(round_to_mxfp4(folder), TOKENS)
    for model in (folder, convert(folder, tmp_path / "model.gguf")):
        with LLM(model, device="numpy", ctx_size=256) as llm:
            np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=5e-4)


def _peers_chain(path, tokens, guesses):
    """The logits of llama.cpp's MTP head for the first guess after `tokens`, and for one after each of `guesses`."""
    settings = llama_cpp.llama_model_default_params()
    settings.load_mtp = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), settings)

    def new_context(kind):
        settings = llama_cpp.llama_context_default_params()
        settings.ctx_type, settings.n_ctx = kind, 256
        settings.type_k = settings.type_v = settings.flash_attn_type = 0
        context = llama_cpp.llama_init_from_model(model, settings)
        llama_cpp.llama_set_embeddings_nextn(context, True, False)
        return context

    def run(context, position, token, state=None):
        """Decode one token, and return its final state and its logits."""
        batch = llama_cpp.llama_batch_ext_init(context)
        llama_cpp.llama_batch_ext_add_token(batch, 0, token)
        llama_cpp.llama_batch_ext_set_pos(batch, 0, (ctypes.c_int32 * 4)(*[position] * 4))
        llama_cpp.llama_batch_ext_set_output_logits(batch, 0, True)
        if state is not None:
            row = llama_cpp.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(state))
            assert llama_cpp.llama_batch_ext_set_embd_state(batch, 0, row)
        assert llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        llama_cpp.llama_batch_ext_free(batch)
        state, logits = llama_cpp.llama_get_embeddings_nextn_ith(context, 0), llama_cpp.llama_get_logits_ith(context, 0)
        return np.array(state[:64], np.float32), logits[:VOCAB_SIZE]

    target, head = map(new_context, (llama_cpp.LLAMA_CONTEXT_TYPE_DEFAULT, llama_cpp.LLAMA_CONTEXT_TYPE_MTP))
    rows = []
    for position, token in enumerate(tokens[1:] + guesses):
        if position < len(tokens) - 1:
            state, _ = run(target, position, tokens[position])
        state, logits = run(head, position, token, state)
        rows.append(logits)
    return np.array(rows[-1 - len(guesses) :])


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @lru_cache(1)
    def load(name, pre_tokenizer=None):
        path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
        if not path.exists():
            pytest.skip("set RUNTIME_CORE_TEST_VOCABULARIES to a folder with llama.cpp's models/ggml-vocab-* files")
        if pre_tokenizer:
            path = _renamed(path, tmp_path_factory.mktemp("vocabulary") / "vocabulary.gguf", pre_tokenizer)
        return Tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)

    return load


def _renamed(source, path, pre_tokenizer):
    metadata, writer = read_gguf(source)[0], gguf.GGUFWriter(path, "gpt2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(metadata["tokenizer.ggml.tokens"])
    writer.add_token_types(metadata["tokenizer.ggml.token_type"])
    writer.add_token_merges(metadata["tokenizer.ggml.merges"])
    writer.add_bos_token_id(metadata["tokenizer.ggml.bos_token_id"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_same_ids(ours, peer, text):
    """Apart from the two cases in docs/models.md, where we side with the source tokenizer."""
    assume("</s>" not in text or len(ours.encode("</s>")) == 1)
    assume(not re.search(r">[ \t-\r]*[^\S \t-\r]", text))
    assert ours.encode(text) == peer.tokenize(text.encode(), add_bos=False, special=True)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=500)
@given(text=TEXTS)
def test_a_vocabulary_on_random_unicode(name, both, text):
    assert_same_ids(*both(name), text)


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS)
@settings(max_examples=200)
@given(text=TEXTS)
def test_a_pre_tokenizer_on_random_unicode(pre_tokenizer, both, text):
    """On Qwen's vocabulary if it is there, whose many merges across scripts and spaces show more of the cuts."""
    ours, peer = both("qwen2" if "qwen2" in CASES else "gpt-2", pre_tokenizer)
    assert_same_ids(ours, peer, text)
    assert ours.encode("a", add_special=True) == peer.tokenize(b"a")
